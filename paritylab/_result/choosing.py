"""Which finding or tensor a user means."""

import difflib
import operator

from paritylab._core import Key, Kind, ParityError, listed, parsed_key
from paritylab._result import Outcome
from paritylab._result.finding import PHASES, Finding


def _key(result: Outcome, phase: str, tensor: str) -> Key:
    if phase == Kind.OUTPUT.phase:
        return Key(Kind.OUTPUT, tensor)
    return next((key for key in result._log.keys if key.shown == (phase, tensor)), None) or parsed_key(phase, tensor)


def finding_of(result: Outcome, finding: Finding | None, verb: str) -> tuple[Finding, Key]:
    """The finding to look into. Under a fixed tolerance it is the one that the measured floors have made."""
    measured = result._measured
    if result.first is None:
        raise ParityError(f"There is no divergence to {verb}. {result.summary}")
    if finding is not None and finding not in result.findings:
        raise ParityError(f"Give one of result.findings, or nothing for the first, but got {finding!r}.")
    if not measured:
        raise ParityError(
            f"There is no fault to {verb}: the runs drifted beyond this tolerance, but every step is within the "
            'measured noise floors. See result.with_tolerance("auto").'
        )
    chosen = finding if finding in measured else measured[0]
    assert chosen is not None
    return chosen, _key(result, chosen.phase, chosen.tensor)


def _step(result: Outcome, step: int | None) -> int:
    steps = [int(row["step"]) for row in result._log.losses]
    if step is None and steps:
        return steps[-1]
    if isinstance(step, bool) or not hasattr(step, "__index__") or step not in steps:
        ran = f"steps {steps[0]} to {steps[-1]}" if steps else "no step"
        raise ParityError(f"There is no step {step!r}. This comparison has {ran}.")
    return operator.index(step)


def tensor_of(result: Outcome, step: int | None, phase: str | None, tensor: str | None) -> tuple[int, Key, float]:
    """The step and the key, and an error that tells the call of a module that departed from its other calls."""
    if phase is not None and (phase := str(phase).lower()) not in PHASES:
        raise ParityError(f"There is no phase {phase!r}. Choose one of {', '.join(PHASES)}.")
    findings = result._measured or result.findings
    fitting = [found for found in findings if phase in (None, found.phase) and tensor in (None, found.tensor)]
    found = next((each for each in fitting if each.step == step), next(iter(fitting), None))
    step = _step(result, next((each.step for each in [*fitting, *findings]), None) if step is None else step)
    if found:
        return 0 if found.phase == Kind.START.phase else step, _key(result, found.phase, found.tensor), found.error / 2
    if tensor is None and phase != Kind.LOSS.phase:
        example = next((key.label for key in result._log.keys if key.kind.phase == (phase or "gradient")), "name")
        raise ParityError(f"There is no such finding to inspect. Name a tensor, as in inspect(tensor={example!r}).")
    tensor = str(tensor or Kind.LOSS.phase)
    if phase in (Kind.OUTPUT.phase, Kind.INPUT.phase):  # only the rerun knows these names
        return step, _key(result, phase, tensor), 0.0
    keys = [key for key in result._log.keys if phase in (None, key.kind.phase)]
    named = [key for key in keys if key.label == tensor]
    if not named:
        labels = list(dict.fromkeys(key.label for key in keys))
        near = difflib.get_close_matches(tensor, labels) or labels
        hint = ' For a module\'s output, pass phase="forward".' * (phase is None)
        known = f"Names are those of result.table, such as {listed(near)}." if near else "The table has none."
        raise ParityError(f"There is no {phase or 'tensor'} named {tensor!r}. {known}{hint}")
    key = min(named, key=lambda key: (key.kind is Kind.START, key.kind is not Kind.GRADIENT))
    return 0 if key.kind is Kind.START else step, key, 0.0
