"""From the departures of one step to a place, in words."""

import dataclasses
from itertools import takewhile
from typing import Any

from paritylab._core import Key, Kind, Line, Place
from paritylab._core.site import Direction, Part
from paritylab._diagnose.patterns import Pattern
from paritylab._instrument.tracing.trace import LOSS_GATE, Gate, Role, Scope
from paritylab._locate.backward import Backward
from paritylab._locate.calls import crossing_of, on_same_line, other_numbers
from paritylab._locate.departures import Departure
from paritylab._locate.forward import Forward
from paritylab._locate.segments import Blame
from paritylab._result import Finding


def _common(scopes: list[Scope]) -> Scope:
    """The module calls that enclose all these scopes. Two calls of a shared module count as one place."""
    alike = takewhile(lambda calls: len({name for name, _ in calls}) == 1, zip(*scopes))
    return tuple(calls[0] for calls in alike)


def _tensor(at: Gate | str) -> str:
    if isinstance(at, str) or at == LOSS_GATE:
        return at if isinstance(at, str) else "the loss"
    which = "" if at.path in ("", "0") else f" {at.path}"
    return f"the {'input' if at.entering else 'output'}{which} of {at.call[0]}"


def _observation(found: Departure) -> str:
    off = f"is off by {found.distance / found.norm:.3g}" if found.norm else "is there, and the reference has none"
    if found.way == "recomputed":
        return f"When it is recomputed for the backward pass, {_tensor(found.at)} {off}."
    if found.way == "forward":
        return f"With the same inputs on both sides, {_tensor(found.at)} {off if found.norm else 'is not zero'}."
    return f"With the same incoming gradients on both sides, the gradient of {_tensor(found.at)} {off}."


def _lines(blame: Blame, found: Departure) -> dict[str, Any]:
    operation = blame.operation
    stack = blame.stack or operation.stack
    others = dict.fromkeys([*blame.further_lines, *(each.stack[0] for each in blame.suspects if each.stack)])
    counterpart: Line | None = blame.counterpart.stack[0] if blame.counterpart and blame.counterpart.stack else None
    counterpart, name = blame.reference_line or counterpart, operation.name
    in_function = operation.function and found.way == "forward"
    return {
        "operator": operation.function if in_function and "Checkpoint" not in operation.function else name,
        "stack": stack,
        "suspects": tuple(line for line in others if line not in stack[:1]),
        "counterpart": None if counterpart in stack[:1] else counterpart,
    }


def _passed_on(found: Departure) -> Gate | None:
    """The boundary from which a module has the very tensor that it returns."""
    crossings = found.pair.candidate.crossings
    value = crossings[found.at].before if isinstance(found.at, Gate) else None
    earlier = takewhile(lambda gate: gate != found.at, crossings)
    sources = [gate for gate in earlier if value in (crossings[gate].before, crossings[gate].receiver)]
    return sources[-1] if sources and value is not None else None


def place_of(step: int, found: list[Departure], with_operators: bool = True) -> Place:
    """`found` begins with the departure that is the cause."""
    first = found[0]
    segment = (Forward if first.way == "forward" else Backward)(first) if with_operators else None
    blame = segment.blame() if segment else None
    scope, cause, lines = first.owner, _observation(first), {}
    if blame:
        scope = _common([each.scope for each in (blame.operation, *blame.suspects)])
        name = blame.operation.name + f" (of {blame.operation.library})" * bool(blame.operation.library)
        cause, lines = f"{cause} There, {name} {blame.why}.", _lines(blame, first)
        is_operator = blame.operation.role is Role.OPERATOR and not (blame.stack or blame.is_proven)
        if is_operator and (same := on_same_line(first.pair, blame.operation)):
            given = "; ".join(map(str, other_numbers(first.pair, blame.operation, same))) * (not blame.settings)
            cause += (
                f" Both sides run this line, so a value that it reads was already different{': ' * bool(given)}{given}."
            )
            lines["is_shared"] = True
    elif first.is_handed_in and isinstance(first.at, Gate):
        cause = f"{cause} The call is given another tensor than in the reference."
        lines = {"stack": first.pair.candidate.crossings[first.at].stack}
    elif first.way == "forward" and (source := _passed_on(first)):
        cause = f"{cause} The candidate uses {_tensor(source)} unchanged. The reference transforms it first."
        lines = {"stack": first.pair.candidate.crossings[source].stack}
    elif isinstance(first.at, str):
        owner = first.at.rpartition(".")[0]
        scope = ((owner, 0),) if owner in first.pair.candidate.classes else ()
    if isinstance(segment, Forward) and (missing := segment.left_out()):
        cause = f"{cause} The reference calls {missing[0][0]} on the way, and the candidate does not."
        lines["counterpart"] = lines.get("counterpart") or next(
            iter(crossing_of(first.pair.reference, missing[0]).stack), None
        )
    module, call = scope[-1] if scope else (None, 0)
    others = dict.fromkeys(each.owner[-1][0] for each in found if each.owner and each.owner != first.owner)
    return Place(
        step=step,
        part="module" if module else "loss",
        direction="forward" if first.way == "forward" else "backward",
        cause=cause,
        module=module,
        module_class=first.pair.candidate.classes.get(module or ""),
        call=call,
        others=tuple(name for name in others if name != module),
        error=first.distance / first.norm if first.norm else float("inf"),
        limit=first.pair.margin * first.floor / first.norm if first.norm else 0.0,
        **lines,
    )


def place_of_difference(finding: Finding, key: Key) -> Place | None:
    """The place of a finding in the start, the input, a setting or the loss's weights. None if it takes tracing."""
    if finding.signature == Pattern.LOSS_WEIGHT.value:
        # Tracing would blame the first operator that the weighted gradient reaches, often inside the model.
        return Place(step=finding.step, part="loss", cause=finding.cause)
    parts: dict[Kind, Part] = {Kind.START: "start", Kind.INPUT: "input", Kind.SETTING: "optimizer"}
    if key.kind not in parts:
        return None
    step, part, error, limit = finding.step, parts[key.kind], finding.error, finding.limit
    cause = f"The sides differ in {finding.where.partition(', in ')[2]}. {finding.cause}"
    direction: Direction | None = "update" if key.kind is Kind.SETTING else None
    return Place(step=step, part=part, direction=direction, cause=cause, error=error, limit=limit)


def at_cast(place: Place, casts: list[Line]) -> Place:
    """The place of lost precision, given the lines that cast to a half format. The rerun tells several apart."""
    near = [line for line in casts if line in (*place.stack, *place.suspects)]
    first, *others = near or casts
    stack = place.stack if place.stack[:1] == (first,) else (first,)
    cause = "This line casts to half precision, and the error goes away when such casts are widened."
    part: Part = "loop" if place.part == "unknown" else place.part
    return dataclasses.replace(place, part=part, cause=cause, operator="to", stack=stack, suspects=tuple(others))
