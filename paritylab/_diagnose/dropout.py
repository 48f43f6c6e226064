"""The findings for the rules about dropout."""

from collections.abc import Iterator
from dataclasses import replace

from paritylab._core import Key, Kind
from paritylab._diagnose.describe import plain_finding
from paritylab._diagnose.folding import Rule
from paritylab._diagnose.patterns import Pattern, Signature
from paritylab._judge.rules import dropout as rules
from paritylab._judge.rules.inputs import Header
from paritylab._measure import ROOT
from paritylab._result import Finding

TRAIN_AGAIN = "Look for a model.eval() that no model.train() follows."
_WHILE_OFF = "The tensors were compared with dropout turned off, so they do not show this."
_TOLD: dict[Rule, tuple[Pattern, str, str]] = {
    rules.other_rates: (
        Pattern.DIFFERENT_SETTING,
        "The candidate asks for dropout at a rate of {}, and the reference of {}.",
        f"Check the rates. {TRAIN_AGAIN}",
    ),
    rules.other_kinds: (
        Pattern.DIFFERENT_SETTING,
        "The candidate applies {}, and the reference {}.",
        "Look for a Dropout2d or an AlphaDropout.",
    ),
    rules.masks_redrawn: (
        Pattern.RECOMPUTED_DIFFERENTLY,
        "The {} recomputes a forward pass with different dropout masks than that pass had.",
        "Checkpointing must restore the generator: with torch's, keep preserve_rng_state=True.",
    ),
    rules.masks_repeat_in_steps: (
        Pattern.RANDOM_STREAM,
        "The {} draws the dropout masks of an earlier step again.",
        "Look for a manual_seed, set_rng_state or fork_rng that puts the generator back at each step.",
    ),
    rules.masks_repeat_in_microbatches: (
        Pattern.RANDOM_STREAM,
        "The {} draws the same dropout masks for several microbatches.",
        "Look for a manual_seed before each forward pass.",
    ),
    rules.masks_differ_in_replicas: (
        Pattern.ONE_RANK,
        "Ranks of the {} that hold copies of one activation draw different dropout masks for it.",
        "Give the ranks of a tensor-parallel group the same seed.",
    ),
    rules.masks_equal_across_ranks: (
        Pattern.EQUAL_ACROSS_RANKS,
        "All of the candidate's ranks draw the same dropout masks, and the reference's do not.",
        "Add the data-parallel rank to the seed.",
    ),
    rules.masks_used_differently: (
        Pattern.RANDOM_STREAM,
        "From the same generator state, it differs with dropout on and agrees with dropout off.",
        "Look for dropout that is applied at another place, or for a random draw before it.",
    ),
}


def dropout_finding(step: int, rule: Rule, *fields: object, module: str = "", error: float = 1.0) -> Finding:
    pattern, cause, advice = _TOLD[rule]
    signature = Signature(pattern, cause.format(*fields), advice=advice).before(_WHILE_OFF)
    return replace(plain_finding(step, Key(Kind.OUTPUT, module or ROOT), signature, error, 0), rule=rule.__name__)


def is_about_dropout(finding: Finding) -> bool:
    return finding.cause.endswith(_WHILE_OFF)


def dropout_findings(step: int, *sides: list[Header]) -> Iterator[Finding]:
    """One for each rule that holds of the candidate's and the reference's headers."""
    if differing := rules.other_rates(*sides):
        module, seen, expected = differing
        told = (" and ".join(f"{rate:g}" for rate in rates) or "0" for rates in (seen, expected))
        yield dropout_finding(step, rules.other_rates, *told, module=module, error=max({*seen} ^ {*expected} or seen))
    if any(rank.get("rates") is None for side in sides for rank in side):
        return  # the other rules need the masks, which a compiled model does not show
    if kinds := rules.other_kinds(*sides):
        yield dropout_finding(step, rules.other_kinds, *(" and ".join(own) or "only plain dropout" for own in kinds))
    if redrawn := rules.masks_redrawn(*sides):
        yield dropout_finding(step, rules.masks_redrawn, redrawn[0], module=redrawn[1])
    for rule in (
        *(rules.masks_repeat_in_steps, rules.masks_repeat_in_microbatches),
        *(rules.masks_differ_in_replicas, rules.masks_equal_across_ranks),
    ):
        if side := rule(*sides):
            yield dropout_finding(step, rule, side)
