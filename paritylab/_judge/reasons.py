"""Every reason for the verdict "inconclusive". Its name in lower case is its code in `result.reason_codes`.

To add one, add a row here and to the table in docs/inconclusive.md, and call it where its rule holds, as in
`remarks.doubts.append(Reason.ALL_SKIPPED())`. Never rename one: saved results and users' programs hold the codes.
"""

from enum import Enum
from typing import Literal, NamedTuple

Scope = Literal["any", "auto", "fixed"]
"""The tolerances under which a doubt counts: all, only "auto" (measured floors), or only fixed ones."""


class Doubt(NamedTuple):
    code: str
    scope: Scope
    text: str
    """A clause that follows "Inconclusive, because", and then the remedy."""


_GO_FURTHER = "later steps cannot be judged. To judge them, start both runs from one checkpoint of step {step}"
_ONLY_THOSE = ". Pass steps={steps} to judge only those"
_JUMP = "at step {step}, in {place}, the error jumps to {error:.3g}%. A fault could do that, but so could "
_OFF = ", which cannot be judged while dropout is off. If that is meant, set its rates to 0 in both scripts"


class Reason(Enum):
    """Each row is the scope, then the sentence. Calling a row with the sentence's fields gives a `Doubt`."""

    # fmt: off
    # Something was not compared.
    UNFINISHED = "any", "{why}"
    ONE_SIDED_TENSOR = "any", ("only the {side} {has} {names}, so they were not compared. If they were renamed, pass "
        "`names` (scripts) or `convert` (recipes)")
    ONE_SIDED_TRACKING = "any", "only one side tracks {name}. Give both the same names"
    CONVERT_DROPS = "any", "`convert` leaves out the parameters {names}, so they were not compared"
    FURTHER_OPTIMIZER = "any", ("a further optimizer of the {side}, {name}, trains tensors that were not compared. "
        "Return it from the recipe's `optimizer`, in a list")
    NO_GRADIENT = "any", ("no gradient could be compared at step {steps}. Look for a step without a backward pass, or "
        "for gradients that are cleared before the optimizer's step")
    ZERO_GRADIENTS = "any", ("every gradient was zero, so the backward pass was not tested. Look for a "
        "zero_grad() between backward() and step(), or for a loss that is multiplied by 0")
    ALL_SKIPPED = "any", "the candidate skipped every step for fp16 overflow. Run more steps"
    TRAINS_NOTHING = "any", ("the {side} trains nothing: no parameter changed in {steps}. Check that its optimizer "
        "holds the model's parameters, and that its learning rate is not 0")
    REFERENCE_NOT_FINITE = "any", ("the reference's {place} turns NaN or infinite at step {step}, while the candidate "
        "stays finite. Mend the reference, or swap the two sides")
    BOTH_NOT_FINITE = "any", ("both runs turn NaN or infinite at step {step}, so nothing can be compared from there. "
        "Lower the learning rate or check the data")

    UNREAD = "any", ("the {side} trains {names} through a gradient or a master copy that paritylab cannot find. Keep "
        "each gradient in a tensor of its parameter's shape, and each master copy in an optimizer")
    NOT_REPLAYED = "any", ('batches="taped" could not give the {side} the other side\'s batch at step {step}: {why}. '
        "Let both scripts draw the same batches, or draw them from a DataLoader, padded to one length")
    OUT_OF_RUNS = "any", ("max_runs={most} job starts were used up, and one more was needed: {why}. Raise it "
        "(--max-runs)")

    # The floors are missing, or too high.
    FLOAT8 = "auto", ("a side computes in float8, whose rounding hides all but gross faults, and its maths could not "
        "be judged in fp32: {why}. Compare with upcasting, or once without float8")
    NO_TWIN = "auto", ("rounding could not be measured at step {step}: every rerun of the reference failed or "
        "overflowed. Check that it can run twice, or use a smaller batch")
    LARGE_ERROR = "auto", ("at step {step} the gradient of {name} is off by {error:.0%}, but rounding alone could "
        "cause that too. Compare {how}")
    ONLY_IN_FP32 = "auto", ("at step {step}, {name} is off by {error:.1%} in fp32 and agrees in fp64. Look for a "
        "formula that cancels, such as a one-pass variance, or for a value that is chosen by dtype")
    NO_FP64 = "auto", ("at step {step} the gradients differ by {error:.1g}, which a less accurate kernel could cause, "
        "and the sides could not be rerun in fp64 to tell. If one is a tape, check against its script instead")
    HIGH_FLOOR = "auto", ("rounding noise is as large as the gradient of {names}, so even a doubled gradient would "
        "have passed. Compare in a higher precision, or earlier in training")
    NOISY_UPDATE = "auto", ("at step {step} the update of {name} is far off, but this optimizer magnifies rounding "
        "as much. Compare with a simpler one, such as SGD")
    HIDDEN_STATE = "auto", ("the reference did not repeat its own step {step} from a copy of its state. It may keep "
        "state in a closure or a global: move that into a buffer, or give the recipe a `track`")
    UNREPEATABLE = "auto", ("the {side} differs from its own reruns by far more than fp32 rounding, and as much as "
        "from the other side. Look for a generator that is not seeded, a race, or a lower precision")
    KEEPS_OVERFLOWING = "auto", ("from step {step} the candidate's gradients are not finite at ever smaller loss "
        "scales, while the reference's are. Compare in bf16 or fp32, where no scaler hides that")

    # Runs that are not anchored have drifted apart.
    DRIFTED_APART = "auto", ("from step {step} on the runs have drifted so far that a doubled gradient would pass, so "
        + _GO_FURTHER)
    ONE_SKIPPED = "auto", ("only one run skipped step {step} for fp16 overflow, so they are out of step from there. "
        "Start both from a lower loss scale, or use bf16")
    JUMP_IN_DRIFT = "auto", _JUMP + "{cause} in runs that have drifted, so from there " + _GO_FURTHER
    JUMP_BY_CHOICE = "auto", _JUMP + "a ReLU or top-k choice that {format} changes. Compare in fp32, or as recipes"
    JUMP_BY_ROUNDING = "auto", _JUMP + ("{format} rounding, which moves most gradients here. `paritylab check` can "
        "tell which")

    # Random numbers.
    OTHER_RANDOM_NUMBERS = "auto", "the models draw random numbers, and the two sides cannot draw the same. {advice}"
    MASKS_BY_SPLIT = "auto", ("the runs draw random numbers, as dropout does, and split the batch differently, so "
        "their masks differ. Use `paritylab check`, which turns dropout off for both")
    MASKS_BY_DEVICE = "auto", ("the two sides draw different dropout masks from one seed, as different devices do, and "
        "fp32 and half precision on a GPU. Turn dropout off, or compare at one precision")
    SEEDED_LATE = "any", ("the {side} sets no seed, and draws random numbers before its rank is known. So all its "
        "ranks got one seed, which could hide a missing broadcast. Seed the script, or set RANK for each process")
    DROPOUT_COUNT = "any", "{name} applies dropout {seen} in the candidate and {expected} in the reference" + _OFF
    DROPOUT_INPUT = "any", "{name} applies dropout to other values in the candidate than in the reference" + _OFF
    DROPOUT_OUTPUT = "any", ("{name} uses the result of dropout in another way in the candidate than in the reference. "
        "Look for a result that is thrown away, or for a skip connection that gets it too, as with inplace=True. If "
        "that is meant, set its rates to 0 in both scripts")
    DROPOUT_WITHOUT_GRADIENTS = "any", ("in passes without gradients, only the {side} applies dropout in {name}. Look "
        "for a teacher or an evaluation without eval(), or for dropout that ignores the module's `training` flag")
    DROPOUT_MODE = "any", ("{name} is in eval mode only in the {side}, and with dropout off a compiled model does not "
        "show what that changes. Call train() on it, or set its rates to 0")

    # How a job, a tape or a recording ends.
    RECORDING_ENDS = "any", "the {side}'s recording {how} after {has} of {asked}" + _ONLY_THOSE
    TAPE_ENDS = "any", ("the {side}'s tape ends after {done}, and more were asked for. Make it again with more steps, "
        "or pass steps={steps} to judge only those")
    JOB_ENDS = "any", "the {side} ends after {done}, and the other side goes on" + _ONLY_THOSE
    JOB_BROKE_OFF = "any", "the {side} broke off after {done}. Its output says why"
    CUT_SHORT = "any", ("a job left its training loop after {done}, and was stopped as it was about to {action}. Pass "
        "steps={steps} if that was its end. If it goes on to train, check each stage by itself, or leave that call out")
    STOPPED_MID_STEP = "any", ("a job was stopped in step {step} as it was about to {action}, and may not have "
        "finished changing {name}. Ask for one step more or less")
    CHANGED_AFTER_LOOP = "any", ("a job's ranks hold different values of {name} once it has left its training loop, as "
        "they do if one rank then loads the best weights. Pass steps={step} to leave out the last step")
    FILES_CHANGED = "any", ("another program changed {files} during the check, so the runs read different files. Check "
        "again when it has finished")

    # A fixed tolerance cannot be applied.
    NO_DRIFT = "fixed", "a fixed tolerance needs the reference to train on its own too, and it did not (drift=False)"
    DRIFT_OF_OTHER_MASKS = "fixed", ("on a GPU, fp32 and half precision draw different dropout masks from one seed, "
        "so the "
        "drift says nothing")
    ONLY_SKETCHES = "fixed", ('recordings hold summaries of tensors and not their elements, so only "auto" and '
        '"exact" apply')
    NEEDS_RERUN = "fixed", ("the run stored too little to be judged by rtol={rtol:g}, atol={atol:g}{known}. Run it "
        "again with "
        "that tolerance")
    BITS_UNKNOWN = "fixed", "the recordings look equal, but do not prove that every bit is. Use tolerance=\"auto\""
    # fmt: on

    def __init__(self, scope: Scope, sentence: str) -> None:
        self.scope, self.sentence = scope, sentence

    def __call__(self, **fields: object) -> Doubt:
        return Doubt(self.name.lower(), self.scope, self.sentence.format(**fields))
