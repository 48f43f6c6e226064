"""The saved result: a zip of one JSON file and two raw arrays for each run. Nothing in it is ever executed."""

import dataclasses
import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from paritylab._core import FormatError, Key, Kind, parsed_key
from paritylab._core.files import write_whole
from paritylab._judge import Doubt
from paritylab._result.about import About
from paritylab._result.finding import Finding
from paritylab._result.log import COLUMNS, Log, Remarks
from paritylab._result.outcome import Outcome
from paritylab._result.tolerance import Tolerance, checked_tolerance

FORMAT = "paritylab-result"
VERSION = 3
_UPCAST = "upcast/"
SIZE_LIMIT = 4 * 2**30
"""Bytes after unpacking."""


def _described(log: Log) -> dict[str, Any]:
    return {
        "rtols": log.rtols,
        "losses": log.losses,
        "identical": log.identical,
        "findings": [dataclasses.asdict(finding) for finding in log.findings],
        "remarks": dataclasses.asdict(log.remarks),
        "untrained": log.untrained,
        "resolution": log.resolution,
        "keys": [(key.kind.value, key.name, key.entry) for key in log.keys],
        "columns": COLUMNS,
    }


def save(result: Outcome, path: str | os.PathLike[str]) -> None:
    log, tolerance = result._log, result.tolerance
    header = {
        "format": FORMAT,
        "version": VERSION,
        "about": dataclasses.asdict(result._about),
        "tolerance": tolerance if isinstance(tolerance, str) else {"rtol": tolerance.rtol, "atol": tolerance.atol},
        "unfinished": result._unfinished,
        **_described(log),
        "upcast": log.upcast and _described(log.upcast),
    }

    def write(file: Path) -> None:
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("result.json", json.dumps(header))
            for folder, rows in {"": log.rows, **({_UPCAST: log.upcast.rows} if log.upcast else {})}.items():
                index = np.column_stack([rows.step, rows.series])
                archive.writestr(f"{folder}index.i32", index.astype("<i4").tobytes())
                by_column = rows.values.T  # which compresses better
                archive.writestr(f"{folder}values.f32", by_column.astype("<f4").tobytes())

    write_whole(path, write)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _migrate_from_1(header: dict[str, Any], columns: dict[str, np.ndarray]) -> None:
    """Version 1 spelled kinds into names, and without anchoring stored a quarter of the limit as the floor."""
    keys = (parsed_key(phase, name) for phase, name in header["keys"])
    header |= {"resolution": 0.0, "keys": [(key.kind.value, key.name, key.entry) for key in keys]}
    if not header["about"]["anchored"]:
        # These are version 2's numbers. An old file must read the same whatever becomes of policy.py.
        floor = {"fp64": 2.0**-42, "fp32": 2.0**-13, "tf32": 2.0**-10, "fp16": 2.0**-10, "bf16": 2.0**-7}
        derived, all_noise = floor[header["about"]["coarsest_format"]], columns["limit"] >= 0.9
        columns["floor"] = np.where(all_noise, columns["floor"], derived).astype(np.float32)


def _migrate_from_2(remarks: dict[str, Any]) -> None:
    """Version 2 had a list of sentences for each scope of doubt, and no codes."""
    lists = {"any": "doubts", "auto": "blind", "fixed": "undrifted"}
    remarks["doubts"] = [("not_saved", scope, text) for scope, name in lists.items() for text in remarks.pop(name, ())]


def _read_log(archive: zipfile.ZipFile, folder: str, header: dict[str, Any]) -> Log:
    index = np.frombuffer(archive.read(f"{folder}index.i32"), "<i4").reshape(-1, 2)
    values = np.frombuffer(archive.read(f"{folder}values.f32"), "<f4").reshape(len(header["columns"]), len(index))
    stored = dict(zip(header["columns"], values))
    if header["version"] == 1:
        _migrate_from_1(header, stored)
    if header["version"] <= 2:
        _migrate_from_2(header["remarks"])
    keys = [Key(Kind(kind), str(name), str(entry)) for kind, name, entry in header["keys"]]
    if len(index) and (index.min() < 0 or index[:, 1].max() >= len(keys)):
        raise ValueError("a row names no tensor")
    log = Log(header["rtols"], header["resolution"])
    log.restore(keys, index, np.column_stack([stored[name] for name in COLUMNS]))
    log.losses, log.identical, log.untrained = header["losses"], bool(header["identical"]), header["untrained"]
    log.findings = [Finding(**{key: _tuples(value) for key, value in found.items()}) for found in header["findings"]]
    log.remarks = Remarks(**header["remarks"] | {"doubts": [Doubt(*each) for each in header["remarks"]["doubts"]]})
    return log


def _read(archive: zipfile.ZipFile, path: Path, size_limit: int) -> Outcome:
    size = sum(member.file_size for member in archive.infolist())
    if size > size_limit:
        raise FormatError(
            f"{path} unpacks to {size:,} bytes, over the limit of {size_limit:,}. If you trust it, raise `size_limit`."
        )
    header = json.loads(archive.read("result.json"))
    if header["format"] != FORMAT:
        raise ValueError("another format")
    if header["version"] > VERSION:
        raise FormatError(
            f"{path} has format version {header['version']}, and this paritylab reads up to {VERSION}. Upgrade it."
        )
    log = _read_log(archive, "", header)
    log.upcast = _read_log(archive, _UPCAST, header | header["upcast"]) if header.get("upcast") else None
    if header["version"] <= 2:
        header["about"]["not_upcast"] = "the release that saved this result could not upcast"
    tolerance = header["tolerance"]
    tolerance = Tolerance(**tolerance) if isinstance(tolerance, dict) else checked_tolerance(tolerance)
    return Outcome(log, About(**header["about"]), tolerance, header["unfinished"])


def load(path: Path, size_limit: int) -> Outcome:
    if not path.is_file():
        raise FormatError(f"There is no file or folder {path}. Check the path.")
    try:
        with zipfile.ZipFile(path) as archive:
            return _read(archive, path, size_limit)
    except FormatError:
        raise
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        OSError,
        KeyError,
        TypeError,
        ValueError,
        AttributeError,
        RuntimeError,
    ) as error:
        raise FormatError(
            f"{path} is truncated, corrupt or not a saved result ({error!r}). Copy it again, or repeat result.save."
        ) from error
