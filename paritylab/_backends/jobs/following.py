"""Making sure that a follower has the leader's parameters, where the tape leaves them out.

Given the same gradients, the same optimizer computes the same bits, and checksums prove that it has. If they differ,
the update is at fault or merely rounds differently. Telling which takes the parameters themselves, so the pair runs
again with a tape that has them. No step is ever judged from weights that are only nearly the leader's.
"""

from paritylab._backends.jobs.taped_snapshot import sketch_of
from paritylab._core import Key
from paritylab._judge.rules.state import same_state
from paritylab._launch.processes import RunRecord
from paritylab._measure.sums import distance, norm
from paritylab._store.entries import SAME, Entry, have_the_same_bits
from paritylab._store.tape import Tape


class NeedsParameters(Exception):
    def __init__(self, leader: Tape, key: Key, step: int) -> None:
        super().__init__(
            f"the two sides' updates of {key.name} differ at step {step}, so the tape must hold the weights"
        )
        self.leader = leader


def _has_followed(own: list[Entry], led: list[Entry]) -> bool:
    if not have_the_same_bits(own, led):
        return False
    if all(entry.form == SAME for entry in own):
        return True
    # Changes of sign or of exponent can cancel in a checksum, but they show in the sketches.
    expected = sketch_of(led, 0)
    seen = sketch_of([entry._replace(sources=led) for entry in own], 0)
    return bool(same_state(distance(seen, expected) / (4 * norm(expected) or 1)))


def check_followed(leader: Tape | None, run: RunRecord | None, substeps: int | None = None) -> None:
    """Raises NeedsParameters unless the follower had the leader's parameters after each of these, or of all so far."""
    if leader is None or run is None or (tape := run.tape) is None or (run.plan.twin and run.plan.twin.of_updates):
        return
    for substep in range(run.followed, min(substeps or tape.substeps, tape.substeps, leader.substeps)):
        if tape.is_unconfirmed(substep):
            led = leader.substep(substep).tensors
            for key, own in tape.substep(substep).tensors.items():
                is_left_out = any(
                    e.checksum is not None and e.region.shape == own[0].region.shape for e in led.get(key, ())
                )
                if is_left_out and not _has_followed(own, led[key]):
                    raise NeedsParameters(leader, key, run.plan.skip + tape.substep(substep).headers[0]["step"])
        run.followed = substep + 1
