"""One run of a user's job: starting it, hearing from its ranks, and ending all that it started."""

import contextlib
import math
import os
import re
import select
import signal
import time
from pathlib import Path
from typing import Any

from paritylab._core.secrets import redacted
from paritylab._instrument.taping import plan as plans
from paritylab._instrument.taping.plan import Plan
from paritylab._launch.commands import Launcher
from paritylab._launch.revisions import Overlay
from paritylab._launch.workspace import Workspace
from paritylab._sandbox import reports
from paritylab._store.entries import index_name
from paritylab._store.recording import NotThereYet
from paritylab._store.tape import Tape, mark_failed

_TAIL_BYTES, _TAIL_LINES, _MOST_READS = 1 << 16, 30, 64
_NO_TASK = (
    " No task started on a node. If the launcher gives no other reason below, check that the nodes share `workdir` "
    "(--workdir), and have paritylab and its Python."
)
_LAUNCHERS_SUMMARY = re.compile(r"[WE]\d{4} .*torch/distributed/elastic|\[.*\[launch\.py:\d+:sigkill_handler")
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ")
_LAST_WORDS_SECONDS = 3.0
"""After a task has failed, how long its output gets to arrive. Its launcher may wait for the others for ever."""
_WITHOUT_DROPOUT = {"TORCHINDUCTOR_AUTOGRAD_CACHE": "0", "TORCH_COMPILE_CACHE_KEY_TAG": "paritylab without dropout"}
"""The compiler's cache is shared, and the user's own runs must never find a graph in it that lacks its dropout."""
_WITHOUT_TF32 = {"NVIDIA_TF32_OVERRIDE": "0", "TRITON_F32_DEFAULT": "ieee"}
"""For an upcast run: these reach the kernels that do not heed torch's switches."""


class RunRecord:
    """What is known of one run of a job. That of a finished run is all that judging needs, besides its tape."""

    def __init__(self, label: str, plan: Plan) -> None:
        self.label, self.plan = label, plan
        self.messages: list[dict[str, Any]] = []
        self._tape: Tape | None = None
        self.step = -1
        """The last step of which any rank has written a sub-step."""
        self.ended, self.failure = False, ""
        self.reports: list[dict[str, Any]] = []
        """What each rank has said after each sub-step."""
        self.overlay: Overlay = {}
        self.skipped = 0
        """How many of the steps before `from_step` it has taken."""
        self.is_refused = False
        """It was ended because its tapes would not fit."""
        self.followed = 0
        """Of a follower: the sub-steps after which its parameters have been seen to be the leader's."""

    def said(self, word: str) -> list[dict[str, Any]]:
        return [message for message in self.messages if word in message]

    @property
    def tape(self) -> Tape | None:
        """The run's tape, or None until every rank has written a sub-step."""
        if self._tape is None and self.step >= 0:
            with contextlib.suppress(FileNotFoundError, NotThereYet):
                self._tape = Tape(self.plan.folder, checked=False)
        if self._tape:
            self._tape.refresh()
        return self._tape if self._tape and self._tape.substeps else None

    @property
    def indexes(self) -> list[Path]:
        """The index files of this run's ranks. The ranks of other nodes may write into the same folder."""
        return [Path(self.plan.folder, index_name(message["rank"])) for message in self.said("rank")]


class JobRun(RunRecord):
    def __init__(self, label: str, launcher: Launcher, plan: Plan, timeout: float, workspace: Workspace) -> None:
        super().__init__(label, plan)
        self._timeout, self._launcher = timeout, launcher
        self._status = Path(plan.status)
        self._status.mkdir()
        self._files = workspace.for_run(label, self._status, Path(plan.folder))
        self._output, child_end = os.pipe()
        self._tail, self._moved, self._task_failed = b"", time.monotonic(), math.inf
        try:
            (written := self._status / "plan.json").write_text(plan.encoded())
            variables = {plans.VARIABLE: str(written), "PARITYLAB_RECORD_STATUS": plan.status}
            variables |= _WITHOUT_DROPOUT if plan.without_dropout else {}
            variables |= _WITHOUT_TF32 if plan.upcast else {}
            self.overlay = launcher.overlay(self._status / "overlay")
            overlay = sorted(self.overlay.items())
            self._process = launcher.start(variables, child_end, self._files.sandbox._replace(overlay=overlay))
        except BaseException:
            self._close()
            raise
        finally:
            os.close(child_end)

    def code_read(self) -> dict[str, str]:
        """The user's code and configuration files that the job has read, with their texts as it saw them."""
        found = {}
        for message in self.said("code"):
            with contextlib.suppress(OSError):  # the job may have written the file itself
                seen, real = message["code"]
                found[seen] = Path(real).read_text(encoding="utf-8", errors="surrogateescape")
        return found

    @property
    def is_queued(self) -> bool:
        queued, left = ({message[word] for message in self.said(word)} for word in ("queued", "left_queue"))
        return bool(queued - left - {""})

    def _read_output(self, seconds: float) -> None:
        """For this long, and then whatever is there already."""
        deadline = time.monotonic() + seconds
        for _ in range(_MOST_READS):
            if not select.select([self._output], [], [], max(deadline - time.monotonic(), 0))[0]:
                return
            if not (data := os.read(self._output, _TAIL_BYTES)):  # it has closed its output
                return time.sleep(max(deadline - time.monotonic(), 0) / 4)
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
            self._files.log(data)

    def _listen(self, seconds: float) -> None:
        was_queued = self.is_queued
        self._read_output(seconds)
        for message in reports.collect(self.plan.status):
            if "step" in message:
                self.reports.append(message)
                self.step = max(self.step, message["step"])
            elif "skipped" in message:
                self.skipped = message["skipped"]
            else:
                self.messages.append(message)
                if "task_failed" in message and self.said("rank"):  # a script may get over an earlier step's failure
                    self._task_failed = min(self._task_failed, time.monotonic())
                continue
            self._moved = time.monotonic()
        self._moved = time.monotonic() if was_queued else self._moved

    def _is_stopped(self) -> bool:
        """Whether all ranks have ended their tapes, and some wait to be killed."""
        ends = self.said("end")
        if not any(end["waits"] for end in ends) or len(ends) < len(self.said("rank")):
            return False
        return len(ends) >= ends[0]["size"] or bool(self.said("other_nodes_ended"))

    def advance(self, seconds: float) -> None:
        """Wait this long for news, and end the job if it is over."""
        status = self._process.poll()
        self._listen(seconds if status is None else 0)
        if reason := self._why_stopped():
            self.end(f"The {self.label} was stopped. {reason}")
        elif unknown := self.said("cannot_run"):
            program, error = unknown[0]["cannot_run"]
            hint = f"as in 'python {program}'" if program.endswith(".py") else "or give its whole path"
            hint += ". If it is the value of one of srun's options, write --option=value" * unknown[0]["in_task"]
            self.end(f"Cannot run {program}: {error}. Check the program, {hint}.")
        elif failures := self.said("failure"):
            self.end(failures[0]["failure"] if failures[0]["refused"] else self._told(failures[0]["failure"]))
        elif self._is_stopped():
            self.end()
        elif status is not None:
            self.end(self._exit_failure(status))
        elif time.monotonic() - self._task_failed > _LAST_WORDS_SECONDS:
            self.end(self._exit_failure(self.said("task_failed")[-1]["task_failed"]))
        elif time.monotonic() - self._moved > self._timeout:
            advice = "Look for a collective that only some ranks call. If it is just slow, pass a larger `timeout`"
            self.end(self._told(f"It has finished no step for {self._timeout:g} s. {advice}."))

    def _why_stopped(self) -> str:
        """The job was about to write for real, or to train unwatched."""
        if stops := self.said("stopped"):
            return stops[0]["stopped"]
        if self.said("rank"):  # once ranks are being taped, a further Python is a helper of theirs
            return ""
        return next((message["unwatched"] for message in self.said("unwatched")), "")

    def _exit_failure(self, status: int) -> str:
        status = next((-message["killed_by"] for message in self.said("killed_by")), status)
        if status < 0:
            memory = ", most often for want of memory" * (-status == signal.SIGKILL)
            return self._told(f"It was killed by {signal.Signals(-status).name}{memory}.")
        if status:
            unreached = {each["launches"] for each in self.said("launches")} - {"salloc"} and not self.said("task")
            return self._told(f"It exited with status {status}.{_NO_TASK * bool(unreached)}")
        if self.step >= 0:
            return "" if len(self.said("end")) >= len(self.said("rank")) else self._told("It ended abruptly.")
        reasons = [message["why"] for message in sorted(self.said("why"), key=lambda message: -message["progress"])]
        return self._told(f"It ended without a training step: {next(iter(reasons), 'it never imported torch.')}")

    @property
    def printed(self) -> str:
        """The end of its output. Secrets are hidden before any cut could leave half of one unrecognised."""
        return redacted(self._tail.decode(errors="replace"), self._launcher.secrets).replace("\r", "\n").strip()

    def _told(self, what: str) -> str:
        lines = self.printed.splitlines()
        # A launcher ends with a summary of its own, below the error that matters.
        summary = next((at for at, line in enumerate(lines) if _LAUNCHERS_SUMMARY.match(line)), len(lines))
        lines = lines[:summary] or lines
        tail = "\n".join(f"    {line[:300]}" for line in _last_error(lines) + lines[-_TAIL_LINES:])
        output = f"The end of its output (`keep_files` keeps it all):\n{tail}" if tail else "It printed nothing."
        tape = self.tape
        step = self.plan.skip + (tape.steps if tape else self.step + 1)
        return f"The {self.label} failed at step {step}. {what} {output}"

    def end(self, failure: str = "") -> None:
        """Returns once every process that the job started is gone, and what it wrote is thrown away."""
        if self.ended:
            return
        self.ended, self.failure = True, redacted(failure, self._launcher.secrets, is_prose=True)
        deadline = time.monotonic() + self._timeout
        while self._process.poll() is None:
            # SIGTERM is repeated, since a supervisor that is still starting may ignore it, as its parent does.
            (self._process.terminate if time.monotonic() < deadline else self._process.kill)()
            self._listen(0.005)
        self._listen(0)
        self._close()
        if failure:
            with contextlib.suppress(OSError):
                mark_failed(self.indexes)

    def _close(self) -> None:
        os.close(self._output)
        self._files.close(self._launcher.folder)


def _last_error(lines: list[str]) -> list[str]:
    """The end of the last traceback, if what was printed after it has pushed it out of the lines that are shown."""
    bare = [_RANK_PREFIX.sub("", line) for line in lines]
    starts = [at for at, line in enumerate(bare) if line.startswith("Traceback (most recent call last)")]
    error = next((at for at in range(starts[-1] + 1, len(bare)) if not bare[at].startswith(" ")), 0) if starts else 0
    if not 0 < error < len(lines) - _TAIL_LINES:
        return []
    return [*lines[starts[-1] : error + 1][-_TAIL_LINES // 2 :], "..."]
