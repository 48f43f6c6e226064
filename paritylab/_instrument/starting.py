"""Composing a job's actions. boot/paritylab_boot.py calls this as soon as the job has imported torch."""

import atexit
import contextlib
import json
import multiprocessing.util
import os
import sys
from pathlib import Path

from paritylab._instrument.about import rank_and_size
from paritylab._instrument.action import Action
from paritylab._instrument.history.action import KeepHistory
from paritylab._instrument.hooks import attach
from paritylab._instrument.observer import Observer
from paritylab._instrument.recorder import Recorder, RecordingOptions
from paritylab._instrument.taping.batches import StoreBatches, TakeBatches
from paritylab._instrument.taping.calls import ReplayCalls, StoreCalls
from paritylab._instrument.taping.dropout_notes import DropoutNotes
from paritylab._instrument.taping.exporting import Exporting
from paritylab._instrument.taping.float8 import Float8Casts
from paritylab._instrument.taping.follower import Follower
from paritylab._instrument.taping.module_traces import ModuleTraces
from paritylab._instrument.taping.plan import VARIABLE, Plan
from paritylab._instrument.taping.precision_override import Perturbation, PrecisionOverride
from paritylab._instrument.taping.probing import Probing
from paritylab._instrument.taping.seeding import Seeds
from paritylab._instrument.taping.stopping import Stopping
from paritylab._instrument.taping.upcasting import Upcasting
from paritylab._instrument.taping.writer import FindNetworks, TapeWriter
from paritylab._store.tape_files import TapeFiles


def _batch_actions(job: Observer, writer: TapeWriter, follower: Follower | None) -> list[Action]:
    if follower is None:
        return [StoreBatches(job, writer), StoreCalls(job, writer)]
    return [loaders := TakeBatches(job, follower), ReplayCalls(job, follower, loaders)]


def start_taping() -> Stopping:
    """Returns the action whose `close` finishes the tape, which by default happens at exit."""
    plan, job = Plan.decoded(Path(os.environ[VARIABLE]).read_text()), Observer(whole_job=True)
    traces = ModuleTraces(job, files := TapeFiles(Path(plan.folder)))
    follower = Follower(job, plan, files) if plan.leader else None
    writer, stopping = TapeWriter(job, plan, files, follower), Stopping(job, plan, files)
    overrides_precision = plan.twin or plan.autocast or plan.half_weights
    # The order matters. Those before the writer prepare what it reads, and those after it act on what it has read.
    actions: list[Action | None] = [
        Upcasting(job, plan.upcast) if plan.upcast else None,
        follower,
        FindNetworks(job),
        Seeds(plan.one_seed),
        traces,
        DropoutNotes(job, plan, traces) if plan.without_dropout else None,
        *(_batch_actions(job, writer, follower) if plan.batches else ()),
        Float8Casts(job),
        Probing(job, plan, plan.probe, files, traces) if plan.probe else None,
        KeepHistory(job, plan, plan.probe) if plan.probe and plan.probe.history else None,
        PrecisionOverride(job, plan, follower) if follower and overrides_precision else None,
        writer,
        Exporting(job, plan, plan.probe) if plan.probe and plan.probe.exports else None,
        Perturbation(job, plan.twin, files, follower) if plan.twin and follower else None,
        stopping,
    ]
    job.actions, job.live = list(filter(None, actions)), not plan.skip
    if plan.layouts:
        job.layout = lambda: plan.layouts[rank_and_size()[0] % len(plan.layouts)]
    attach(job)
    atexit.register(stopping.close)
    return stopping


def start_recording() -> None:
    settings = json.loads(os.environ["PARITYLAB_RECORD"])
    recorder = Recorder(Path(settings.pop("folder")), None, None, RecordingOptions(**settings), whole_job=True)
    attach(job := recorder._job)
    status = Path(os.environ["PARITYLAB_RECORD_STATUS"])

    def finish() -> None:
        recorder.close(getattr(sys, "last_value", None))
        with contextlib.suppress(OSError):
            (status / f"{job.progress}-{os.getpid()}").write_text(job.why_nothing())

    atexit.register(finish)
    multiprocessing.util.Finalize(None, finish, exitpriority=0)  # ranks that mp.spawn starts skip atexit
