"""Module traces as a tape stores them: their structure as JSON, and all their numbers in one vector."""

from typing import Any

import numpy as np

from paritylab._measure import Trace
from paritylab._store import tensor_files
from paritylab._store.entries import read_bytes

_SERIES = ("outputs", "recomputed", "gradients", "inputs")


def encoded(traces: list[Trace], unscale: float) -> tuple[list[Any], np.ndarray] | None:
    """Gradients are multiplied by `unscale`. None if the traces are empty."""
    arrays: list[np.ndarray] = []
    places: dict[int, int] = {}

    def place(array: np.ndarray, factor: float) -> list[Any]:
        if id(array) not in places:
            places[id(array)] = len(arrays)
            arrays.append(array.ravel() if factor == 1 else array.ravel() * factor)
        return [places[id(array)], array.shape]

    on_host, passes = [trace.on_host() for trace in traces], []
    for trace in on_host:
        passes.append(own := {name: getattr(trace, name) for name in ("calls", "arrivals", "formats", "widths")})
        own["part"] = trace.microbatch
        for kind in _SERIES:
            factor = unscale if kind == "gradients" else 1
            own[kind] = [[name, [place(a, factor) for a in calls]] for name, calls in getattr(trace, kind).items()]
    ends = np.cumsum([len(array) for array in arrays]).tolist()
    return ([ends, passes], np.concatenate(arrays)) if arrays else None


def read(stored: dict[str, Any]) -> list[Trace]:
    """From the `traces` of a rank's header."""
    (ends, passes), path, place = stored["passes"], stored["path"], stored["place"]
    if "wide" in stored:
        dtype = np.dtype(np.float64 if stored["wide"] else np.float32)
        values = read_bytes(path, place, ends[-1] * dtype.itemsize).view(dtype)
    else:  # versions 1 and 2
        values = tensor_files.load(path)[str(place)].numpy()
    arrays, found = np.split(values.copy(), ends), []
    for own in passes:
        trace = Trace(own["part"], formats=own["formats"], widths=own["widths"])
        trace.calls, trace.arrivals = ([(name, call) for name, call in own[kind]] for kind in ("calls", "arrivals"))
        for kind in _SERIES:
            for name, calls in own[kind]:
                summaries = [arrays[place].reshape(shape) for place, shape in calls]
                getattr(trace, kind)[tuple(name) if kind == "inputs" else name] = summaries
        found.append(trace)
    return found
