"""Keeping one tensor of one step whole, from among the snapshots that a comparison measures."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from paritylab._backends.in_process.inquiry import Inquiry
from paritylab._core import STATE, Key, Kind, ParityError, listed
from paritylab._instrument.tracing.distances import gap, size
from paritylab._instrument.tracing.guide import Guide
from paritylab._instrument.tracing.trace import OperatorTrace
from paritylab._measure import Snapshot
from paritylab._measure.assembly import Whole
from paritylab._state import Region

_PREFIXES = {Kind.OPTIMIZER: "optimizer.", Kind.ATTRIBUTE: "attribute.", Kind.TRACKED: "tracked."}


@dataclass(kw_only=True)
class Capture:
    """Copies on the host. A tensor that a side lacks is None."""

    reference: Tensor | None = None
    candidate: Tensor | None = None
    """Where replicas disagree, the one that is furthest off."""
    replicas: dict[int, Tensor] = field(default_factory=dict)
    shards: list[tuple[int, Region]] = field(default_factory=list)
    stage: str = ""
    batch: Any = None
    state: dict[str, Tensor] = field(default_factory=dict)

    @property
    def distance(self) -> float:
        if self.candidate is None or self.reference is None or self.candidate.shape != self.reference.shape:
            return 0.0 if self.candidate is self.reference else float("inf")
        return gap(self.candidate, self.reference)


def on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def whole_state(snapshot: Snapshot, kinds: tuple[Kind, ...] = STATE) -> dict[Key, Tensor]:
    found: dict[Key, Tensor] = {}
    for keys in snapshot.batches(snapshot.keys(*kinds)):
        found |= {key: on_host(whole.values) for key, whole in snapshot.fetch(keys).items()}
    return found


def _whole(snapshot: Snapshot, key: Key) -> Whole | None:
    if key.kind is Kind.SETTING:
        value = snapshot.facts.settings.get(key.name, {}).get(key.entry)
        return Whole(torch.tensor(value, dtype=torch.float64)) if isinstance(value, int | float | tuple) else None
    if key.kind is Kind.START:  # for a further name of a tied weight there is none
        key = next((own for own in snapshot.keys(*STATE) if own.label == key.label), key)
    return snapshot.fetch([key]).get(key)


class Capturer(Inquiry):
    def __init__(self, step: int, key: Key, with_state: bool = True) -> None:
        self.step, self.key, self._with_state = step, key, with_state
        self._by_stage: dict[str, Capture] = {}
        self._state: dict[Key, Tensor] = {}

    def capture(self, step: int, stage: str, candidate: Snapshot, reference: Snapshot | None) -> None:
        begins = (step, stage) in ((self.step - 1, "update"), (self.step, "start"), (self.step, "loaded"))
        if begins and self._with_state and not (stage == "update" and self._state):
            self._state = whole_state(candidate)
        kind = self.key.kind
        if step != self.step or reference is None or (stage == "start") != (kind is Kind.START):
            return
        if (stage == "clipping" and kind is not Kind.CLIPPED) or (kind is Kind.SETTING and stage != "backward"):
            return
        stage = "backward" if stage == "clipping" else stage
        if kind is Kind.SETTING and stage in self._by_stage:
            return  # the anchor does not follow the schedule where a free-running reference does
        actual, wanted = _whole(candidate, self.key), _whole(reference, self.key)
        capture = Capture(reference=on_host(wanted.values) if wanted else None, stage=stage)
        if actual:
            capture.candidate, capture.shards = on_host(actual.values), actual.shards
            capture.replicas = {rank: on_host(each) for rank, each in actual.replicas.items()}
        if capture.replicas and wanted and not wanted.replicas:
            capture.candidate = max(capture.replicas.values(), key=lambda each: gap(each, capture.reference))
        if actual or wanted:
            self._by_stage[stage] = capture  # the anchored snapshot comes after the free-running one

    @property
    def captured(self) -> Capture:
        """A tensor can be compared several times in a step, as a buffer is. This is the pair that differs most."""
        latest_first = reversed(self._by_stage.values())
        capture = max(latest_first, key=lambda each: each.distance, default=Capture())
        capture.state = {_PREFIXES.get(key.kind, "") + key.label: tensor for key, tensor in self._state.items()}
        return capture


def _stacked(parts: list[Tensor | None]) -> Tensor | None:
    present = [torch.atleast_1d(part) for part in parts if part is not None]
    if len(present) < len(parts) or len(present) == 1:
        return parts[0]
    alike = len({part.shape[1:] for part in present}) == 1
    return torch.cat(present if alike else [part.flatten() for part in present])


def outputs_of(
    name: str, sides: list[tuple[Guide, OperatorTrace]], least_error: float
) -> tuple[Tensor | None, Tensor | None]:
    """The candidate's and the reference's, of the first call and tensor that is off by `least_error`."""
    crossings = sides[0][1].crossings
    gates = [gate for gate in crossings if gate.call[0] == name and not gate.entering]
    if not gates:
        called = list(dict.fromkeys(gate.call[0] for gate in crossings if gate.call[0]))
        raise ParityError(f"No module named {name!r} returns a tensor. These do: {listed(called, 8)}.")
    found = []
    for gate in gates:
        expected = [own.tensor_at(gate) for _, own in sides]
        seen = [like if like is None else guide.joined_at(gate, like) for (guide, _), like in zip(sides, expected)]
        found.append((_stacked(seen), _stacked(expected)))
    whole = [(seen, expected) for seen, expected in found if seen is not None and expected is not None]
    departs = ((seen, expected) for seen, expected in whole if gap(seen, expected) >= least_error * size(expected))
    return next(departs, found[0])
