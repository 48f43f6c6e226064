"""Rewriting the command lines of `srun` and `ssh`, so that what they start elsewhere runs under a supervisor too.

Open MPI reaches other nodes through one of the two, so `mpirun` itself needs no change.
"""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, NoReturn

from .view import CannotKeepPrivate

Wrapper = Callable[[str], list[str]]
"""Given the folder to run in, the words that go before a task's command. With "", that is a line for a shell."""

OUT_OF_REACH = {
    *("sbatch", "qsub", "bsub", "jsrun", "aprun", "blaunch", "pbs_tmrsh", "qrsh", "rsh", "pdsh", "sbcast"),
    *("docker", "podman", "nerdctl", "kubectl", "systemd-run", "tmux", "screen"),
}
"""They have a daemon or another machine run a command, in a way that cannot be rewritten."""
CHANGE_JOBS = {"scancel", "scontrol", "scrontab", "strigger", "qdel", "bkill"}
"""They could end or requeue the allocation in which paritylab runs, or another of the user's jobs."""
_SCONTROL_READS = ("show", "ping", "version", "help", "listpids", "pidinfo", "wait_job")

# fmt: off
_SRUN_VALUES = {
    "A": "account", "B": "extra-node-info", "b": "begin", "C": "constraint", "c": "cpus-per-task", "D": "chdir",
    "d": "dependency", "e": "error", "F": "nodefile", "G": "gpus", "i": "input", "J": "job-name", "L": "licenses",
    "M": "clusters", "m": "distribution", "N": "nodes", "n": "ntasks", "o": "output", "p": "partition", "q": "qos",
    "r": "relative", "S": "core-spec", "T": "threads", "t": "time", "W": "wait", "w": "nodelist", "x": "exclude",
}
SRUN_LONG_VALUES = {
    *_SRUN_VALUES.values(), "accel-bind", "acctg-freq", "bb", "bbf", "bcast-exclude", "cluster-constraint", "comment",
    "container", "container-id", "cores-per-socket", "cpu-bind", "cpu_bind", "cpu-freq", "cpus-per-gpu", "deadline",
    "delay-boot", "epilog", "export", "extra", "gid", "gpu-bind", "gpu-freq", "gpus-per-node", "gpus-per-socket",
    "gpus-per-task", "gres", "gres-flags", "het-group", "hint", "jobid", "mail-type", "mail-user", "mcs-label", "mem",
    "mem-bind", "mem-per-cpu", "mem-per-gpu", "mincpus", "mpi", "msg-timeout", "network", "ntasks-per-core",
    "ntasks-per-gpu", "ntasks-per-node", "ntasks-per-socket", "open-mode", "power", "prefer", "priority", "profile",
    "prolog", "reservation", "segment", "signal", "slurmd-debug", "sockets-per-node", "switches", "task-epilog",
    "task-prolog", "tasks-per-node", "thread-spec", "threads-per-core", "time-min", "tmp", "tres-bind",
    "tres-per-task", "uid", "wckey",
}
# fmt: on
"""srun's options that take the next word as their value. With one that is missing here, the value is taken for the
command, which fails and harms nothing."""
_SRUN_ATTACHED = "IKk"
"""They may have a value, but only in the same word."""
_SRUN_REFUSED = ("task-prolog", "task-epilog", "multi-prog", "bcast", "container")
_SRUN_REDIRECTS = ("output", "error")
_SRUN_VARIABLES = re.compile(r"SLURM_(TASK_PROLOG|TASK_EPILOG|BCAST|CONTAINER)=.")
_SRUN_REDIRECTING_VARIABLES = ("SLURM_STDOUTMODE=", "SLURM_STDERRMODE=", "SRUN_OUTPUT=", "SRUN_ERROR=")
_SSH_VALUES, _SSH_REFUSED = "BbcDEeFIiJLlmOoPpQRSWw", "fNsWO"


class _Option(NamedTuple):
    name: str
    value: str | None
    words: list[str]


def _refuse(what: str, remedy: str) -> NoReturn:
    raise CannotKeepPrivate(
        f"It was about to run {what}, whose commands run out of paritylab's reach and would write for real. {remedy}"
    )


def check_in_reach(program: str) -> None:
    if program == "sbatch":
        _refuse(program, 'Run the batch script in an allocation instead, as in "salloc --nodes 2 bash job.sh".')
    if program in OUT_OF_REACH:
        _refuse(program, "Start the ranks with srun, mpirun or torchrun, or start paritylab where the job is to run.")


def check_changes_no_job(program: str, words: Sequence[str]) -> None:
    given = [word for word in words[1:] if not word.startswith("-")]
    if program != "scontrol" or not (given and any(each.startswith(given[0].lower()) for each in _SCONTROL_READS)):
        raise CannotKeepPrivate(
            f"It was about to run {' '.join([program, *given[:1]])}, which would change your real jobs. Leave that "
            "step out of the command that is checked."
        )


def _srun_option(word: str, rest: list[str]) -> Iterator[_Option]:
    """It takes the option's value from `rest`, if that is where it stands. Several letters give several options."""
    take = lambda: [rest.pop(0)] if rest else []
    if word.startswith("--"):
        given, equals, value = word[2:].partition("=")
        longer = [name for name in sorted({*SRUN_LONG_VALUES, "multi-prog"}) if name.startswith(given)]
        name = longer[0] if len(longer) == 1 and given != "bcast" else given  # srun accepts abbreviations
        taken = take() if name in SRUN_LONG_VALUES and not equals else []
        yield _Option(name, value if equals else next(iter(taken), None), [word, *taken])
        return
    for at, letter in enumerate(word[1:], 2):
        if letter in _SRUN_VALUES:
            value = word[at:] or "".join(take())
            yield _Option(_SRUN_VALUES[letter], value, [f"-{letter}", value])
            return
        if letter in _SRUN_ATTACHED:
            yield _Option(letter, None, [f"-{word[at - 1 :]}"])
            return
        yield _Option(letter, None, [f"-{letter}"])


def _srun_component(words: list[str], folder: str, wrapper: Wrapper) -> list[str]:
    kept, rest = [], list(words)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        for name, value, spelled in _srun_option(word, rest):
            if name.startswith(_SRUN_REFUSED) and name != "bcast-exclude":
                in_container = "Start paritylab inside the container." if name.startswith("container") else ""
                _refuse(f"srun with --{name}", in_container or "Leave that option out.")
            if name == "chdir":  # the folder may exist only in the view
                folder = os.path.join(folder, value or "")
            elif name not in _SRUN_REDIRECTS:  # Slurm's daemon would write those files for real
                kept += spelled
    return [*kept, *(wrapper(folder) if rest else ()), *rest]


def srun_words(words: Sequence[str], folder: str, wrapper: Wrapper) -> list[str]:
    """Each part of a heterogeneous job, between colons, has its own options and command."""
    found, start = [words[0]], 1
    for end in [*(at for at, word in enumerate(words) if word == ":"), len(words)]:
        found += [*_srun_component(list(words[start:end]), folder, wrapper), ":"]
        start = end + 1
    return found[:-1]


def srun_environment(variables: Sequence[str]) -> list[str]:
    for variable in filter(_SRUN_VARIABLES.match, variables):
        _refuse(f"srun with {variable.partition('=')[0]}", "Unset that variable.")
    return [variable for variable in variables if not variable.startswith(_SRUN_REDIRECTING_VARIABLES)]


def ssh_words(words: Sequence[str], wrapper: Wrapper) -> list[str]:
    """Options may stand before the host and after it."""
    at, has_host, ended = 1, False, False
    while at < len(words) and not (has_host and (ended or not words[at].startswith("-"))):
        word, at = words[at], at + 1
        if ended or not word.startswith("-"):
            has_host = True
            continue
        ended = word == "--"
        for place, letter in enumerate(word[1:], 2):
            if letter in _SSH_REFUSED:
                _refuse(f"ssh -{letter}", "Leave that step out.")
            if letter in _SSH_VALUES:
                at += not word[place:]
                break
    if not has_host:  # as in `ssh -V`
        return list(words)
    if at >= len(words):
        _refuse("ssh without a command", "Give the command as its arguments.")
    return [*words[:at], shlex.join([*wrapper(""), " ".join(words[at:])])]
