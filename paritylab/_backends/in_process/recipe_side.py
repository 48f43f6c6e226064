"""A recipe as a side: built, stepped and resumed across its ranks."""

import contextlib
import copy
import pickle
import shutil
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from paritylab._backends.in_process import attributes, outside, writing
from paritylab._backends.in_process.attributes import Attributes
from paritylab._backends.in_process.feed import Batches
from paritylab._backends.in_process.trainer import Streams, Trainer, group_size, storages
from paritylab._compare.side import Start, parameter_shapes
from paritylab._core import Key, Kind, Shared, coarsest, on_every_rank
from paritylab._core.torch_private import unsaved_buffers
from paritylab._core.trees import row_digests
from paritylab._judge import Declared
from paritylab._judge.rules.inputs import OtherInput, other_batch
from paritylab._measure import Snapshot
from paritylab._measure.derived import copied
from paritylab._state import members_of, read_parameters
from paritylab.recipe import Recipe

Adjust = Callable[[nn.Module], None]


class LoopState(NamedTuple):
    """What a rank's next step depends on, besides the tensors that are compared."""

    streams: Streams
    attributes: Attributes

    @classmethod
    def of(cls, trainer: Trainer) -> "LoopState":
        return cls(dict(trainer.streams), attributes.saved(trainer.wrapped.reader))

    def restore(self, trainer: Trainer) -> None:
        trainer.streams = dict(self.streams)
        attributes.restore(trainer.wrapped.reader, self.attributes)


class RecipeSide(Shared):
    """One side's recipe on all ranks. Ranks that its engine does not use hold no trainer."""

    def __init__(
        self, name: str, pickled: bytes, batches: Batches, change: Callable[[Recipe], Recipe] | None = None
    ) -> None:
        super().__init__(batches.world)
        self.name, self.pickled, self.batches, self._change = name, pickled, batches, change
        self.recipe = self._unpickled()
        self.engine = self.recipe.engine
        self.is_candidate = name == "candidate"
        self.prefix = ""
        self.trainer: Trainer | None = None
        self.traced = False
        self.before = LoopState({}, {})
        """The loop state with which the current step began. It is kept only while `traced`."""
        self.make_tracer: Callable[[dict[str, nn.Module]], Any] | None = None
        """`locate()` sets this, to trace operators and not only modules."""
        self.surrounding: Callable[[Trainer], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        """`locate()` sets this, to wrap each half of a step in a context that watches writes."""
        self.stored = "fp32"
        """The coarsest format of its parameters."""
        self._outside: dict[str, list[int]] = {}

    def _unpickled(self) -> Recipe:
        """A fresh copy of the recipe, which shares no object with any other copy."""
        recipe = pickle.loads(self.pickled)
        return self._change(recipe) if self._change else recipe

    @property
    def batch(self) -> Any:
        return self.batches.candidate if self.is_candidate else self.batches.reference

    def new_trainer(self, label: str, step: int, adjust: Adjust = lambda model: None) -> Trainer | None:
        """All ranks call it. The trainer's after_wrap hook has not run yet."""
        self.world.prepare_build(group_size(self.engine))
        if self.world.rank >= self.engine.ranks:
            return None
        trainer = Trainer(self._unpickled(), self.engine, self.world, label, step, adjust)
        trainer.wrapped.reader.prefix = self.prefix
        if self.is_candidate:
            trainer.gradient_order.names = []  # the reference's order counts, and noting it would take hooks
        return trainer

    def copy_of_trainer(self, label: str, step: int, adjust: Adjust = lambda model: None) -> Trainer | None:
        """A further trainer, on which the after_wrap hook has run as it has on this side's own."""
        trainer = self.new_trainer(label, step, adjust)
        resume = self.recipe.resume
        after_wrap(trainer, resume.at if resume and resume.at <= step else 0)
        return trainer

    def build(self, adjust: Adjust = lambda model: None) -> None:
        self.trainer = self.new_trainer(self.name, 0, adjust)

    def parameter_names(self) -> list[str]:
        return self.world.share(list(self.trainer.wrapped.reader.parameters()) if self.trainer else [])

    def finish_building(self, prefix: str) -> None:
        """`prefix` is what a wrapper of the user's own puts before every name."""
        self.prefix = prefix
        if trainer := self.trainer:
            trainer.wrapped.reader.prefix = prefix
            after_wrap(trainer, 0)
        self._outside = self._fingerprints()

    @property
    def declared(self) -> Declared:
        recipe, engine = self.recipe, self.engine
        lowered = None if recipe.precision == "fp32" else recipe.precision
        declared = Declared(
            # How the candidate stores its weights is a finding, unless the reference does so too.
            compute=coarsest(lowered, engine.compute_format, "fp64" if self.is_candidate else self.stored),
            reduce=None if engine.reduce_format == "fp32" else engine.reduce_format,
            weights=engine.weight_format,
            start=engine.start_format,
            ranks=engine.data_ranks,
            microbatches=recipe.microbatches,
            device=self.world.device.type,
            clips=recipe.clip_norm is not None,
            optimizer=self.trainer.wrapped.reader.optimizer_kind if self.trainer else "",
        )
        return declared.upcast(self.stored) if self.world.upcast else declared

    @on_every_rank
    def state(self) -> Snapshot:
        if self.trainer is None:
            return Snapshot.of(self.world, {})
        with self.trainer.running():
            state, entries = self.trainer.state(), self.trainer.wrapped.reader.number_keys()
        snapshot = Snapshot.of(self.world, state)
        snapshot.facts.number_entries = entries
        return snapshot

    @on_every_rank
    def start(self) -> Start:
        state, reader = self.state(), self.trainer.wrapped.reader if self.trainer else None
        self.stored = coarsest(*map(state.format, state.keys(Kind.PARAMETER)))
        owners = dict(enumerate(self.world.gather(reader and reader.owned())[: self.engine.ranks]))
        if reader is None:
            return Start(state, {}, owners, {})
        kinds = {name: type(module).__name__.removeprefix("FSDP") for name, module in reader.modules().items()}
        return Start(state, reader.ties(), owners, parameter_shapes(state), kinds)

    @on_every_rank
    def take_weights(self, source: Snapshot) -> None:
        for sources in source.deliver(source.keys(Kind.PARAMETER, Kind.BUFFER), self.engine.ranks):
            if self.trainer:
                reader = self.trainer.wrapped.reader
                own = read_parameters(reader)
                # Buffers that a checkpoint leaves out, such as rotary frequencies, are not copied but compared.
                unsaved = (f"{name}.{own}" for name, m in reader.modules().items() for own in unsaved_buffers(m))
                left_out = {Key(Kind.BUFFER, name.lstrip(".")) for name in unsaved}
                left_out |= {key for key in sources if key in own and own[key].region.shape != source.shape(key)}
                fitting = {key: shards for key, shards in sources.items() if key not in left_out}
                writing.write_parameters(reader, fitting)
                writing.write_buffers(reader, fitting)
        if self.trainer:
            with self.trainer.running():
                self.trainer.wrapped.weights_written()

    @on_every_rank
    def backward(self, step: int) -> Snapshot:
        trainer = self.trainer
        if trainer and self.traced:
            self.before = LoopState.of(trainer)
        with self.surrounding(trainer) if trainer else contextlib.nullcontext():
            outcome = trainer.own_backward(step, self.batch, self.traced, self.make_tracer) if trainer else ({}, None)
        self.world.report(self.name, step, "waiting")
        snapshot = Snapshot.of(self.world, *outcome)
        snapshot.own_traces = trainer.traces if trainer else []
        return snapshot

    @on_every_rank
    def update(self, step: int) -> Snapshot:
        with self.surrounding(self.trainer) if self.trainer else contextlib.nullcontext():
            shards, facts = self.trainer.own_update(step) if self.trainer else ({}, None)
        self.world.report(self.name, step, "waiting")
        return Snapshot.of(self.world, shards, facts)

    def loop_state(self) -> LoopState | None:
        return LoopState.of(self.trainer) if self.trainer else None

    @on_every_rank
    def microbatch_rows(self) -> list[dict[str, list[int]]]:
        """Digests of the rows of each microbatch of this step."""
        microbatches = self.trainer.microbatches if self.trainer and self.trainer.reports else []
        own = [row_digests(microbatch.batch) for microbatch in microbatches]
        return [rows for of_rank in self.world.gather(own) for rows in of_rank]

    def all_streams(self, streams: Streams) -> Streams:
        """Each microbatch's random stream, from the rank that reports that microbatch. All ranks call it."""
        gathered, count = self.world.gather(streams), self.recipe.microbatches
        reporters = enumerate(self.engine.reporting_ranks)
        return {n: stream for share, rank in reporters for n, stream in gathered[rank].items() if n // count == share}

    def resumes_at(self, step: int) -> bool:
        return self.recipe.resume is not None and self.recipe.resume.at == step

    def resume(self, step: int, check: Callable[[Snapshot, Snapshot], None] | None = None) -> None:
        if self.resumes_at(step):
            saved = copied(self.state()) if check else None
            self._save_and_load_everywhere(step)
            if check and saved:
                check(self.state(), saved)

    @on_every_rank
    def _save_and_load_everywhere(self, step: int) -> None:
        self.save_and_load(step)

    def save_and_load(self, step: int) -> None:
        """All ranks call it."""
        folder = self.world.scratch / f"{self.name}-checkpoint"
        folder.mkdir(exist_ok=True)
        loop_state = None
        if old := self.trainer:
            self.world.report(self.name, step, "save")
            with old.running():
                old.wrapped.save(folder)
            loop_state = [each and copy.deepcopy(each.state_dict()) for each in (old.scheduler, old.scaler)]
        streams = self.all_streams(old.streams if old else {})  # also waits until every rank has saved
        loop_state = self.world.share(loop_state)
        self.trainer = old = None
        self.engine = self.recipe.engines[-1]
        if new := self.new_trainer(self.name, step):
            self.world.report(self.name, step, "load")
            with new.running():
                new.wrapped.load(folder)
            for each, state in zip((new.scheduler, new.scaler), loop_state):
                if each:
                    each.load_state_dict(state)
            new.streams = streams
            after_wrap(new, step)
        self.trainer = new
        self.world.gather(None)
        if self.world.is_rank_0:
            shutil.rmtree(folder)

    def _fingerprints(self) -> dict[str, list[int]]:
        if not self.world.is_rank_0 or (trainer := self.trainer) is None:
            return {}
        wrapped, roots = trainer.wrapped, {"loss": trainer.recipe.loss, **vars(trainer.recipe.hooks)}
        optimizers = members_of(wrapped.optimizer)
        if optimizers == members_of(wrapped.reader.local_optimizer):  # sharding wrappers keep buckets of their own
            members = (item for optimizer in optimizers for item in vars(optimizer).items())
            roots |= {f"optimizer.{name}": value for name, value in members if name not in ("state", "param_groups")}
        with trainer.running():
            compared = storages(trainer.state()) | storages(trainer.gradients())
        own = [*optimizers, *wrapped.module.modules(), *wrapped.module.parameters()]
        return outside.fingerprints(roots, compared, own)

    def unread(self) -> list[str]:
        changed = [path for path, digests in self._fingerprints().items() if self._outside.get(path) != digests]
        advice = "To compare them, give the recipe `track=lambda model, optimizer: {name: tensor}`."
        return [
            f"The tensors in `{path}`, which the {self.name} changes outside its model and optimizer. {advice}"
            for path in changed
        ]


def other_input(reference: RecipeSide, candidate: RecipeSide) -> OtherInput | None:
    expected = row_digests(reference.batch)
    seen = expected if candidate.batch is reference.batch else row_digests(candidate.batch)
    return other_batch(seen, expected, candidate.microbatch_rows())


def after_wrap(trainer: Trainer | None, step: int) -> None:
    if trainer:
        with trainer.running():
            trainer.call_on_stream("after_wrap", step, trainer.first_microbatch)
