"""The findings for the rules about what the two sides were fed."""

from paritylab._core.keys import Key, Kind
from paritylab._diagnose.describe import plain_finding
from paritylab._diagnose.patterns import Pattern, Signature
from paritylab._judge.rules.inputs import OtherInput
from paritylab._result.finding import Finding


def input_finding(step: int, other: OtherInput) -> Finding:
    lacks = f"{other.lacking} of the reference's {other.total} rows are not among the candidate's"
    share = lacks if other.lacking else "it has further rows"
    if other.all_alike:
        signature = Signature(Pattern.EQUAL_ACROSS_RANKS, f"Every part of the batch holds the same rows: {share}.")
    else:
        cause = "The candidate repeats rows from earlier steps" if other.repeats else "The candidate got other data"
        signature = Signature(Pattern.DIFFERENT_INPUT, f"{cause}: {share}.")
    return plain_finding(step, Key(Kind.INPUT, other.name), signature, other.lacking / other.total or 1.0, 0)


def uneven_signature(side: str, least: float, most: float) -> Signature:
    other = "reference" if side == "candidate" else "candidate"
    return Signature(
        Pattern.LOSS_WEIGHT,
        f"The {side} averages each part of the batch over its own tokens, so that a token weighs from "
        f"{least:.3g} to {most:.3g} times what each does in the {other}.",
        advice="Sum each part's loss, and divide by the tokens of all ranks and microbatches. With Hugging Face's "
        "Trainer, pass on num_items_in_batch and keep average_tokens_across_devices.",
    )
