"""Random operations on files below the current folder: `file_operations.py SEED`. Prints the outcome of each."""

import errno
import os
import random
import shutil
import stat
import subprocess
import sys
from pathlib import Path

draw, top = random.Random(int(sys.argv[1])), os.getcwd()


def path():
    names = "/".join(draw.choices(["a", "b", "c", "f", "g", "link"], k=draw.choice([1, 1, 2, 2, 3])))
    return draw.choice(["", "", f"{top}/", f"{top}/a/../", "./"]) + names + "/" * (draw.random() < 0.05)


def write(mode):
    with Path(path()).open(mode) as file:
        return file.write(str(draw.random()))


def described(status):
    return stat.S_IFMT(status.st_mode), stat.S_ISREG(status.st_mode) and (status.st_size, status.st_mode)


def through_descriptor(flags, use):
    descriptor = os.open(path(), flags)
    try:
        return use(descriptor)
    finally:
        os.close(descriptor)


def in_folder():
    os.chdir(path())
    try:
        return str(Path.cwd()).removeprefix(top), write("w"), sorted(map(str, Path().iterdir()))
    finally:
        os.chdir(top)


def change_mode(target):
    if stat.S_ISREG(os.stat(target).st_mode):
        os.chmod(target, draw.choice([0o600, 0o640, 0o755]))


def set_time():
    os.utime(name := path(), (7, 7))
    return Path(name).is_file() and Path(name).stat().st_mtime


def shell(*words):
    return subprocess.run(words, capture_output=True).returncode


def tree():
    found = {}
    for folder, folders, files in os.walk("."):
        for entry in (Path(folder, name) for name in folders + files):
            content = entry.readlink().name if entry.is_symlink() else entry.is_file() and entry.read_text()
            found[str(entry)] = described(entry.lstat()), content
    return sorted(found.items())


OPERATIONS = {
    **{f"open {mode}": lambda mode=mode: write(mode) for mode in ("w", "a", "x", "r+")},
    **{name: lambda name=name: getattr(os, name)(path()) for name in ("mkdir", "makedirs", "rmdir", "unlink")},
    "read": lambda: Path(path()).read_text(),
    "rename": lambda: os.rename(path(), path()),
    "replace": lambda: os.replace(path(), path()),
    "link": lambda: os.link(path(), path(), follow_symlinks=False),
    "symlink": lambda: os.symlink(path().rstrip("/"), path()),
    "readlink": lambda: os.readlink(path()).removeprefix(top),
    "realpath": lambda: os.path.realpath(path()).removeprefix(top),
    "stat": lambda: described(os.stat(path())),
    "lstat": lambda: described(os.lstat(path())),
    "list": lambda: sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in os.scandir(path())),
    "truncate": lambda: os.truncate(path(), 2),
    "chmod": lambda: change_mode(path()),
    "utime": set_time,
    "rmtree": lambda: shutil.rmtree(path()) if draw.random() < 0.3 else None,
    "chdir": in_folder,
    "fchmod": lambda: through_descriptor(os.O_RDONLY, change_mode),
    "mkdirat": lambda: through_descriptor(os.O_DIRECTORY, lambda folder: os.mkdir(path(), dir_fd=folder)),
    "reopen": lambda: through_descriptor(os.O_RDONLY, lambda own: Path(f"/dev/fd/{own}").write_text("again")),
    "mv": lambda: shell("mv", "-T", path(), path()),
    "sed": lambda: shell("sed", "-i", "s/1/one/", path()),
    "tree": tree,
}

for _ in range(150):
    name = draw.choice(list(OPERATIONS))
    try:
        print(name, OPERATIONS[name]())
    except OSError as error:
        print(name, errno.errorcode.get(error.errno))
print(tree())
