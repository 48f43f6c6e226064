"""Deciding which side leads and which follows, and running the jobs that this takes."""

import contextlib
import copy
import dataclasses
import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

from paritylab._backends.jobs.backend import could_draw_alike, draws_other_numbers
from paritylab._backends.jobs.following import NeedsParameters
from paritylab._backends.jobs.layouts import layouts_for
from paritylab._backends.jobs.pair import (
    Pair,
    first_masks_agree,
    first_microbatch_errors,
    half_formats,
    reads_other_rows,
    shards_from_several_seeds,
    start_apart,
    steps_before,
    take_other_substeps,
)
from paritylab._backends.jobs.taped import TapedSide
from paritylab._compare.resuming import steps_taken
from paritylab._core import ParityError, coarsest, counted
from paritylab._core.formats import is_half
from paritylab._core.upcast import Upcast
from paritylab._diagnose.dropout import dropout_finding
from paritylab._instrument.taping.plan import Plan, Probe
from paritylab._judge.rules.dropout import masks_used_differently
from paritylab._launch.commands import Launcher
from paritylab._launch.job_runner import JobRunner
from paritylab._launch.processes import RunRecord
from paritylab._measure.modules import Call
from paritylab._result import Finding
from paritylab._store.layouts import Layout
from paritylab._store.tape import FINISHED, Tape

logger = logging.getLogger("paritylab")

Given = Launcher | Tape
_Used = TypeVar("_Used")


@dataclasses.dataclass
class Alignment:
    """Where each side's tape begins. A comparison finds it out, and its reruns, which may be too short to, reuse it."""

    skips: dict[str, int] = dataclasses.field(default_factory=dict)
    resumed: str = ""


class NoUpcastRun(ParityError):
    """A side is a tape that lacks the run in a wider format. The message can follow "because"."""


def upcast_sides(given: dict[str, Given], upcast: Upcast | None) -> dict[str, Given]:
    """The sides for an upcast run. A tape cannot be run again, so it must hold such a run, or be in fp32 itself."""

    def upcast_tape(side: str, tape: Tape, to: str) -> Tape:
        if to == "fp32" and (tape.upcast or not is_half(tape.coarsest_format)):
            return tape.upcast or tape
        raise NoUpcastRun(f"the {side}'s tape holds no upcast run (make it again to get one)")

    return {
        side: upcast_tape(side, each, upcast.to) if upcast and isinstance(each, Tape) else each
        for side, each in given.items()
    }


class Pairing:
    """Starts the two sides' runs. The candidate leads where it can, so that paritylab only reads its tensors."""

    def __init__(
        self,
        jobs: JobRunner,
        given: dict[str, Given],
        probe: Probe | None = None,
        upcast: Upcast | None = None,
        known: Alignment | None = None,
    ) -> None:
        self._jobs, self._probe = jobs, probe
        self.given, self.upcast = upcast_sides(given, upcast), upcast
        self._asked = asked = jobs.settings
        tapes = [side for side in given.values() if isinstance(side, Tape)]
        self.without_dropout = tapes[0].header["without_dropout"] if tapes else asked.dropout == "off"
        self._skips = dict.fromkeys(given, tapes[0].header["skip"] if tapes else asked.from_step)
        self._first_step, self._resumed = self._skips["candidate"], ""
        self._may_turn_dropout_off = asked.dropout == "auto" and not tapes
        self._aligned = self.other_substeps = False
        if known and known.skips:
            self._skips, self._resumed = dict(known.skips), known.resumed
            self._first_step, self._aligned = max(known.skips.values()), True
        self._purpose = ""
        """Why the next runs are needed, as the start of a sentence."""
        self._one_seed = any(tape.header["version"] == 1 for tape in tapes)
        self.same_start = asked.same_start
        self._has_parameters = asked.drift
        """Whether leaders store their parameters. Drift is measured on them, and some followers cannot do without."""
        self._with_dropout: dict[Call, float] = {}
        """The errors of the first microbatch while dropout was still on, if its masks should have agreed."""
        self.dropout_finding: Finding | None = None
        self._layouts: dict[str, tuple[Layout, ...]] = {}
        self.placed = ""
        """The side whose tensors were matched with the other's by their starting values, if any."""
        self.uses_random_numbers: bool | None = None
        """Whether what the models draw has any effect, once that has been tried."""
        if asked.names and isinstance(given["candidate"], Tape):  # a tape keeps its names
            self._layouts["reference"] = (Layout({new: old for old, new in asked.names.items()}),)
        elif asked.names:
            self._layouts["candidate"] = (Layout(asked.names),)

    @property
    def alignment(self) -> Alignment:
        return Alignment(dict(self._skips), self._resumed)

    def _plan(self, side: str, steps: int) -> Plan:
        plan = self._asked.plan(self._skips[side] + steps, self._skips[side], self.without_dropout)
        layouts = self._layouts.get(side, ())
        return dataclasses.replace(
            plan, one_seed=self._one_seed, probe=self._probe, upcast=self.upcast, layouts=layouts
        )

    def _place_split_model(self, pair: Pair) -> str:
        """If a side has split its model by hand, find where its tensors belong. Returns that side, or ""."""
        for split, whole in (pair[:2], pair[1::-1]) if not self.placed else ():
            if not isinstance(self.given[split.label], Tape) and (layouts := layouts_for(split, whole)):
                before = self._layouts.get(split.label, (Layout(),))[0].names
                self._layouts[split.label] = tuple(layout.after(before) for layout in layouts)
                self.placed = split.label
                return split.label
        return ""

    @property
    def _precision(self) -> str | None:
        return None if self.upcast else self._asked.precision

    @property
    def _how(self) -> str:
        return f", upcast to {self.upcast.to}" if self.upcast else ""

    def _store_parameters(self, needed: NeedsParameters) -> None:
        """Call this before the pair runs again."""
        logger.info("Starting over, because %s.", needed)
        self._has_parameters, self._purpose = True, f"{needed}; "
        self._jobs.end_job()
        for run in self._jobs.runs:
            if os.fspath(needed.leader) in (run.plan.folder, *run.plan.leader):
                self._jobs.remove_tape(run)

    def upcast_to(self, upcast: Upcast, purpose: str = "") -> "Pairing":
        """Seeds, dropout and the first step stay as `pair` has settled them."""
        other = copy.copy(self)
        other.given, other.upcast, other.dropout_finding = upcast_sides(self.given, upcast), upcast, None
        other._purpose = purpose and f"{purpose}; "
        return other

    def again(self, like: Pair, steps: int) -> Pair:
        """Run both sides in the way in which they ran for `like`."""
        return self._attempt(steps, anchored=bool(like.other.leader))._replace(resumed=like.resumed, steps=steps)

    def until_followed(
        self, pair: Callable[[], Pair], use: Callable[[Pair], _Used], restart: Callable[[], None] = lambda: None
    ) -> _Used:
        """`use` of the pair. If its follower turns out to need the parameters, `restart`, and the same with those."""
        while True:
            made = None
            try:
                return use(made := pair())
            except NeedsParameters as needed:
                if made is not None and needed.leader is not made.leader.tape:  # it is another pair's
                    raise
                self._store_parameters(needed)
                restart()

    def free_run(self, side: str, steps: int, leads: bool = False) -> tuple[TapedSide, RunRecord | None]:
        if isinstance(given := self.given[side], Tape):
            return TapedSide(side, given, self._precision, self._asked.ignore), None
        plan = self._plan(side, steps)
        if leads and not self._has_parameters:  # a probe looks at the parameters before and after its step
            plan = dataclasses.replace(plan, whole_from=max(plan.steps - 2, 0) if self._probe else None)
        run = self._jobs.start(side, given, plan, f"{self._purpose}it runs on its own{self._how}, and writes a tape")
        if (tape := self._jobs.wait(run)) is None or not tape.steps or run.is_refused:
            raise ParityError(
                run.failure or f"The {side} ended before step {run.plan.skip}. Pass a lower `from_step` (--from-step)."
            )
        return TapedSide(side, tape, self._precision, self._asked.ignore), run

    def _follow(self, side: str, leader: TapedSide, steps: int, **formats: Any) -> tuple[TapedSide, RunRecord] | None:
        """Start this side as the follower. None if it is a tape, or cuts its steps differently."""
        if isinstance(given := self.given[side], Tape) or self.other_substeps:
            return None
        tape = leader.tape
        plan = self._plan(side, min(steps, tape.steps))
        peeks = tape.end == FINISHED and tape.steps < steps
        plan = dataclasses.replace(plan, leader=tuple(map(os.fspath, tape.folders)), peeks=peeks, **formats)
        in_format = "".join(f", in {name}" for name in {*formats.values()} if name)
        run = self._jobs.start(
            side, given, plan, f"{self._purpose}it follows the {leader.label}'s tape{in_format}{self._how}"
        )
        own = self._jobs.wait(run, lambda own: own.substeps >= len(tape.substeps_of(0)))
        if own is None or own.substeps < len(tape.substeps_of(0)):
            raise ParityError(run.failure or f"The {side} ended before it had finished step {plan.skip}.")
        if take_other_substeps(tape, self._jobs.wait(run, lambda own: own.substeps > len(tape.substeps_of(0))) or own):
            self.other_substeps = True
            self._jobs.end_job()
            return None
        return TapedSide(side, own, self._precision, self._asked.ignore, tape), run

    def _attempt(self, steps: int, anchored: bool) -> Pair:
        first, second = "candidate", "reference"
        if isinstance(self.given[second], Tape):
            first, second = second, first
        leader, leading = self.free_run(first, steps, leads=anchored)
        if followed := anchored and self._follow(second, leader, steps):
            return Pair(leader, followed[0], leading, followed[1])
        other, free = self.free_run(second, min(steps, leader.tape.steps + (leader.tape.end == FINISHED)))
        if followed := anchored and self._follow(first, other, steps):
            return Pair(other, followed[0], free, followed[1])
        return Pair(leader, other, leading, free)

    def _ahead(self, pair: Pair, steps: int) -> int:
        """How many steps further than the other side the leader began."""
        leader, other = pair[:2]
        if self._aligned or self.same_start or not start_apart(pair):
            return 0
        counts = steps_taken(leader.start().state), steps_taken(other.start().state)
        if counts[0] != counts[1]:
            return counts[0] - counts[1]
        if behind := steps_before(leader, other):
            return -behind
        return steps_before(self.free_run(other.label, steps)[0] if other.leader else other, leader)

    def _align(self, ahead: str, behind: str, steps: int) -> None:
        self._aligned = True
        if not isinstance(self.given[behind], Tape):
            self._skips[behind] += steps
        elif not isinstance(self.given[ahead], Tape) and self._skips[ahead] >= steps:
            self._skips[ahead] -= steps
        else:
            raise ParityError(
                f"The {ahead} begins {counted(steps, 'step')} after the {behind}'s tape does, as after a resume. "
                f"Make that tape again with from_step={self._skips[behind] + steps} (--from-step)."
            )

    def pair(self, anchored: bool) -> Pair:
        """Run both sides. They may start over: with one seed, without dropout, or aligned with a side that resumes."""
        steps = self._asked.steps - self._first_step
        while True:
            pair = self._attempt(steps, anchored)
            if side := self._place_split_model(pair):
                logger.info("Starting over, because the %s has split its model by hand.", side)
                self._jobs.remove_tapes()
                continue
            shards = [] if self.same_start else shards_from_several_seeds(pair)
            # A tape cannot be run again, and one seed for all would hide ranks that each shuffle the data.
            self.same_start |= any(isinstance(self.given[side], Tape) or reads_other_rows(pair) for side in shards)
            if shards and not (self.same_start or self._one_seed):
                self._one_seed, why = True, "unseeded ranks began with other shards, so all get one seed"
            elif ahead := self._ahead(pair, steps):
                self._resumed, behind = (pair.leader.label, pair.other.label)[:: 1 if ahead > 0 else -1]
                self._align(self._resumed, behind, abs(ahead))
                why = f"the {self._resumed} has resumed {counted(abs(ahead), 'step')} ahead"
            elif self._may_turn_dropout_off and draws_other_numbers(*pair[:2]) and not self._lost_stream(pair):
                self._may_turn_dropout_off, self.without_dropout = False, True
                self._with_dropout = first_microbatch_errors(pair) if first_masks_agree(pair) else {}
                why = "the sides cannot draw the same dropout masks, so dropout is turned off"
            else:
                self._judge_first_microbatch(pair)
                return self._in_the_candidates_format(pair, steps)._replace(resumed=self._resumed, steps=steps)
            logger.info("Starting over, because %s.", why)
            self._purpose = f"{why}; "
            self._jobs.remove_tapes()

    def _judge_first_microbatch(self, pair: Pair) -> None:
        """If the first microbatch's masks should have agreed, its errors with dropout on are judged too."""
        errors, self._with_dropout = self._with_dropout, {}
        if errors:
            leader, other = pair[:2]
            headers, compute = (
                (leader.headers[0], other.headers[0]),
                coarsest(leader.declared.compute, other.declared.compute),
            )
            if call := masks_used_differently(errors, first_microbatch_errors(pair), headers, compute):
                step = max(self._skips.values())
                self.dropout_finding = dropout_finding(step, masks_used_differently, module=call[0], error=errors[call])

    def _in_the_candidates_format(self, pair: Pair, steps: int) -> Pair:
        """Rerun the reference in the half format too. Against fp32, all of that rounding would be noise."""
        leader, follower = pair[:2]
        if self._probe or self.upcast or not follower.leader or follower.label != "reference":
            return pair
        for formats in half_formats(leader, follower):
            pair.finish(self._jobs)
            with contextlib.suppress(ParityError):  # some operators refuse half precision, so the next format is tried
                followed = self._follow(follower.label, leader, steps, **formats)
                assert followed is not None
                followed[0].as_written = follower.about
                return pair._replace(other=followed[0], following=followed[1], as_written=follower)
        return pair

    def _lost_stream(self, pair: Pair) -> bool:
        """A resume that splits the batch alike should draw the same masks, so other ones are a finding."""
        return bool(self._resumed) and could_draw_alike(pair.leader, pair.other)
