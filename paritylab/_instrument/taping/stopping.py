"""Which of a job's steps are taped, and ending the job after the last of them.

Invariants:
- A step is taped with what the script does to its weights after `optimizer.step()`. So the job is stopped only at its
  next forward pass, or at one of the exits that exits.py watches for.
- A stopped rank waits to be killed. Exiting would run the script's last lines, or break other ranks' collectives.
"""

import contextlib
import multiprocessing.util
import os
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from paritylab._core import Key, ParityError
from paritylab._core.torch_private import default_store
from paritylab._instrument.about import rank_and_size
from paritylab._instrument.action import Action
from paritylab._instrument.observer import Observer
from paritylab._instrument.patches import Patches
from paritylab._instrument.substep import SubStep
from paritylab._instrument.taping.exits import SAVE, WAIT, Exit, Exits
from paritylab._instrument.taping.plan import Plan
from paritylab._measure.sketch import as_real
from paritylab._sandbox import reports
from paritylab._state import Shards, read_buffers, read_parameters
from paritylab._store.downloads import Later
from paritylab._store.summaries import Held, digests
from paritylab._store.tape import FAILED, FINISHED, STOPPED
from paritylab._store.tape_files import TapeFiles

_ENDED, _OTHER_NODES_SECONDS = "paritylab/ended", 120.0


def wait_to_be_killed() -> None:
    threading.Event().wait()


def _await_other_nodes(waits: bool) -> None:
    """For nodes that are each taped by a paritylab of their own. One that is killed early takes the others with it."""
    if not (dist.is_available() and dist.is_initialized()):
        return
    with contextlib.suppress(RuntimeError):  # the store's node has seen that all have ended, and is gone
        store, deadline = default_store(), time.monotonic() + _OTHER_NODES_SECONDS
        ended = store.add(_ENDED, 1)
        while waits and ended < dist.get_world_size() and time.monotonic() < deadline:
            time.sleep(0.05)
            ended = store.add(_ENDED, 0)


class Stopping(Action):
    def __init__(self, job: Observer, plan: Plan, files: TapeFiles) -> None:
        self._job, self._plan, self._files = job, plan, files
        self._exiting = self._closes_at_exit = False
        self._cut: Exit | None = None
        """What the job was about to do when it was stopped."""
        self._after_optimizer: dict[Key, int] | None = None
        """In the last step, the digests of the weights as the optimizer left them."""

    def begin(self, patches: Patches) -> None:
        self._exits = Exits(patches, self._exit_reached, self._others_stopped)

    def state_found(self, optimizer: Any) -> None:
        if self._files.is_open and not self._closes_at_exit:
            self._closes_at_exit = True
            multiprocessing.util.Finalize(None, self.close, exitpriority=0)  # ranks that mp.spawn starts skip atexit

    def after_backward(self) -> None:
        if not self._job.optimizers:
            self._exits.stepping(rank_and_size()[1] > 1)

    def gradients(self, shards: Shards, scale: Later, final: bool) -> None:
        if self._job.steps > self._plan.steps:
            self.end()

    def _weight_digests(self) -> dict[Key, int]:
        shards = read_parameters(self._job.reader) | read_buffers(self._job.reader)
        return dict(zip(shards, digests([Held.of(as_real(shard)) for shard in shards.values()])))

    def after_update(self) -> None:
        self._exits.stepping(rank_and_size()[1] > 1)
        if self._job.steps == self._plan.steps and not self._plan.twin:
            self._after_optimizer = self._weight_digests()

    def header_fields(self, unscale: float, opening: bool) -> dict[str, Any]:
        if not self._files.substeps:
            self._mark_as_rank()
        before, cut = self._after_optimizer, self._cut
        late = before and sorted(key.name for key, own in self._weight_digests().items() if before.get(key) != own)
        fields = {"cut": cut and cut.action, "left_loop": self._exiting or bool(cut and cut.after_loop), "late": late}
        return fields | ({"crashed": True} if self._exiting and hasattr(sys, "last_value") else {})

    def substep_closed(self, substep: SubStep) -> None:
        job, plan = self._job, self._plan
        # After step 0 it is not yet known whether a second optimizer belongs to the step, so that never ends here.
        is_last = job.steps == plan.steps > 1 and job.step_is_whole and not (plan.peeks or self._exiting)
        if is_last or job.steps > plan.steps:
            self.end()
        elif not job.live and job.steps > plan.skip:
            raise ParityError(
                f"Its optimizers alternate, and one left out step {plan.skip - 1}. Try the next from_step."
            )
        elif not job.live and job.steps == plan.skip and job.step_is_whole:
            job.live = True
            job.state_found()

    def end(self, how: str = STOPPED) -> None:
        self._finish(how, waits=True)
        if not self._exiting:
            wait_to_be_killed()

    def failed(self, error: Exception) -> None:
        reason = str(error) if isinstance(error, ParityError) else f"Its tape could not be written: {error!r}."
        with contextlib.suppress(OSError):
            if not isinstance(error, ParityError):
                traceback.print_exception(error)
        try:
            self._plan.report(failure=reason[:600], refused=isinstance(error, ParityError))
        except OSError:  # the disk is full, but the job's output still gets through
            print(f"paritylab: {reason}", file=sys.stderr, flush=True)
            os._exit(1)
        if not self._exiting:
            wait_to_be_killed()

    def close(self) -> None:
        """Finish the tape as the process exits. A forked child leaves its parent's tape alone."""
        if not self._files.is_open or self._files.process == os.getpid():
            self._exiting = True
            if not self._job.substep.updating:  # an optimizer that has crashed leaves half an update
                self._job.guarded(self._job.close_substep_if_over)
            self._job.guarded(self._finish, FAILED if hasattr(sys, "last_value") else FINISHED)

    def _finish(self, how: str, waits: bool = False) -> None:
        """A rank that `waits` does not exit by itself."""
        job, files = self._job, self._files
        job.active = False
        if not files.substeps:
            if files.is_open and how == FAILED:
                self._mark_as_rank()
            self._plan.report(progress=job.progress, why=job.why_nothing())
            return
        files.append({"end": how, "remarks": job.remarks, "before": self._cut and self._cut.action})
        if waits:
            self._stopped_file(job.steps).touch()
        self._plan.report(end=how, waits=waits, size=rank_and_size()[1])
        if self._has_unseen_ranks():
            _await_other_nodes(waits)
            self._plan.report(other_nodes_ended=True)

    def _has_unseen_ranks(self) -> bool:
        """Whether some of the job's ranks report to another paritylab."""
        return len(reports.hosts_marked(self._plan.status, reports.JOINED)) < rank_and_size()[1]

    def _mark_as_rank(self) -> None:
        """The sandbox ends the command once its ranks have ended. A script that only prepares data is not a rank."""
        reports.mark(self._plan.status, reports.TRAINS)

    def _stopped_file(self, steps: int) -> Path:
        return Path(self._plan.status, f"stopped-{min(steps, self._plan.steps)}")

    def _others_stopped(self) -> bool:
        """Whether another rank may have been stopped. Those that cannot be seen may have been at the end."""
        unseen = self._job.steps >= self._plan.steps and self._has_unseen_ranks()
        return unseen or any(Path(self._plan.status).glob("stopped-*"))

    def _exit_reached(self, exit: Exit) -> None:
        job = self._job
        in_call = any(job.depth.values()) or torch.compiler.is_compiling()
        if not (job.substep.updating if exit.action == WAIT else in_call) and job.lock.acquire(blocking=False):
            try:
                if not job.busy:  # while an event is being handled, the file that is opened is the tape's own
                    job.guarded(self._stop_if_done, exit)
            finally:
                job.lock.release()

    def _stop_if_done(self, exit: Exit) -> None:
        job, plan = self._job, self._plan
        # Inside the training loop the step may go on after a save, and the saved file is private anyway.
        if not exit.after_loop and (exit.routine or exit.action == SAVE):
            return
        steps = job.steps + job.updated_by_hand()
        # In the first step, a second optimizer that has been built may have yet to step.
        is_whole = exit.after_loop or (job.step_is_whole and (steps > 1 or job.optimizers_built < 2))
        if exit.action == WAIT:
            is_over = self._stopped_file(steps).exists()
            is_whole |= is_over
        else:  # a job that has fewer steps than were asked for may still save, in private, but may not publish
            is_over = exit.after_loop and exit.action != SAVE
        is_last = steps > plan.steps or (steps == plan.steps and is_whole and not plan.peeks)
        if steps > plan.skip and (is_last or is_over):
            self._cut = exit
            job.close_substep_if_over()
            self.end(STOPPED if is_last else FINISHED)
