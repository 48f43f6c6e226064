"""Module traces as a tape stores them: their structure as JSON, and all their numbers in one vector."""

import json
from typing import Any

import numpy as np

from paritylab._core.memory import without_collecting
from paritylab._measure import Trace
from paritylab._store import tensor_files
from paritylab._store.entries import read_bytes
from paritylab._store.tape_files import TapeFiles

_SERIES = ("outputs", "recomputed", "gradients", "inputs")


def written(traces: list[Trace], unscale: float, files: TapeFiles) -> dict[str, Any] | None:
    """What a header says of them, or None if they are empty. Gradients are multiplied by `unscale`.

    Their structure is stored beside their numbers, so that it is parsed only if a diagnosis needs it.
    """
    arrays: list[np.ndarray] = []
    places: dict[int, tuple[int, tuple[int, ...]]] = {}

    def place(array: np.ndarray, factor: float) -> tuple[int, tuple[int, ...]]:
        if (found := places.get(id(array))) is None:
            found = places[id(array)] = len(arrays), array.shape
            arrays.append(array if factor == 1 else array * factor)
        return found

    on_host, passes = [trace.on_host() for trace in traces], []
    for trace in on_host:
        passes.append(own := {name: getattr(trace, name) for name in ("calls", "arrivals", "formats", "widths")})
        own["part"] = trace.microbatch
        for kind in _SERIES:
            factor = unscale if kind == "gradients" else 1
            own[kind] = [(name, [place(a, factor) for a in calls]) for name, calls in getattr(trace, kind).items()]
    if not arrays:
        return None
    ends, values = np.cumsum([array.size for array in arrays]).tolist(), np.concatenate(arrays, axis=None)
    text = json.dumps([ends, passes], separators=(",", ":"), check_circular=False).encode()
    ((path, start),) = files.arrays([np.frombuffer(values.tobytes() + text, np.uint8)])
    return {"file": path.name, "place": start, "bytes": [values.nbytes, len(text)], "wide": values.itemsize == 8}


def _structure_and_values(stored: dict[str, Any]) -> tuple[list[Any], np.ndarray]:
    path, place = stored["path"], stored["place"]
    if "passes" in stored:  # versions 1 and 2
        return stored["passes"], tensor_files.load(path)[str(place)].numpy().copy()
    values, text = np.split(read_bytes(path, place, sum(stored["bytes"])).copy(), stored["bytes"][:1])
    return json.loads(text.tobytes()), values.view(np.float64 if stored["wide"] else np.float32)


@without_collecting()
def read(stored: dict[str, Any]) -> list[Trace]:
    """From the `traces` of a rank's header."""
    (ends, passes), values = _structure_and_values(stored)
    arrays, found = [values[start:end] for start, end in zip([0, *ends], ends)], []
    for own in passes:
        trace = Trace(own["part"], formats=own["formats"], widths=own["widths"])
        trace.calls, trace.arrivals = ([(name, call) for name, call in own[kind]] for kind in ("calls", "arrivals"))
        for kind in _SERIES:
            for name, calls in own[kind]:
                summaries = [arrays[place].reshape(shape) for place, shape in calls]
                getattr(trace, kind)[tuple(name) if kind == "inputs" else name] = summaries
        found.append(trace)
    return found
