"""Setting up a job's process, as soon as it has imported torch."""

import atexit
from typing import Any

from paritylab._recording.taping import batches
from paritylab._recording.taping.follower import Follower
from paritylab._recording.taping.plan import Plan
from paritylab._recording.taping.probing import ProbedFollower, ProbedTaper
from paritylab._recording.taping.rerounding import Rerounded
from paritylab._recording.taping.taper import Taper
from paritylab._recording.taping.twin import Twin


def start_from_environment() -> Taper:
    plan = Plan.from_environment()
    leading, following = (
        (ProbedTaper, ProbedFollower)
        if plan.probe
        else (Taper, Rerounded if plan.autocast or plan.half_weights else Follower)
    )
    job = Twin(plan) if plan.twin else following(plan) if plan.leader else leading(plan)
    if plan.batches:
        exchange: batches.Exchange = batches.Keeping(lambda: job.writer)
        if isinstance(job, Follower):
            exchange = batches.Taking(lambda: job.leader)

        def guarded(stream: str, batch: Any) -> Any:
            found = [batch]
            job.guarded(lambda: found.append(exchange(stream, batch)))
            return found[-1]

        batches.tap_loaders(guarded)
    job.begin()
    atexit.register(job.close)
    return job
