"""The private view of the files, with the kernel's own behaviour as the truth. No training is involved."""

import os
import subprocess
import sys
import textwrap

import pytest
from helpers import NAMESPACES, ROOT, run, snapshot

SCRIPTS = ROOT / "tests/scripts"


@pytest.fixture
def work(tmp_path):
    top = tmp_path / "my wörk"
    for folder in ("a/a/a", "a/b", "b/c", "c"):
        (top / folder).mkdir(parents=True)
    for folder in (".", "a", "a/a", "b", "b/c"):
        (top / folder / "f").write_text(f"1 in {folder}")
    (top / "g").write_text("g1")
    for link, target in {"link": "a/b", "a/link": top / "b/f", "b/link": "../c/g"}.items():
        (top / link).symlink_to(target)
    return top


def privately(work, confined, *command, **options):
    before = snapshot(work)
    done = run(
        *confined, sys.executable, SCRIPTS / "in_sandbox.py", work.parent / "scratch", *command, cwd=work, **options
    )
    assert snapshot(work) == before
    return done


def assert_as_for_real(work, confined, *command):
    private = privately(work, confined, *command).stdout
    assert private and private.splitlines() == run(*confined, *command, cwd=work).stdout.splitlines()


@NAMESPACES
@pytest.mark.parametrize("seed", range(12))
def test_random_operations_give_what_they_give_for_real_and_change_nothing(work, confined, seed):
    assert_as_for_real(work, confined, sys.executable, "-S", SCRIPTS / "file_operations.py", seed)


SHELL_STEPS = {
    "a new folder": "mkdir -p out/1 && cd out/1 && echo x > log && /bin/pwd && cat ../../g log && ls ..",
    "a new program": "printf '#!/bin/sh\\ncat \"$0\" f' > s && chmod +x s && ./s && cp /bin/echo e && ./e hi",
    "a renamed folder": "mv a old && cd old/a && /bin/pwd && echo 2 >> f && cat f ../f && cd ../.. && find . | sort",
    "an archive": "tar cf all.tar a b && rm -r a b && tar xf all.tar && find . -type f | sort | xargs wc -c",
    "git": "git init -q . && git add . && git stash list && git ls-files",
    "a long listing": "cd a; seq 3000 | xargs touch; find . -name '1*' -delete; ls | wc -l; cd ..; rm -r a; ls",
    "a new interpreter": "cp /bin/sh own && printf '#!%s -e\\necho $0 $@ $-' ./own > s && chmod +x s && ./s 1 '2 3'",
    "a pipe": "mkfifo p && (echo through > p &) && cat p",
}


@NAMESPACES
@pytest.mark.parametrize("step", SHELL_STEPS)
def test_shell_steps(work, confined, step):
    assert_as_for_real(work, confined, "bash", "-c", SHELL_STEPS[step])


@NAMESPACES
def test_removing_a_deep_tree_of_the_users(work, confined):
    (work / "/".join("123456789")).mkdir(parents=True)
    assert_as_for_real(work, confined, "bash", "-c", "rm -r 1 && ls")


@NAMESPACES
def test_what_the_user_may_not_write_stays_so(work, confined):
    (work / "g").chmod(0o444), (work / "c").chmod(0o555)
    assert_as_for_real(work, confined, "bash", "-c", "exec 2> /dev/null; echo x > g; echo $?; touch c/new; echo $?")


@NAMESPACES
def test_the_job_may_change_a_folders_permissions(work, confined):
    (work / "c").chmod(0o555)
    steps = "exec 2> /dev/null; chmod u+w c; touch c/new; ls c; chmod 500 b; touch b/new; echo $?; stat -c %a b c"
    assert_as_for_real(work, confined, "bash", "-c", steps)


PROGRAMS = {
    "a socket with a long path": """
        import multiprocessing.connection as connection, os
        os.mkdir(folder := "d" * 90)
        listener = connection.Listener(f"{folder}/socket")
        connection.Client(f"{folder}/socket").send(7)
        print(listener.accept().recv())""",
    "a database": """
        import sqlite3
        (own := sqlite3.connect("db")).executescript("pragma journal_mode=wal; create table t as select 1")
        print(sqlite3.connect("db").execute("select * from t").fetchall())""",
    "a mapped file": """
        import mmap
        mmap.mmap((file := open("g", "r+b")).fileno(), 0)[:1] = b"X"
        print(open("g").read())""",
    "a file that was left open, and is then written to": """
        text = (forgotten := open("g")).read()
        open("g", "w").write(text * 2)
        print(open("g").read())""",
    "a file that is read while it is open for writing too": """
        reader, writer = open("g"), open("g", "a", buffering=1)
        print(reader.read(), file=writer), print(open("g").read())""",
    "a module written after the folder was listed": """
        import importlib.util, time
        importlib.util.find_spec("made"), time.sleep(0.05)
        open("made.py", "w").write("print(1)")
        import made""",
    "threads under signals": """
        import concurrent.futures, pathlib, signal
        signal.signal(signal.SIGALRM, lambda *_: None), signal.setitimer(signal.ITIMER_REAL, 1e-3, 1e-3)
        use = lambda n: (path := pathlib.Path(f"a/{n}")).write_text("x" * n) + len(path.read_text())
        print(sum(concurrent.futures.ThreadPoolExecutor(8).map(use, range(400))))
        signal.setitimer(signal.ITIMER_REAL, 0)""",
}


@NAMESPACES
@pytest.mark.parametrize("program", PROGRAMS)
def test_programs(work, confined, program):
    assert_as_for_real(work, confined, sys.executable, "-B", "-c", textwrap.dedent(PROGRAMS[program]))


def test_a_run_adds_to_a_cache_and_changes_nothing_that_was_there(work):
    hub = work.parent / "hub"
    for name in ("models--old/weights", "models--old/config", "runs/last.pt"):
        (hub / name).parent.mkdir(parents=True, exist_ok=True)
        (hub / name).write_text("mine")
    steps = f"""set -e; echo new > made; mkdir {hub}/models--new; mv made g {hub}/models--new; cd {hub}
        echo x > runs/last.pt; echo x > runs/next.pt; echo x >> models--old/weights; rm models--old/config
        echo x > models--old/part; mv models--old/part models--old/more; cat */*"""
    done = privately(work, [], "bash", "-c", steps, env=os.environ | {"HF_HUB_CACHE": str(hub)})
    assert done.stdout == "g1new\nx\nminex\nx\nx\n"
    assert {str(path.relative_to(hub)): path.read_text() for path in hub.glob("*/*")} == {
        **dict.fromkeys(["models--old/weights", "models--old/config", "runs/last.pt"], "mine"),
        **{"models--new/made": "new\n", "models--new/g": "g1", "models--old/more": "x\n"},
    }


def test_a_cache_that_does_not_exist_yet_is_filled(work):
    steps = "mkdir -p ../hub/models--draft; cd ../hub; echo x > models--draft/f; mv models--draft models--a; cat */f"
    done = privately(work, [], "bash", "-c", steps, env=os.environ | {"HF_HUB_CACHE": "../hub"})
    assert done.stdout == (work.parent / "hub/models--a/f").read_text() == "x\n"


@NAMESPACES
def test_a_write_shows_under_every_name_of_a_hard_linked_file(work, confined):
    os.link(work / "g", work / "a/same")
    assert_as_for_real(work, confined, "bash", "-c", "echo 2 >> g; cat a/same; rm g; echo 3 >> a/same; cat a/same")


def test_the_copy_of_a_sparse_file_is_sparse(work):
    with (work / "array").open("wb") as file:
        file.seek(2**24), file.write(b"middle"), file.truncate(2**26)
    assert_as_for_real(work, [], "bash", "-c", "echo end >> array; cksum array")
    assert next(work.parent.glob("scratch/root/**/array")).stat().st_blocks * 512 < 2**20


@pytest.mark.parametrize(
    ("before", "after", "told"),
    [
        ("old = mmap.mmap(os.open('g', 0), 0, prot=mmap.PROT_READ)", "old[:]", "which it has mapped into memory"),
        ("old = open('g')", "old.read()", "through a handle that it had opened before"),
    ],
)
def test_a_job_that_would_not_read_back_its_own_write_is_stopped(work, before, after, told):
    program = f"import mmap, os; {before}; open('g', 'r+').write('X'); {after}"
    assert told in privately(work, [], sys.executable, "-c", program, expect=1).stderr


@NAMESPACES
def test_a_file_that_cannot_be_copied_stops_the_job_before_it_is_written(work, confined):
    """The limit on a file's size stands for a full disk."""
    (work / "big.log").write_bytes(bytes(100_000))
    limited = [*confined, "prlimit", "--fsize=50000"]
    done = privately(work, limited, "bash", "-c", "echo more >> big.log; echo went on", expect=1)
    assert "big.log, and no private copy" in done.stderr and "--workdir" in done.stderr and not done.stdout


@pytest.mark.parametrize("line", ["sbatch", "docker run", "srun --task-prolog=x", "srun --multi", "ssh -f node"])
def test_a_launcher_whose_commands_are_out_of_reach_is_stopped(work, line):
    (program := work / line.split()[0]).write_text("#!/bin/sh\necho ran")
    program.chmod(0o755)
    done = privately(work, [], "bash", "-c", f"./{line} python train.py; echo went on", expect=1)
    assert f"about to run {program.name}" in done.stderr and not done.stdout


def test_a_torch_that_the_job_has_installed_itself_is_noticed_too(work):
    line = f"""mkdir torch && touch torch/_C.own.so && {sys.executable} -S -c 'open("torch/_C.own.so")'"""
    assert "runs Python with -S" in privately(work, [], "bash", "-c", line).stderr


def test_entering_a_container_is_stopped(work):
    done = privately(work, [], sys.executable, "-c", "import os; os.chroot('a')", expect=1)
    assert "run paritylab inside it" in done.stderr


def test_where_tracing_is_refused_nothing_runs(work):
    """A process can have only one tracer."""
    inner = [sys.executable, SCRIPTS / "in_sandbox.py", work.parent / "scratch/inner", "echo", "ran"]
    done = privately(work, [], *inner, expect=1)
    assert "does not allow that (ptrace: " in done.stdout and "ran" not in done.stdout.splitlines()


def test_no_process_outlives_a_supervisor_that_is_killed(work):
    command = [sys.executable, SCRIPTS / "in_sandbox.py", work.parent / "scratch", "bash", "-c"]
    with subprocess.Popen([*command, "setsid sleep 600 & echo $PPID; wait"], stdout=subprocess.PIPE, cwd=work) as outer:
        os.kill(int(outer.stdout.readline()), 9)
        assert outer.communicate(timeout=60)[0] == b""  # which ends only once `sleep` has closed the pipe


def test_one_sigterm_ends_a_job_whenever_it_arrives(tmp_path):
    assert run(sys.executable, "-S", SCRIPTS / "ending_at_random.py", tmp_path, 1000).stdout == "1000\n"


def test_a_pending_sigterm_ends_the_copy_of_a_file(work):
    program = f"""
        import signal, sys
        sys.path.append({str(ROOT / "paritylab")!r})
        from _sandbox.copying import copy
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        signal.raise_signal(signal.SIGTERM)
        copy("f", "copy", with_content=True)
    """
    assert "InterruptedError" in run(sys.executable, "-c", textwrap.dedent(program), cwd=work, expect=1).stderr
