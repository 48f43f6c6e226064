"""The anchor: a copy of the reference that begins each step, and each update, from the candidate's state."""

import contextlib
import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from paritylab._backends.in_process import attributes, writing
from paritylab._backends.in_process.recipe_side import LoopState, RecipeSide
from paritylab._backends.in_process.trainer import Trainer
from paritylab._core import Key, Kind, Shared, muted, on_every_rank
from paritylab._core.memory import LARGE
from paritylab._core.perturbation import WithoutHalfCasts, perturb
from paritylab._core.torch_private import is_view
from paritylab._judge.rules.state import Settings
from paritylab._measure import Facts, Snapshot, sketched
from paritylab._state import Shard, Shards, cloned, read_buffers, read_gradients, read_parameters, read_state, shard_of
from paritylab._state.optimizers import takes_closure


class Anchor(Shared):
    """It holds the only copy of the state that the candidate's step began with, and repeats the update on it.

    The optimizer's state lies in its own optimizer, and the rest in `origin` and `loop`.
    """

    def __init__(self, side: RecipeSide, is_only_reference: bool) -> None:
        """With `is_only_reference` there is no free-running reference, so the anchor steps its own scheduler."""
        super().__init__(side.world)
        self.side, self._is_only_reference = side, is_only_reference
        self.start: Shards = {}
        """This rank's parameters, buffers and tracked tensors."""
        self.origin = Snapshot.of(self.world, {})
        """The tensors of `start`, from all ranks."""
        self.loop = LoopState({}, {})
        self.earlier: Shards = {}
        """The parameters of one step further back, which show stale casts."""
        self.leftover: Shards = {}
        """Gradients that the reference may not clear before its next step."""
        self.sparse: dict[str, Tensor] = {}
        self.after_forward: tuple[Shards, LoopState] | None = None
        """What the anchored forward passes left: parameters that they edited, carried state and loop state."""
        self.edited: set[Key] = set()
        """Parameters that forward passes have been seen to edit."""
        self.holds_forward = False
        """Whether the trainer's parameters are as the anchored forward passes left them."""

    @property
    def trainer(self) -> Trainer | None:
        return self.side.trainer

    @property
    def large(self) -> bool:
        return sum(torch.Size(self.origin.shape(key)).numel() for key in self.origin.keys(Kind.PARAMETER)) > LARGE

    @property
    def takes_closure(self) -> bool:
        return self.trainer is not None and takes_closure(self.trainer.wrapped.optimizer)

    @property
    def clips_inside_step(self) -> bool:
        """Such a library also uses up its gradients as it steps."""
        return self.trainer is not None and self.trainer.wrapped.clips_inside_step

    def may_sleep(self) -> bool:
        """Whether the anchor can skip steps, because all that a step changes is state that it copies anyway."""
        assert self.trainer is not None
        hooks, reader = self.side.recipe.hooks, self.trainer.wrapped.reader
        hooked = hooks.after_backward or hooks.after_step or hooks.zero_grad
        return not (self._is_only_reference or hooked or self._unheld() or takes_closure(reader.optimizer))

    def _unheld(self) -> set[str]:
        """Parameters that get gradients, which no optimizer uses or clears."""
        assert self.trainer is not None
        reader = self.trainer.wrapped.reader
        with reader.unchanged():
            return {
                slot.name for slot in reader.slots() if slot.is_trained and slot.value.values.numel()
            } - reader.settings().keys()

    def _delivered(self, source: Snapshot, keys: Sequence[Key]) -> Iterator[tuple[Trainer, writing.Sources]]:
        for sources in source.deliver(keys, self.side.engine.ranks):
            assert self.trainer is not None
            yield self.trainer, sources

    def write_carried(self, trainer: Trainer, sources: writing.Sources) -> None:
        reader = trainer.wrapped.reader
        writing.write_buffers(reader, sources)
        if any(key.kind is Kind.ATTRIBUTE for key in sources):
            attributes.restore(reader, attributes.with_values(attributes.current(reader), sources))
        for key, shard in trainer.tracked().items():
            if key in sources and sources[key][0].region.shape == shard.region.shape:
                writing.fill(shard, sources[key])

    def _optimizer(self, state: Snapshot) -> writing.OptimizerWriter:
        assert self.trainer is not None
        return writing.OptimizerWriter(self.trainer.wrapped.reader, state.facts.number_entries, self.sparse)

    def _write_optimizer_state(self, state: Snapshot, same_optimizer: bool) -> None:
        """Another optimizer's entries are taken only where the anchor has them too."""
        optimizer = self._optimizer(state) if self.trainer else None
        own = self.trainer.wrapped.reader.quantized_state() if self.trainer else ()
        if not same_optimizer and (own or state.facts.quantized):  # entries of one name may mean other things
            optimizer = None
        for _, sources in self._delivered(state, state.keys(Kind.OPTIMIZER)):
            if optimizer:
                optimizer.write(sources, may_add=same_optimizer)
        if optimizer and same_optimizer:
            optimizer.keep_only(state.layout)

    @on_every_rank
    def adopt(
        self,
        state: Snapshot,
        agreed: Sequence[Key],
        same_optimizer: bool,
        free_running: RecipeSide | None = None,
        with_history: bool = False,
    ) -> None:
        """Take the candidate's state, which has just been compared. Of attributes, only those that `agreed`.

        An anchor that has slept takes its random streams and other attributes from the `free_running`.
        """
        trainer = self.trainer
        if trainer:
            own = read_parameters(trainer.wrapped.reader)
            reusable = self.earlier if with_history else self.start
            self.earlier = {key: self.start[key] for key in own if key in self.start and with_history}
            fits = {key for key, shard in own.items() if key in reusable and reusable[key].region == shard.region}
            new = lambda shard: Shard(shard.values.detach().clone(memory_format=torch.contiguous_format), shard.region)
            self.start = {key: reusable[key] if key in fits else new(shard) for key, shard in own.items()}
            if free_running and (loop := free_running.loop_state()):
                loop.restore(trainer)
            if free_running and free_running.trainer and state.facts.quantized:
                self._optimizer(state).take_layout(
                    writing.OptimizerWriter(free_running.trainer.wrapped.reader, frozenset(), {})
                )
        for _, sources in self._delivered(state, state.keys(Kind.PARAMETER)):
            for key in sources.keys() & self.start.keys():
                writing.fill(self.start[key], sources[key])
        self._write_optimizer_state(state, same_optimizer)
        for own_trainer, sources in self._delivered(state, [*state.keys(Kind.BUFFER, Kind.TRACKED), *agreed]):
            with own_trainer.running():
                self.write_carried(own_trainer, sources)
        if trainer:
            with trainer.running():
                self.start |= cloned(read_buffers(trainer.wrapped.reader) | trainer.tracked())
            self.loop = LoopState.of(trainer)
        self.origin = Snapshot.of(self.world, self.start)
        self.after_forward, self.holds_forward = None, False

    def load(self, trainer: Trainer, sources: writing.Sources, loop: LoopState) -> None:
        """Put the anchor's trainer, or another copy of the model, into the state in which the step began."""
        if trainer is self.trainer:
            self.note_edits()
        loop.restore(trainer)
        writing.write_parameters(trainer.wrapped.reader, sources)
        self.write_carried(trainer, sources)
        trainer.wrapped.clear_gradients()

    def note_edits(self) -> None:
        """Before an experiment overwrites them, keep the parameters that a forward pass edits, as max_norm does."""
        if self.holds_forward and self.after_forward and self.trainer:
            now = read_parameters(self.trainer.wrapped.reader)
            edited = {key: shard for key, shard in now.items() if not torch.equal(shard.values, self.start[key].values)}
            self.after_forward[0].update(cloned(edited))
            self.edited |= edited.keys()
        self.holds_forward = False

    def _write_gradients(self, source: Snapshot, keys: Sequence[Key]) -> None:
        if self.trainer:
            self.trainer.wrapped.clear_gradients()
        for trainer, sources in self._delivered(source, keys):
            writing.write_gradients(trainer.wrapped.reader, sources, self.sparse, trainer.wrapped.loss_scale())

    def _clip(self) -> None:
        if self.trainer:
            with self.trainer.running(), torch.no_grad():
                self.trainer.clip()

    @on_every_rank
    def clipped(self, candidate: Snapshot) -> Snapshot:
        """The reference's clipping of the candidate's gradients."""
        self._write_gradients(candidate, candidate.keys(Kind.GRADIENT))
        self._clip()
        shards = self.trainer.gradients(Kind.CLIPPED) if self.trainer else {}
        if self.trainer:
            self.trainer.wrapped.clear_gradients()
        return Snapshot.of(self.world, shards)

    @on_every_rank
    def take_gradients(self, candidate: Snapshot, keys: Sequence[Key], agreed: Sequence[Key], clip: bool) -> None:
        """Prepare the update: the anchored forward passes' edits, then the candidate's gradients and carried state."""
        if (trainer := self.trainer) and self.after_forward:
            left, loop = self.after_forward
            with trainer.running():
                if not self.holds_forward:
                    self.load(trainer, writing.single(self.start | left), loop)
            trainer.microbatches = trainer.own_microbatches(self.side.batch)
        for own, sources in self._delivered(candidate, [*candidate.keys(Kind.BUFFER, Kind.TRACKED), *agreed]):
            with own.running():
                self.write_carried(own, sources)
        self._write_gradients(candidate, keys)
        if clip:
            self._clip()

    @on_every_rank
    def update(self, step: int, settings: Settings | None, overflowed: bool) -> Snapshot:
        """The reference's optimizer step and hook. Without `settings`, it follows its own schedule."""
        shards: Shards = {}
        if trainer := self.trainer:
            reader = trainer.wrapped.reader
            with trainer.running():
                if settings is not None:
                    writing.write_settings(reader, settings)
                if not overflowed:
                    trainer.step_optimizer(step, None)
                if self._is_only_reference and trainer.scheduler:
                    trainer.scheduler.step()
                trainer.call_on_stream("after_step", step, trainer.microbatches[-1].number)
                shards = trainer.state()
            uncleared = None if trainer.recipe.hooks.zero_grad else self._unheld()
            left = read_gradients(reader) if uncleared is None or uncleared else {}
            self.leftover = {key: shard for key, shard in left.items() if uncleared is None or key.name in uncleared}
        self.world.report(self.side.name, step, "waiting")
        if trainer is None:
            return Snapshot.of(self.world, shards)
        quantized = frozenset(trainer.wrapped.reader.quantized_state())
        return Snapshot.of(self.world, shards, Facts(loss=trainer.loss_on_host(), quantized=quantized))

    @on_every_rank
    @muted()
    def trial_update(
        self, state: Snapshot, same_optimizer: bool, step: int, perturbation: float, seed: int
    ) -> Snapshot:
        """Sketches of one more update, from the adopted `state` and with the last gradients. It leaves no trace.

        A `perturbation` makes it a twin, which also does without half-precision casts.
        """
        shards: Shards = {}
        with self._leaving_no_trace(state):
            if trainer := self.trainer:
                reader = trainer.wrapped.reader
                widened = perturbation and all(values.itemsize > 2 for values, _ in read_parameters(reader).values())
                with trainer.running(), WithoutHalfCasts() if widened else contextlib.nullcontext():
                    writing.write_parameters(reader, writing.single(self.start))
                    gradients = [shard_of(s.holder.grad).values for s in reader.slots() if s.holder.grad is not None]
                    dense = [gradient for gradient in gradients if not gradient.is_sparse]
                    perturb([*dense, *(slot.value.values for slot in reader.slots())], perturbation, seed)
                    trainer.step_optimizer(step, None, stale=True)
                shards = read_state(reader)
            outcome = sketched(Snapshot.of(self.world, shards), (Kind.OPTIMIZER, Kind.PARAMETER))
        self._write_optimizer_state(state, same_optimizer)
        return outcome

    @contextlib.contextmanager
    def _leaving_no_trace(self, state: Snapshot) -> Iterator[None]:
        optimizer = self._optimizer(state) if self.trainer else None
        own = {key: value for key, value in (optimizer.entries() if optimizer else {}).items() if key not in state}
        kept, trainer = copy.deepcopy(own), self.trainer
        reader = trainer.wrapped.reader if trainer and self.takes_closure else None
        gradients = cloned(read_gradients(reader)) if reader else {}  # a closure replaces them
        yield
        if trainer and reader:
            writing.write_gradients(reader, writing.single(gradients), self.sparse)
            self.loop.restore(trainer)
        for key, value in kept.items():
            assert optimizer is not None
            optimizer.put(key, value)

    @contextlib.contextmanager
    def parked(self) -> Iterator[None]:
        """Make room for another copy of a large model, by moving the trainer's tensors to the disk."""
        held: list[Tensor] = []
        if (
            self.trainer
            and self.large
            and self.side.engine.takes_cast_models
            and (state := self.trainer.wrapped.reader.local_optimizer.state)
        ):
            held = [entry for entries in state.values() for entry in entries.values() if isinstance(entry, Tensor)]
            held += [slot.holder for slot in self.trainer.wrapped.reader.slots()]
            held = [t for t in held if type(t) in (Tensor, torch.nn.Parameter) and t.dim() and _fills_its_storage(t)]
        file = self.world.scratch / f"parked-{self.world.rank}.pt"
        if held:
            file.parent.mkdir(exist_ok=True)
            torch.save([tensor.data for tensor in held], file)
        for tensor in held:
            tensor.data = tensor.new_empty(0)
        try:
            yield
        finally:
            for tensor, values in zip(held, torch.load(file, weights_only=True) if held else ()):
                tensor.data = values
            file.unlink(missing_ok=True)


def _fills_its_storage(tensor: Tensor) -> bool:
    return not tensor.is_sparse and tensor.untyped_storage().size() == tensor.numel() * tensor.element_size()


def owns_storage(tensor: Tensor) -> bool:
    return not is_view(tensor) and _fills_its_storage(tensor)
