"""Finding the first module whose output, recomputed output or incoming gradient departs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from paritylab._core import EPSILON
from paritylab._judge import Terms, policy
from paritylab._judge.rules import backward as rules
from paritylab._measure.trace import ROOT, Trace

_UNRELATED = 0.5
"""An output that is off by this share may only be in another order, as rows that are sorted by expert are."""
_MEDIAN_TO_DEVIATION = 1.48
Call = tuple[Any, int]
"""A module, or for inputs a module and an argument; and which of its calls."""
Joined = dict[Call, np.ndarray]


class Departure(NamedTuple):
    module: str
    call: int
    seen: np.ndarray
    expected: np.ndarray
    limit: float
    widespread: bool
    """Most positions depart. A changed top-k or max-pool choice moves only a few."""

    @property
    def error(self) -> float:
        return _gap(self.seen, self.expected) / (_size(self.expected) or 1)


def _join(chunks: list[np.ndarray], shape: tuple[int, ...] | None, add: bool) -> np.ndarray | None:
    """The microbatches' values as one array of the wanted shape, along whichever dimension the batch was split."""
    first = chunks[0]
    if shape is not None and all(chunk.shape == shape for chunk in chunks):
        return np.sum(chunks, axis=0) if add else first  # the module does not see the batch
    for dim in range(first.ndim):
        try:
            joined = np.concatenate(chunks, axis=dim)
        except ValueError:
            continue
        if shape is None or joined.shape == shape:
            return joined
    return None


def _series(traces: list[Trace], kind: str) -> dict[str, list[list[np.ndarray]]]:
    """For each module and microbatch, the summaries of its calls."""
    series: dict[str, list[list[np.ndarray]]] = {}
    for trace in sorted(traces, key=lambda trace: trace.microbatch):
        for name, calls in getattr(trace, kind).items():
            series.setdefault(name, []).append(calls)
    return series


def joined(traces: list[Trace], kind: str, like: Joined | None = None) -> Joined:
    """Each call over the whole batch, in order of completion; with `like`, only calls that match one of its."""
    series = _series(traces, kind)
    if like is not None:
        calls = list(like)
    elif kind == "outputs":
        calls = list(dict.fromkeys(call for trace in traces for call in trace.calls))
    elif kind == "gradients":
        calls = list(dict.fromkeys(call for trace in traces for call in trace.arrivals))
    else:
        calls = [(name, index) for name, microbatches in series.items() for index in range(len(microbatches[0]))]
    result = {}
    for name, index in calls:
        microbatches = series.get(name, [])
        if like is not None and (name, index + 1) not in like and index == 0:
            # A wrapper may cut one call into several.
            chunks = [chunk for each in microbatches for chunk in (each[::-1] if kind == "gradients" else each)]
        else:
            chunks = [microbatch[index] for microbatch in microbatches if index < len(microbatch)]
        shape = None if like is None else like[name, index].shape
        if chunks and (whole := _join(chunks, shape, add=kind == "gradients")) is not None:
            result[name, index] = whole
    return result


def _gap(seen: np.ndarray, expected: np.ndarray) -> float:
    with np.errstate(invalid="ignore"):
        difference = np.where(np.isfinite(expected), seen.astype(float) - expected, 0)
    return float(np.nan_to_num(np.linalg.norm(difference), nan=np.inf, posinf=np.inf))


def _size(values: np.ndarray) -> float:
    return float(np.linalg.norm(values[np.isfinite(values)].astype(float)))


def _typical_gap(seen: np.ndarray, expected: np.ndarray) -> float:
    """The distance if every position were as far off as the median one."""
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(np.abs(seen.astype(float) - expected), nan=0, posinf=np.inf)
    return float(np.median(gaps) * _MEDIAN_TO_DEVIATION * np.sqrt(gaps.size)) if gaps.size else 0.0


class ModuleComparison:
    """The candidate's traces against the reference's on the same state and batch."""

    def __init__(
        self,
        candidate: list[Trace],
        reference: list[Trace],
        terms: Terms,
        ordered: bool = True,
        twinned_candidate: bool = False,
    ) -> None:
        """If the rows are not `ordered` alike, values are compared by size and not by position.

        Twins are reruns of the reference, unless that is a tape. Then there is a `twinned_candidate`.
        """
        self._ordered, self._twinned_candidate = ordered, twinned_candidate
        self.candidate, self.reference, self.terms = candidate, reference, terms
        self.expected = {kind: self._joined(reference, kind) for kind in ("outputs", "gradients")}
        # Under tensor parallelism a rank sees a slice of the features, whose projection is of another tensor.
        widths = [{entry for trace in traces for entry in trace.widths.items()} for traces in (candidate, reference)]
        self.sliced = sliced = {name for name, _ in widths[0]} - {name for name, _ in widths[0] & widths[1]}
        self.seen = {
            kind: {call: seen for call, seen in self._joined(candidate, kind, like).items() if call[0] not in sliced}
            for kind, like in self.expected.items()
        }

    def _joined(self, traces: list[Trace], kind: str, like: Joined | None = None) -> Joined:
        found = joined(traces, kind, like)
        return found if self._ordered else {call: np.sort(v, axis=None).reshape(v.shape) for call, v in found.items()}

    def _unequal(self, seen: Joined, expected: Joined) -> Iterator[Call]:
        share = policy.SAME_FORWARD if self.terms.half_compute else 0.0
        return (call for call in seen if _gap(seen[call], expected[call]) > share * _size(expected[call]))

    def output_errors(self) -> dict[Call, float]:
        expected = self.expected["outputs"]
        return {
            call: _gap(seen, expected[call]) / (_size(expected[call]) or 1)
            for call, seen in self.seen["outputs"].items()
        }

    def first_unequal(self) -> Call | None:
        return next(self._unequal(self.seen["outputs"], self.expected["outputs"]), None)

    @property
    def reaches_the_end(self) -> bool:
        """Whether the outputs that can be compared include the last ones."""
        last = next(reversed(self.expected["outputs"]), None)
        called_last = self.reference[0].calls[-2:] if self.reference else []
        return last in self.seen["outputs"] or any(call in self.seen["outputs"] for call in called_last)

    @property
    def same_forward(self) -> bool:
        """The same kernels ran on the same values, so no ReLU or top-k choice can have changed."""
        return self.reaches_the_end and self.first_unequal() is None

    def reproduces(self, traces: list[Trace], call: Call) -> bool:
        """Whether another run of the reference comes far closer to the candidate's output than the anchored one."""
        other = self._joined(traces, "outputs", self.expected["outputs"]).get(call)
        seen = self.seen["outputs"][call]
        return other is not None and _gap(seen, other) < 0.1 * _gap(seen, self.expected["outputs"][call])

    def _used(self, call: Call) -> np.ndarray | bool:
        """Positions that the loss depends on. Kernels differ freely on padding."""
        gradient, output = self.expected["gradients"].get(call), self.expected["outputs"][call]
        once = call[1] == 0 and (call[0], 1) not in self.expected["outputs"]
        if not (once and self._ordered):
            return True
        if gradient is not None and gradient.shape == output.shape and gradient.any():
            return gradient != 0
        # It has no gradient yet, as before a LoRA matrix of zeros. The first module that has one shows the padding.
        gradients = (self.expected["gradients"].get(other) for other in self.expected["outputs"])
        alike = (each for each in gradients if each is not None and output.ndim == 3 and each.shape == output.shape)
        return next((each != 0 for each in alike if each.any()), True)

    def _departure(self, kind: str, call: Call, noise: list[Joined]) -> Departure | None:
        seen = self.seen[kind][call]
        used = np.broadcast_to(self._used(call) if kind == "outputs" else True, seen.shape)
        actual, wanted = seen[used], self.expected[kind][call][used]
        twins = [twin[call][used] for twin in noise if call in twin]
        # Each call is judged twice: by its norm, and by its median position.
        distances = np.array([gap(actual, wanted) for gap in (_gap, _typical_gap)])
        own = actual if self._twinned_candidate else wanted
        floors = np.array([max((gap(twin, own) for twin in twins), default=0) for gap in (_gap, _typical_gap)])
        found = rules.output_beyond_floor(distances, floors, _size(wanted), actual.size, self.terms)
        return found and Departure(*call, actual, wanted, *found)

    def _around(self, call: Call) -> list[Call]:
        """The calls within which this one was made, innermost first."""
        calls, found = list(self.seen["outputs"]), dict[str, Call]()
        for name, number in calls[calls.index(call) + 1 :]:
            if name == ROOT or call[0].startswith(f"{name}."):
                found.setdefault(name, (name, number))
        return list(found.values())

    def _is_unrelated(self, call: Call) -> bool:
        seen, expected = (side["outputs"].get(call) for side in (self.seen, self.expected))
        return seen is not None and expected is not None and _gap(seen, expected) > _UNRELATED * _size(expected)

    def departures(self, kind: str, twins: list[list[Trace]]) -> Iterator[Departure]:
        """The calls whose outputs or gradients depart, in the order in which they were computed."""
        noise = [self._joined(traces, kind, self.expected[kind]) for traces in twins]
        for call in self.seen[kind]:
            found = self._departure(kind, call, noise)
            if found and kind == "gradients" and self._is_unrelated(call):
                continue
            # Rows sorted by expert and permuted heads look unrelated, yet leave the module around them as it was.
            around = self._around(call) if found and kind == "outputs" and found.error > _UNRELATED else []
            if found and all(self._departure(kind, outer, noise) for outer in around):
                yield found

    def culprit(self, first: Departure, twins: list[list[Trace]]) -> tuple[Call, Departure | None, bool]:
        """The innermost call around the first departure whose inputs do not depart, and its departure if that shows.

        Last, whether its inputs were seen to agree. Those of a layer that is split over ranks cannot be compared.
        """
        self.expected["inputs"] = expected = self._joined(self.reference, "inputs")
        self.seen["inputs"] = seen = self._joined(self.candidate, "inputs", expected)
        noise = {
            kind: [self._joined(traces, kind, self.expected[kind]) for traces in twins]
            for kind in ("inputs", "outputs")
        }

        def is_wrong(given: Call) -> bool:
            as_far = _gap(seen[given], expected[given]) > first.error / 2 * _size(expected[given])
            return as_far or self._departure("inputs", given, noise["inputs"]) is not None

        calls = [(first.module, first.call), *self._around((first.module, first.call))]
        handed_wrong = {(name, n) for (name, at), n in seen if (name, n) in calls and is_wrong(((name, at), n))}
        call = next((call for call in calls if call not in handed_wrong), calls[-1])
        had, compared = ({(name, number) for (name, _), number in inputs} for inputs in (expected, seen))
        agree = call not in handed_wrong and (call in compared or call not in had)
        return call, self._departure("outputs", call, noise["outputs"]), agree

    def reached_before(self, found: Departure) -> str | None:
        """The last module whose incoming gradient agreed. The fault lies between its output and `found`'s."""
        calls = list(self.seen["gradients"])
        earlier = calls[: calls.index((found.module, found.call))]
        return next((call[0] for call in reversed(earlier) if not self._is_unrelated(call)), None)

    def first_recomputed_differently(self) -> str | None:
        """A module whose second run matches none of its first runs."""
        share = 8 * EPSILON[self.terms.compute] if self.terms.half_compute else 1e-4
        for trace in self.candidate:
            for name, repeats in trace.recomputed.items():
                firsts = trace.outputs.get(name, [])
                # Both ways round where every call is repeated: one call may have been repeated in place of another.
                for runs, others in [(repeats, firsts), (firsts, repeats)][: 1 + (len(repeats) == len(firsts))]:
                    for run in runs:
                        gaps = [_gap(run, other) for other in others if other.shape == run.shape]
                        if gaps and min(gaps) > share * _size(run):
                            return name
        return None

    def lower_format(self, module: str) -> str | None:
        """The half format of the candidate's output, if the reference's is finer."""
        seen, expected = (traces[0].formats.get(module) for traces in (self.candidate, self.reference))
        return seen if seen and expected and EPSILON[seen] > max(EPSILON[expected], self.terms.policy.unit) else None
