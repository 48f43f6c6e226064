"""The runs of the two sides, and what their first steps show about how to compare them."""

from typing import NamedTuple

from paritylab._backends.jobs.backend import could_draw_alike
from paritylab._backends.jobs.following import check_followed
from paritylab._backends.jobs.taped import TapedSide
from paritylab._backends.jobs.taped_snapshot import TapedSnapshot, TapeMeter
from paritylab._compare.resuming import overall, parameter_gaps, resumed_after, steps_taken
from paritylab._core import EPSILON, Key, Kind, coarsest
from paritylab._judge import Terms
from paritylab._judge.rules.inputs import other_model_input
from paritylab._judge.rules.state import same_state
from paritylab._launch.job_runner import JobRunner
from paritylab._launch.processes import RunRecord
from paritylab._measure.modules import Call, ModuleComparison
from paritylab._store.tape import Tape


class Pair(NamedTuple):
    leader: TapedSide
    other: TapedSide
    """The follower; or, if neither side can follow, a second tape."""
    leading: RunRecord | None
    following: RunRecord | None
    resumed: str = ""
    """The side that began from a checkpoint of a later step, if any."""
    steps: int = 0
    """The most steps to judge: those asked for, less those skipped. The jobs may end sooner."""
    as_written: TapedSide | None = None
    """The follower's first run, in fp32, if it was then run again in the leader's half format."""

    def finish(self, jobs: JobRunner) -> "Pair":
        """Wait for the follower, as any further run has to. Raises NeedsParameters if it has left the tape."""
        if self.following:
            jobs.wait(self.following)
            check_followed(self.other.leader, self.following)
        return self

    def aligned(self, *more: TapedSide) -> tuple[TapedSide, TapedSide]:
        """Returns the candidate and the reference, once both number their steps and name their tensors alike."""
        candidate, reference = sorted(self[:2], key=lambda side: side.label)
        by_rank = reference.differing_by_rank() if reference.tape.ranks == candidate.tape.ranks > 1 else frozenset()
        for side in (candidate, reference, *more, *filter(None, [self.as_written])):
            side.first_step, side.by_rank = max(each.tape.header["skip"] for each in self[:2]), by_rank
        return candidate, reference


def _parameter_gap(first: TapedSide, second: TapedSide) -> float:
    """Of the trained parameters. An average may come into view only after its first update."""
    start = first.start()
    trained = dict.fromkeys(Key(Kind.PARAMETER, name) for names in start.owners.values() for name in names)
    keys = [key for key in trained if key in start.state]
    return overall(parameter_gaps(TapeMeter(), start.state, second.start().state, keys))


def start_apart(pair: Pair) -> bool:
    unit = EPSILON[coarsest(pair.leader.declared.weights, pair.other.declared.weights)]
    return (gap := _parameter_gap(pair.leader, pair.other)) > unit and not same_state(gap)


def shards_from_several_seeds(pair: Pair) -> list[str]:
    """Unseeded sides whose start is sound, although it differs: each rank has initialised its own shard or stage."""
    sides = pair[:2]
    unseeded = [side for side in sides if side.tape.ranks > 1 and not side.opening[0]["seeds_itself"]]
    sound = [side.label for side in unseeded if not (side.has_one_seed or side.differing_by_rank())]
    if not sound or not start_apart(pair) or len({steps_taken(side.start().state) for side in sides}) > 1:
        return []
    return sound


def reads_other_rows(pair: Pair) -> bool:
    return bool(other_model_input(pair.leader.headers, pair.other.headers, set()))


def first_masks_agree(pair: Pair) -> bool:
    streams = [side.headers[0]["streams"][:1] for side in pair[:2]]
    return bool(pair.other.leader) and could_draw_alike(*pair[:2]) and streams[0] == streams[1]


def first_microbatch_errors(pair: Pair) -> dict[Call, float]:
    """The error of each module's output in rank 0's first microbatch."""
    leader, other = pair[:2]
    terms = Terms(other.declared, leader.declared)
    return ModuleComparison(leader.traces(0)()[:1], other.traces(0)()[:1], terms).output_errors()


def steps_before(straight: TapedSide, resumed: TapedSide) -> int:
    def before(step: int) -> TapedSnapshot:
        tape = straight.tape
        return TapedSnapshot(
            tape.before(tape.substeps_of(step)[0]) if step < tape.steps else tape.substep(tape.substeps - 1).tensors
        )

    return resumed_after(TapeMeter(), before, straight.tape.steps, resumed.start().state)[0]


def take_other_substeps(leader: Tape, follower: Tape) -> bool:
    """Whether the jobs cut their first step into different sub-steps, so that neither can follow the other."""
    for substeps in zip(
        *(map(tape.substep, range(min(len(leader.substeps_of(0)) + 1, tape.substeps))) for tape in (leader, follower))
    ):
        first, second = ({key.name for key in substep.tensors if key.kind is Kind.GRADIENT} for substep in substeps)
        several = len(leader.substeps_of(0)) > 1 and first and second and first.isdisjoint(second)
        if several or substeps[0].headers[0]["step"] != substeps[1].headers[0]["step"]:
            return True
    return False


def half_formats(leader: TapedSide, follower: TapedSide) -> list[dict[str, str | None]]:
    """The ways in which the follower could round as the leader does, the closest first."""
    of_follower, of_leader = follower.opening[0], leader.opening[0]
    seen, own = leader.about["precision"], follower.about["precision"]
    choices: list[dict[str, str | None]] = []
    # A sharding wrapper replaces the weights, so only a plain or DDP model can have them cast.
    is_whole = follower.about["wrappers"].split(", ")[0] in ("none", "DistributedDataParallel")
    if of_leader.get("half_weights") and not of_follower["half_weights"] and is_whole and own != "fp64":
        choices.append({"half_weights": of_leader["half_weights"], "autocast": of_leader["autocast"]})
    return choices + [{"autocast": seen}] * (seen in ("bf16", "fp16") and own in ("fp32", "tf32"))
