"""Comparing two recipes as they are, and then upcast to fp32 where that can tell more."""

import dataclasses
import threading
from collections.abc import Iterator

from paritylab._core.upcast import Upcast
from paritylab._launch import torchrun
from paritylab._launch.client import Workers
from paritylab._launch.job import Event, Failed, Job, Ready, Said, Stepped
from paritylab._result import About
from paritylab._result.log import Log, StepRows
from paritylab._result.upcast import TURNED_OFF, after_failure, steps_to_upcast, to_fp32


def ranks_for(job: Job) -> Workers | torchrun.JobRanks:
    return torchrun.JobRanks(job) if torchrun.inside_torchrun() else Workers(job)


def upcast_job(job: Job, upcast: Upcast, anchored: bool) -> Job:
    """Only the run as it is gives the drift that users see, so an anchored upcast run does without."""
    settings = dataclasses.replace(job.settings, tolerance="auto", drift=not anchored)
    return dataclasses.replace(job, upcast=upcast, settings=settings, reference_steps=None)


class BothRuns:
    """A source of events for a Run. The upcast run has processes of its own, so that its failure loses nothing."""

    def __init__(self, job: Job) -> None:
        self._job, self._ranks = job, ranks_for(job)
        self._lock = threading.Lock()
        self._paused = self._stopped = False

    def events(self) -> Iterator[Event]:
        log, about, closing = Log(()), About(), None
        for event in self._ranks.events():
            if isinstance(event, Ready):
                about = about.updated(event.about)
            elif isinstance(event, Stepped):
                log.add(event.record.without_rows())
                if event.last:
                    closing = event
                    continue
            yield event
        if closing is None:
            return
        settings = self._job.settings
        if steps := steps_to_upcast(log, about.coarsest_format, settings.stop_at_first):
            if settings.upcast:
                yield dataclasses.replace(closing, last=False)
                yield from self._upcast(about, steps)
                closing = Stepped(StepRows().record(0, {}, True, []), last=True)
            else:
                yield Ready({"not_upcast": TURNED_OFF})
        yield closing

    def _upcast(self, about: About, steps: int) -> Iterator[Event]:
        job = upcast_job(self._job, to_fp32(about.coarsest_format), about.anchored)
        with self._lock:
            if self._stopped:
                return
            self._ranks = ranks_for(dataclasses.replace(job, settings=dataclasses.replace(job.settings, steps=steps)))
            if self._paused:
                self._ranks.command("pause")
        yield Said("activity", "upcast to fp32")
        failure, done = "Its processes ended without a word.", 0
        for event in self._ranks.events():
            if isinstance(event, Stepped):
                failure, done = "" if event.last else failure, done + bool(event.record.losses)
                yield Stepped(event.record, last=False, upcast=True)
            elif isinstance(event, Ready):
                yield Ready({name: event.about[name] for name in ("half_casts", "obstacles") if name in event.about})
            elif isinstance(event, Failed):
                failure = f"{event.message} {event.exception}"
            elif isinstance(event, Said) and event.kind == "log":  # the recipes have printed and warned once already
                yield event
        if failure:
            yield Ready({"not_upcast": after_failure(failure, done)})

    def command(self, command: str) -> None:
        with self._lock:
            self._paused = command != "resume"
            self._ranks.command(command)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            self._ranks.stop()
