"""A commit's files, shown to a job in place of those in the checkout. Nothing here writes to the repository.

The job runs at the checkout's own path, so its data, its absolute paths and an editable install all lead to the right
place. Only the files that differ from the commit are exported.
"""

import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from paritylab._core import RecipeError

Overlay = dict[str, str | None]
"""For each path that a job sees differently: the file or folder that shows there, or None for nothing."""
_SUBMODULE = "160000"


def git(folder: Path, *words: str, given: bytes = b"", index: Path | None = None) -> bytes:
    # Inside a git hook, these would point to the user's index. Split and monitored indexes write into .git.
    environment = {name: value for name, value in os.environ.items() if name not in ("GIT_INDEX_FILE", "GIT_DIR")}
    environment |= {"GIT_OPTIONAL_LOCKS": "0"} | ({"GIT_INDEX_FILE": str(index)} if index else {})
    settings = (
        "core.splitIndex=false",
        "core.fsmonitor=false",
        "core.sparseCheckout=false",
        "core.hooksPath=/dev/null",
    )
    command = ["git", *(word for each in settings for word in ("-c", each)), *words]
    try:
        done = subprocess.run(command, cwd=folder, env=environment, input=given, capture_output=True, check=False)
    except FileNotFoundError:
        raise RecipeError("A revision needs git, which is not on PATH. Install it.") from None
    if done.returncode:
        raise RecipeError(f"`git {words[0]}` failed in {folder}: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def _listed(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


class Revision:
    def __init__(self, folder: Path, name: str) -> None:
        """`name` is anything that git takes for a commit, in the repository that holds `folder`."""
        try:
            self.top = Path(os.fsdecode(git(folder, "rev-parse", "--show-toplevel")).removesuffix("\n"))
        except RecipeError as error:
            raise RecipeError(f"{error}\nRun this in your git checkout, or pass its folder as `cwd`.") from None
        try:
            found = git(self.top, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        except RecipeError:
            raise RecipeError(
                f"The repository in {self.top} has no commit {name!r}. Check the name, or fetch it: a shallow clone, "
                "as in CI, has only the latest."
            ) from None
        self.commit = found.decode().strip()

    def _differing(self) -> Iterator[tuple[str, str, str]]:
        """Each path at which the checkout may differ, with its mode and object in the commit. Zeros if it has none."""
        raw = _listed(git(self.top, "diff-index", "--raw", "-z", "--no-renames", self.commit, "--"))
        yield from ((path, facts.split()[0][1:], facts.split()[2]) for facts, path in zip(raw[::2], raw[1::2]))
        # git does not look at files that are marked assume-unchanged or skip-worktree.
        unseen = {entry[2:] for entry in _listed(git(self.top, "ls-files", "-v", "-z")) if entry[0] in "hsS"}
        for entry in _listed(git(self.top, "ls-tree", "-r", "-z", self.commit)) if unseen else ():
            facts, _, path = entry.partition("\t")
            if path in unseen:
                yield path, facts.split()[0], facts.split()[2]

    def _first_missing(self, path: str) -> str:
        """The path itself, or the first folder on the way to it that the checkout lacks."""
        folders = (str(each) for each in reversed(Path(path).parents[:-1]))
        return next(
            (each for each in folders if not (self.top / each).is_dir() or (self.top / each).is_symlink()), path
        )

    def export(self, into: Path) -> Overlay:
        """`into` is a new folder."""
        (files := into / "files").mkdir(parents=True)
        overlay: Overlay = {}
        differing = list(self._differing())
        present = [path for path, mode, _ in differing if mode not in ("000000", _SUBMODULE)]
        git(self.top, "read-tree", self.commit, index=into / "index")
        names = b"".join(os.fsencode(path) + b"\0" for path in dict.fromkeys(present))
        git(self.top, "checkout-index", "-z", "--stdin", f"--prefix={files}/", given=names, index=into / "index")
        for number, (path, mode, commit) in enumerate(differing):
            if mode == "000000":
                overlay[str(self.top / path)] = None
            elif mode == _SUBMODULE and (self.top / path / ".git").exists():
                overlay |= Revision(self.top / path, commit).export(into / str(number))
            elif mode == _SUBMODULE:
                raise RecipeError(f"The submodule {path} is not checked out. Run `git submodule update --init`.")
        for path in present:
            mark_as_new(files / path, self.top / path)
            overlay[str(self.top / self._first_missing(path))] = str(files / self._first_missing(path))
        return overlay | dict.fromkeys(self._emptied(overlay))

    def _emptied(self, overlay: Overlay) -> Iterator[str]:
        """Folders that the commit lacks. Python would import an empty one as a package."""
        gone, used = {Path(path) for path, shown in overlay.items() if shown is None}, set[Path]()
        used.update(folder for path, shown in overlay.items() if shown for folder in (Path(path), *Path(path).parents))
        folders = {folder for path in gone for folder in path.parents if self.top in folder.parents} - used
        for folder in sorted(folders, reverse=True):
            if folder.is_dir() and all(each in gone or each.name == "__pycache__" for each in folder.iterdir()):
                gone.add(folder)
                yield str(folder)


def mark_as_new(file: Path, replaced: Path) -> None:
    """Python takes a cached .pyc for a source of the same size and second, and `make` rebuilds only what is newer."""
    when = max(time.time(), replaced.stat().st_mtime + 1 if replaced.exists() else 0)
    os.utime(file, (when, when), follow_symlinks=False)
