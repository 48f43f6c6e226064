"""Telling the folders that all hosts share from those that each has for itself, such as /tmp."""

import os
import re

_LOCAL_TYPES = re.compile(r"ext\d|xfs|btrfs|zfs|f2fs|vfat|tmpfs|ramfs|rootfs|overlay|squashfs|erofs")
_SYSTEM = ("/proc/", "/sys/", "/dev/")


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _mounts() -> dict[str, tuple[str, str]]:
    """The device and the type of each mount, by its folder."""
    found = {}
    with open("/proc/self/mountinfo", errors="surrogateescape") as table:
        for fields in map(str.split, table):
            folder = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), fields[4])
            found[folder] = fields[2], fields[fields.index("-") + 1]
    return found


def _innermost(path: str, folders: list[str]) -> str:
    return max((folder for folder in folders if is_within(path, folder)), key=len, default="/")


def local_folders(workdir: str) -> dict[str, bool]:
    """For "/", and for each folder at which the answer changes: whether only this host has what lies below it.

    The file system of `workdir` counts as shared whatever its type, since the job's tasks can see it.
    """
    mounts, found = _mounts(), {"/": False}
    shared_device = mounts.get(_innermost(workdir, list(mounts)), ("", ""))[0]
    for folder, (device, kind) in sorted(mounts.items()):
        is_local = bool(_LOCAL_TYPES.fullmatch(kind)) and device != shared_device
        differs = is_local != found[_innermost(folder, list(found))] and not f"{folder}/".startswith(_SYSTEM)
        # Containers mount single files too. A network file system is not asked, since it may hang.
        if differs and (not _LOCAL_TYPES.fullmatch(kind) or os.path.isdir(folder)):
            found[folder] = is_local
    return found
