"""What a job is told."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from paritylab._core.upcast import Upcast
from paritylab._sandbox.reports import report
from paritylab._store.layouts import Layout

VARIABLE = "PARITYLAB_TAPE"
"""It holds the path of the file with the encoded plan."""


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """How a twin differs from the job that it repeats."""

    seed: int
    perturbation: float = 0.0
    """The share by which its weights move before each step."""
    jitter: bool = False
    """Its loss is scaled, which changes the rounding of the backward pass alone."""
    autocast: str | None = None
    """The half format in which the twin runs, if the job that it repeats uses no autocast."""
    of_updates: bool = False
    other_numbers: bool = False
    """Its models draw other random numbers, which shows whether they use those that they draw."""


@dataclass(frozen=True, kw_only=True)
class Probe:
    """What a rerun looks into at its last step. It always notes what the models are given."""

    key: tuple[str, str, str]
    """The kind, name and entry of the tensor whose departure the rerun looks into."""
    writes: bool = False
    """Whether to note which lines write to that tensor."""
    history: bool = False
    """Whether to note each statement of the user's code, from the job's start on."""
    at_start: bool = False
    """The tensor was already wrong as the run began, or as it resumed."""
    exports: bool = False
    """Whether to write out a `module` with one `call`'s inputs, or without one the tensor's optimizer."""
    module: str | None = None
    call: int = 0
    traces: bool = False
    replays: bool = False
    """Operators are traced too, and a follower's modules get the leader's inputs and incoming gradients."""
    unit: float = 0.0
    perturbation: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Plan:
    folder: str = ""
    """Where the job writes its tape. If empty, a temporary folder is chosen as it starts."""
    steps: int
    """The job is stopped after this many steps, counting those that it skips."""
    skip: int = 0
    """Steps that it takes unwatched."""
    peeks: bool = False
    """The job runs on into one more step, which shows whether it has more steps than the leader."""
    leader: tuple[str, ...] = ()
    """The folders of the tape that it follows."""
    twin: Rounding | None = None
    probe: Probe | None = None
    upcast: Upcast | None = None
    autocast: str | None = None
    """The half format in which a follower runs its models, whatever the script says."""
    half_weights: str | None = None
    """The half format to which it casts their weights and inputs."""
    declared: str = "fp32"
    """A format that its recipe declares, as for a reduction, whether or not it can be seen."""
    without_dropout: bool = False
    batches: bool = False
    """A leader stores its batches, and a follower takes them."""
    whole_from: int | None = 0
    """A leader stores its parameters from this step on, or with None never. Until then a follower computes them."""
    is_candidate: bool = False
    status: str = ""
    """The folder in which ranks report."""
    one_seed: bool = False
    """If the script sets no seed, its ranks all get the same, and not one each."""

    layouts: tuple[Layout, ...] = ()
    """Where each rank's tensors belong. If there is only one, it holds for all ranks."""

    def encoded(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def decoded(cls, text: str) -> "Plan":
        given = json.loads(text)
        given["probe"] = given["probe"] and Probe(**given["probe"])
        given["upcast"] = given["upcast"] and Upcast(*given["upcast"])
        given["layouts"] = tuple(Layout(*each) for each in given["layouts"])
        return cls(**given | {"twin": given["twin"] and Rounding(**given["twin"]), "leader": tuple(given["leader"])})

    def report(self, **message: Any) -> None:
        report(self.status, **message)
