"""Making the private copy of one of the user's files."""

import errno
import os
import shutil
import signal

_CHUNK_BYTES = 1 << 26


def copy(source: str, target: str, with_content: bool) -> None:
    """A link is copied as a link. Holes stay holes: a preallocated array of a terabyte may hold next to nothing."""
    if os.path.islink(source):
        os.symlink(os.readlink(source), target)
    else:
        with open(target, "xb") as new:
            if with_content:
                with open(source, "rb") as old:
                    _copy_data(old.fileno(), new.fileno())
    shutil.copystat(source, target, follow_symlinks=False)


def _copy_data(old: int, new: int) -> None:
    os.ftruncate(new, size := os.fstat(old).st_size)
    done = 0
    while done < size:
        try:
            done = os.lseek(new, os.lseek(old, done, os.SEEK_DATA), os.SEEK_SET)
        except OSError as error:
            if error.errno == errno.ENXIO:  # the rest is a hole
                return
            raise
        hole = os.lseek(old, done, os.SEEK_HOLE)
        while done < hole and (sent := os.sendfile(new, old, done, min(hole - done, _CHUNK_BYTES))):
            if signal.SIGTERM in signal.sigpending():  # Ctrl-C must not wait for the copy of a large checkpoint
                raise InterruptedError(errno.EINTR, os.strerror(errno.EINTR))
            done += sent
        done = hole
