"""The kinds of difference that a finding can name, each with what to look for."""

from enum import Enum
from typing import NamedTuple


class Pattern(Enum):
    """Each row is the name that `Finding.signature` shows, and then the advice."""

    advice: str

    # fmt: off
    APPLIED_TWICE = "applied twice", "Look for a second optimizer step, or a forward pass that checkpointing repeats."
    BATCH_SPLIT = "batch split", ""
    BROKEN_TIE = "broken tie", "Tie the weights before wrapping, and keep both users in one sharding unit."
    CONSTANT_RATIO = "constant ratio", ("Look for a wrong constant: a sum in place of a mean, a wrong count, a "
        "division done twice, or a difference in clipping.")
    DIFFERENT_INPUT = "different input", "Check the sampler's seed and epoch, and what a resume restores of them."
    DIFFERENT_SETTING = "different setting", ("Check the optimizer's arguments, how often the scheduler steps, and how "
        "groups are chosen after wrapping.")
    DIFFERENT_START = "different start", "Load the same weights on both sides, or pass same_start=True (--same-start)."
    DOES_NOT_REPEAT = "does not repeat", ("Look for a copy that nobody waits for, a reused buffer, or an unseeded "
        "generator.")
    EQUAL_ACROSS_RANKS = "equal across ranks", "Give each rank its own part: check `split`, or the DistributedSampler."
    EQUAL_TO_ANOTHER_TENSOR = "equal to another tensor", ("Look for state that is matched by position, not by name, or "
        "for a shared buffer.")
    EXTRA = "extra", "Check requires_grad, and which parameters each optimizer was given."
    LOSS_WEIGHT = "loss weight", ("Set the recipe's `loss_weight`: 'sum' for a summed loss, or `lambda part: <number "
        "of tokens>`.")
    LOST_PRECISION = "lost precision", ("Look for a stray .half() or .bfloat16(), or a missing fp32 master copy. If "
        "the format is intended, pass it as `precision`.")
    MISSING = "missing", ("Look for a detach, reentrant checkpointing whose input needs no gradient, or state not "
        "loaded.")
    NON_FINITE = "non-finite", ("Look for overflow in a half format, a division by zero, or memory that was never "
        "written.")
    NOT_REDUCED = "not reduced", ("Look for a missing all-reduce. "
        "Check no_sync, and whether zero_grad(set_to_none=True) cuts gradients off from "
        "their buckets.")
    NOT_UPDATED = "not updated", "Build the optimizer after wrapping, from the wrapped model's parameters."
    ONE_MICROBATCH = "one microbatch", "Accumulate: zero the gradients once per step, not once per microbatch."
    ONE_RANK = "one rank", "Look for code that runs on some ranks only, per-rank seeds, or a missing broadcast."
    ONE_SHARD = "one shard", "Look for code that runs on some ranks only, per-rank seeds, or a wrong shard offset."
    PERMUTED = "permuted", "Look for a transpose, or for shards joined in the wrong order."
    RANDOM_STREAM = "random stream", ("Look for an extra random draw or a reseed, or generator state that a resume "
        "restores late.")
    RATIO_PER_SHARD = "ratio per shard", "Clip by the norm over all shards, with the wrapper's own clipping method."
    RECOMPUTED_DIFFERENTLY = "recomputed differently", ("A recomputation needs the input and state of its own forward "
        "pass: look for a later pass that overwrites them.")
    SIGN_FLIPPED = "sign flipped", "Look for `maximize`, a gradient reversal or a negated loss."
    STALE = "stale", "Look for a cache or buffer that is not refreshed, or gradients that are not zeroed."
    UNKNOWN = "unknown", "result.locate() finds the line of code, and result.explain() finds the options that cause it."
    WEIGHT_DECAY = "weight decay", ("Check each parameter group's weight_decay. A rule such as p.ndim > 1 fails once "
        "a wrapper flattens parameters.")
    ZERO = "zero", "Look for a buffer that is cleared too early or read before it is filled, or state not loaded."
    ZERO_FOR_NONE = "zero for none", "Keep unused gradients at None, or leave those parameters out of the optimizer."
    # fmt: on

    def __new__(cls, name: str, advice: str = "") -> "Pattern":
        pattern = object.__new__(cls)
        pattern._value_, pattern.advice = name, advice
        return pattern


class Signature(NamedTuple):
    pattern: Pattern
    cause: str
    ratio: float | None = None
    other: str | None = None
    advice: str = ""
    """If set, this advice replaces the pattern's own."""
    of_change: bool = False
    """The ratio is that of the change in this step, not of the value."""
    known_cause: str = ""

    @property
    def next_step(self) -> str:
        return self.advice or self.pattern.advice

    def after(self, sentence: str) -> "Signature":
        return self._replace(cause=f"{sentence} {self.cause}")

    def before(self, sentence: str) -> "Signature":
        return self._replace(cause=f"{self.cause} {sentence}")


UNKNOWN = Signature(Pattern.UNKNOWN, "The difference is too large for rounding, and fits no known pattern.")
