"""Planted faults. Each says where it must be found, which follows from how it is planted."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from cases.families import IGNORED, OPTIMIZERS, Family, cross_entropy, logits_of
from paritylab import Hooks, Recipe, Resume
from paritylab.engines import DDP, FSDP1, FSDP2, DeepSpeed, FairScaleOffload, FairScaleShardedDDP, ZeRO
from paritylab.examples import plant

ONSET = 5
HEAD = ("head.bias", "head.weight")
FIRST = "stem.weight"


@dataclass(frozen=True)
class Bed:
    """A healthy setting in which to plant a fault."""

    family: Family
    seed: int
    optimizer: str
    precision: str

    def recipe(self, **options):
        return self.family.recipe(self.seed, self.optimizer, **options)

    def pair(self, **changes):
        """The candidate differs from the reference by rounding even before the fault."""
        reference = self.recipe()
        return reference, reference.replace(**{"microbatches": 2, "precision": self.precision, **changes})

    def alike(self, **options):
        """For faults that need both sides to split the batch alike."""
        reference = self.recipe(**options)
        return reference, reference.replace(precision=self.precision)

    @property
    def moment(self):
        return "exp_avg" if self.optimizer == "adamw" else "momentum_buffer"


@dataclass(frozen=True)
class Planted:
    reference: Recipe
    candidate: Recipe
    step: int
    phase: str
    tensors: tuple[str, ...]
    """Any of these: a layer's weight and bias get their gradients together."""


@dataclass(frozen=True)
class Fault:
    name: str
    plant: Callable[[Bed], Planted]
    signature: str
    precisions: tuple[str, ...]
    size: float | None
    """Relative, for the small ones."""


FAULTS: list[Fault] = []
FP32, BF16, ALL = ("fp32",), ("fp32", "bf16"), ("fp32", "bf16", "fp16")


def fault(signature, precisions=FP32, size=None, name=None):
    def add(function):
        FAULTS.append(Fault(name or function.__name__.replace("_", " "), function, signature, precisions, size))
        return function

    return add


def from_onset(recipe, hook, action):
    return recipe.replace(hooks=Hooks(**{hook: lambda run: action(run) if run.step >= ONSET else None}))


def once_at_onset(recipe, action):
    """Change the model or the wrapper just before the onset."""
    return recipe.replace(hooks=Hooks(after_step=lambda run: action(run) if run.step == ONSET - 1 else None))


def every_gradient(run):
    return [run.gradient(name) for name, _ in run.model.named_parameters()]


def in_weight(bed, action, **changes):
    reference, candidate = bed.pair(**changes)
    name = bed.family.weight
    candidate = from_onset(candidate, "after_backward", lambda run: action(run, run.gradient(name)))
    return Planted(reference, candidate, ONSET, "gradient", (name,))


def built_in(kind, size, phase="gradient", **changes):
    def planted(bed):
        reference, candidate = bed.pair(**changes)
        candidate = plant(candidate, kind, tensor=bed.family.weight, step=ONSET, size=size)
        return Planted(reference, candidate, ONSET, phase, (bed.family.weight,))

    return planted


for _ratio, _precisions in ((1.001, FP32), (0.99, FP32), (1.05, ALL), (2.0, ALL)):
    fault("constant ratio", _precisions, abs(_ratio - 1), f"one gradient times {_ratio}")(
        built_in("scaled-gradient", _ratio)
    )
for _share, _precisions in ((0.001, FP32), (0.01, FP32), (0.05, ALL), (0.2, ALL)):
    fault("unknown", _precisions, _share, f"{_share:.1%} noise at right angles")(built_in("noisy-gradient", _share))
fault("zero", ALL, name="one gradient zeroed")(built_in("zero-gradient", None))
fault("permuted", BF16, name="one gradient reversed")(built_in("permuted-gradient", None))
fault("non-finite", BF16, name="NaN in one gradient")(built_in("nan-gradient", None))
fault("sign flipped", ALL, name="one gradient negated")(built_in("scaled-gradient", -1.0))
fault("one rank", size=0.01, name="one rank's gradient times 1.01")(built_in("last-rank-gradient", 1.01, engine=DDP()))
fault("one shard", size=0.01, name="one of four shards times 1.01")(
    built_in("last-rank-gradient", 1.01, engine=FSDP2(world_size=4), microbatches=1)
)
fault("weight decay", BF16, 0.001, "extra decay of 0.1%")(built_in("extra-decay", 1e-3, "parameter"))
fault("lost precision", size=0.002, name="one weight kept in bf16")(built_in("bf16-weights", None, "parameter"))


@fault("lost precision", size=0.002)
def one_gradient_rounded_to_bf16(bed):
    return in_weight(bed, lambda run, gradient: gradient.copy_(gradient.bfloat16()))


@fault("unknown", size=0.02)
def one_element_off_by_a_fiftieth_of_the_norm(bed):
    return in_weight(bed, lambda run, gradient: gradient.view(-1)[7].add_(0.02 * gradient.norm()))


@fault("stale", BF16)
def gradient_of_the_step_before(bed):
    reference, candidate = bed.pair()
    kept, name = [], bed.family.weight

    def swap(run):
        kept.append(run.gradient(name).clone())
        if run.step >= ONSET:
            run.gradient(name).copy_(kept[-2])

    return Planted(reference, candidate.replace(hooks=Hooks(after_backward=swap)), ONSET, "gradient", (name,))


@fault("stale", BF16)
def gradients_never_zeroed(bed):
    reference, candidate = bed.pair()
    hooks = Hooks(zero_grad=lambda run: run.optimizer.zero_grad() if run.step < ONSET else None)
    return Planted(reference, candidate.replace(hooks=hooks), ONSET, "gradient", HEAD)


@fault("equal to another tensor", ALL)
def two_gradients_share_a_buffer(bed):
    reference, candidate = bed.pair()
    share = lambda run: run.gradient("mix1.weight").copy_(run.gradient("mix2.weight"))
    return Planted(reference, from_onset(candidate, "after_backward", share), ONSET, "gradient", ("mix1.weight",))


@fault("does not repeat", BF16)
def buffer_reused_during_a_copy(bed):
    """A simulated race: which elements are overwritten is left to chance."""

    def race(run, gradient):
        chance = torch.Generator().manual_seed(int.from_bytes(os.urandom(4)))
        gradient.masked_fill_(torch.rand(gradient.shape, generator=chance) < 0.3, 0)

    return in_weight(bed, race)


def scaled_output(ratio):
    def planted(bed):
        reference, candidate = bed.pair()
        name = bed.family.module
        install = lambda run: run.model.get_submodule(name).register_forward_hook(
            lambda _, args, output: output * ratio
        )
        return Planted(reference, once_at_onset(candidate, install), ONSET, "forward", (name,))

    return planted


fault("constant ratio", size=0.001, name="one module's output times 1.001")(scaled_output(1.001))
fault("constant ratio", ALL, 0.05, "one module's output times 1.05")(scaled_output(1.05))


@fault("constant ratio", size=0.01)
def backward_of_one_activation_times_1_01(bed):
    reference, candidate = bed.pair()
    install = lambda run: run.model.act1.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 1.01,))
    return Planted(reference, once_at_onset(candidate, install), ONSET, "gradient", ("mix1.bias", "mix1.weight"))


@fault("unknown", size=0.01)
def label_smoothing_of_one_percent(bed):
    reference, candidate = bed.pair()
    smoothed = lambda model, batch: F.cross_entropy(
        logits_of(model, batch[0]), batch[1].flatten(), label_smoothing=0.01
    )
    return Planted(reference, candidate.replace(loss=smoothed), 0, "loss", ("loss",))


@fault("lost precision", size=0.004)
def autocast_that_was_not_declared(bed):
    reference, candidate = bed.pair(loss=torch.autocast("cpu", torch.bfloat16)(cross_entropy))
    return Planted(reference, candidate, 0, "forward", (bed.family.first_cast,))


@fault("different setting", BF16, 0.01)
def learning_rate_one_percent_high(bed):
    reference, candidate = bed.pair()
    raised = lambda run: run.optimizer.param_groups[0].update(lr=run.optimizer.param_groups[0]["lr"] * 1.01)
    return Planted(reference, once_at_onset(candidate, raised), ONSET, "optimizer", (f"{FIRST}.lr",))


@fault("constant ratio", size=0.02)
def one_update_two_percent_long(bed):
    reference, candidate = bed.pair()
    name, kept = bed.family.weight, {}

    def stretch(run):
        if run.step >= ONSET:
            run.parameter(name).lerp_(kept["before"], -0.02)

    hooks = Hooks(after_backward=lambda run: kept.update(before=run.parameter(name).clone()), after_step=stretch)
    return Planted(reference, candidate.replace(hooks=hooks), ONSET, "parameter", (name,))


@fault("applied twice", BF16)
def optimizer_steps_twice(bed):
    reference, candidate = bed.pair()
    candidate = from_onset(candidate, "after_step", lambda run: run.optimizer.step())
    return Planted(reference, candidate, ONSET, "optimizer", (f"{FIRST}.{bed.moment}",))


@fault("broken tie")
def tie_broken_by_wrapping(bed):
    def tied(copy):
        model = bed.family.model()
        model.mix2.weight = nn.Parameter(model.mix1.weight.detach().clone()) if copy else model.mix1.weight
        return model

    reference, candidate = bed.pair(model=lambda: tied(copy=True))
    return Planted(reference.replace(model=lambda: tied(copy=False)), candidate, 0, "init", ("mix2.weight",))


@fault("zero for none")
def unused_parameter_gets_zeros_and_decays(bed):
    def model():
        built = bed.family.model()
        built.gain.spare = nn.Parameter(torch.ones(4))
        return built

    reference = bed.recipe().replace(
        model=model, optimizer=lambda model: OPTIMIZERS[bed.optimizer](model.parameters(), weight_decay=0.1)
    )
    fill = lambda run: setattr(run.model.gain.spare, "grad", torch.zeros(4))
    return Planted(reference, from_onset(reference, "after_backward", fill), ONSET, "gradient", ("gain.spare",))


@fault("one shard")
def ranks_build_under_different_seeds(bed):
    def model():
        torch.manual_seed(bed.seed + torch.distributed.get_rank())
        return bed.family.model()

    return Planted(*bed.pair(engine=FSDP2(), model=model), 0, "init", (FIRST,))


@fault("one rank")
def non_persistent_buffer_unset_above_rank_0(bed):
    hooks = Hooks(after_wrap=lambda run: run.model.gain.table.zero_() if run.rank else None)
    return Planted(*bed.pair(engine=FSDP2(), hooks=hooks), 0, "init", ("gain.table",))


@fault("equal across ranks", BF16)
def every_rank_gets_the_same_batch(bed):
    first_part = lambda batch, index, parts: [tensor.chunk(parts)[0] for tensor in batch]
    return Planted(*bed.pair(engine=DDP(), microbatches=1, split=first_part), 0, "input", ("batch.0",))


@fault("loss weight")
def mean_of_means_over_unequal_token_counts(bed):
    def padded(step):
        inputs, labels = bed.recipe().data(step)
        return inputs, labels.index_fill(0, torch.arange(5), IGNORED)

    reference, candidate = bed.pair(data=padded)
    return Planted(reference.replace(data=padded), candidate, 0, "loss", ("loss",))


@fault("constant ratio", ALL)
def divided_by_the_world_size_twice(bed):
    reference, candidate = bed.pair(engine=DDP())
    halve = lambda run: torch._foreach_div_(every_gradient(run), run.world_size)
    return Planted(reference, from_onset(candidate, "after_backward", halve), ONSET, "gradient", HEAD)


@fault("constant ratio", BF16)
def microbatch_gradients_summed(bed):
    reference, candidate = bed.pair(microbatches=3)
    triple = lambda run: torch._foreach_mul_(every_gradient(run), 3)
    return Planted(reference, from_onset(candidate, "after_backward", triple), ONSET, "gradient", HEAD)


@fault("not reduced", BF16)
def one_replicated_weight_is_not_reduced(bed):
    def model():
        built = bed.family.model()
        built._ddp_params_and_buffers_to_ignore = ["mix1.weight"]
        return built

    return Planted(*bed.pair(engine=DDP(), model=model), 0, "gradient", ("mix1.weight",))


def clipped_locally(engine):
    def planted(bed):
        def clip(run):
            local = [p.grad.to_local() if hasattr(p.grad, "to_local") else p.grad for p in run.model.parameters()]
            torch._foreach_mul_(local, min(1.0, 0.01 / float(nn.utils.get_total_norm(local))))

        reference, candidate = bed.pair(engine=engine, hooks=Hooks(after_backward=clip))
        return Planted(reference.replace(clip_norm=0.01), candidate, 0, "gradient", HEAD)

    return planted


fault("ratio per shard", name="FSDP2 clips by the shard's norm")(clipped_locally(FSDP2()))
fault("ratio per shard", name="FSDP1 clips by the shard's norm")(clipped_locally(FSDP1()))


@fault("constant ratio", ("fp16",))
def clipping_before_unscaling(bed):
    reference, candidate = bed.pair()
    clip = lambda run: nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
    return Planted(reference, from_onset(candidate, "after_backward", clip), ONSET, "gradient", HEAD)


@fault("constant ratio")
def clip_norm_of_another_size(bed):
    reference, candidate = bed.pair(clip_norm=0.011)
    return Planted(
        reference.replace(clip_norm=0.01), candidate, 0, "gradient", tuple(f"{name}.clipped" for name in HEAD)
    )


@fault("one microbatch", BF16)
def last_microbatch_overwrites_the_others(bed):
    reference, candidate = bed.pair()
    install = lambda run: run.model.register_forward_pre_hook(lambda model, args: model.zero_grad())
    return Planted(reference, once_at_onset(candidate, install), ONSET, "gradient", HEAD)


def with_sync(decide):
    def planted(bed):
        def install(run):
            def before_forward(wrapper, args):
                wrapper.require_backward_grad_sync = decide(wrapper.require_backward_grad_sync)

            run.wrapper.register_forward_pre_hook(before_forward)

        reference, candidate = bed.pair(engine=DDP())
        return Planted(reference, once_at_onset(candidate, install), ONSET, "gradient", HEAD)

    return planted


fault("not reduced", BF16, name="no_sync off by one")(with_sync(lambda syncing: not syncing))
fault("not reduced", name="each rank trains alone")(with_sync(lambda syncing: False))


@fault("not reduced", BF16)
def sharded_ddp_after_zero_grad(bed):
    return Planted(*bed.pair(engine=FairScaleShardedDDP(), microbatches=1), 1, "gradient", HEAD)


@fault("missing", BF16)
def reentrant_checkpoint_whose_input_needs_no_gradient(bed):
    return Planted(*bed.pair(checkpoint="stem", checkpoint_kind="reentrant"), 0, "gradient", ("stem.bias", FIRST))


@fault("recomputed differently", ALL)
def recomputation_draws_new_dropout_masks(bed):
    def install(run):
        forward = run.model.block.forward
        run.model.block.forward = lambda x: checkpoint(forward, x, use_reentrant=False, preserve_rng_state=False)

    reference, candidate = bed.alike(dropout=0.1)
    return Planted(
        reference, once_at_onset(candidate, install), ONSET, "gradient", ("block.out.bias", "block.out.weight")
    )


@fault("recomputed differently")
def offload_recomputes_dropout_from_one_state(bed):
    def model():
        built = bed.family.model(dropout=0.1)
        built.act2 = nn.Sequential(nn.GELU(), nn.Dropout(0.1))
        return built

    reference = bed.recipe().replace(model=model)
    candidate = reference.replace(engine=FairScaleOffload(num_slices=8, checkpoint_activation=True))
    return Planted(reference, candidate, 0, "gradient", ("head.weight", "mix2.bias", "mix2.weight"))


@fault("recomputed differently")
def offload_overwrites_activations_on_a_second_forward(bed):
    twice = lambda model, batch: sum(cross_entropy(model, [tensor[half::2] for tensor in batch]) for half in (0, 1))
    reference = bed.recipe().replace(loss=twice)
    candidate = reference.replace(engine=FairScaleOffload(checkpoint_activation=True))
    return Planted(reference, candidate, 0, "gradient", ("head.weight",))


@fault("zero")
def offload_copies_land_late_simulated(bed):
    return Planted(*bed.pair(engine=FairScaleOffload(simulate_late_copies=True)), 0, "forward", ("stem",))


@fault("applied twice", BF16)
def recomputation_updates_batchnorm_again(bed):
    reference, candidate = bed.alike(batchnorm=True)
    return Planted(reference, candidate.replace(checkpoint="norm"), 0, "buffer", ("norm.stats.running_mean",))


@fault("unknown")
def fairscale_updates_batchnorm_in_reverse_order(bed):
    twice = lambda model, batch: sum(cross_entropy(model, [tensor[half::2] for tensor in batch]) for half in (0, 1))
    reference = bed.recipe(batchnorm=True).replace(loss=twice)
    candidate = reference.replace(checkpoint="norm", checkpoint_kind="fairscale")
    return Planted(reference, candidate, 0, "buffer", ("norm.stats.running_mean",))


@fault("batch split", BF16)
def batchnorm_with_a_split_batch(bed):
    reference, candidate = bed.alike(batchnorm=True)
    return Planted(reference, candidate.replace(engine=DDP()), 0, "forward", ("norm.stats",))


@fault("not updated", BF16)
def optimizer_built_before_wrapping(bed):
    early = []

    def model():
        early[:] = (built := bed.family.model()).parameters()
        return built

    changes = {"model": model, "optimizer": lambda model: OPTIMIZERS[bed.optimizer](early), "engine": FSDP2()}
    return Planted(*bed.pair(**changes), 0, "parameter", (FIRST,))


@fault("different setting")
def flattening_breaks_weight_decay_groups(bed):
    def by_shape(model):
        matrices, vectors = ([p for p in model.parameters() if (p.dim() > 1) == wanted] for wanted in (True, False))
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
        return OPTIMIZERS[bed.optimizer](groups, lr=1e-5)

    reference, candidate = bed.pair(engine=FSDP1(use_orig_params=True), optimizer=by_shape)
    return Planted(reference.replace(optimizer=by_shape), candidate, 0, "optimizer", (f"{FIRST}.weight_decay",))


@fault("different setting", BF16)
def scheduler_steps_once_per_rank(bed):
    decay = lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
    reference, candidate = bed.pair(
        engine=ZeRO(), scheduler=decay, hooks=Hooks(after_step=lambda run: run.scheduler.step())
    )
    return Planted(reference.replace(scheduler=decay), candidate, 1, "optimizer", (f"{FIRST}.lr",))


@fault("lost precision", BF16, 0.002)
def optimizer_without_master_weights(bed):
    def lose(run):
        for name, _ in run.model.named_parameters():
            for values in (run.parameter(name), run.state(name, bed.moment)):
                values.copy_(values.bfloat16())

    reference, candidate = bed.pair()
    return Planted(reference, from_onset(candidate, "after_step", lose), ONSET, "optimizer", (f"{FIRST}.{bed.moment}",))


@fault("stale", ("bf16",))
def one_autocast_around_the_whole_loop(bed):
    hooks = Hooks(after_wrap=lambda run: torch.autocast("cpu", torch.bfloat16, enabled=False).__enter__())
    return Planted(*bed.pair(hooks=hooks), 1, "forward", (bed.family.first_cast,))


@fault("constant ratio")
def deepspeed_clips_by_default(bed):
    steep = lambda model, batch: 100 * cross_entropy(model, batch)
    gentle = lambda model: OPTIMIZERS[bed.optimizer](model.parameters(), lr=1e-4)
    reference = bed.recipe().replace(loss=steep, optimizer=gentle)
    candidate = reference.replace(engine=DeepSpeed(default_clipping=True))
    return Planted(reference, candidate, 0, "optimizer", (f"{FIRST}.{bed.moment}",))


@fault("extra")
def reading_the_state_dict_takes_a_dummy_step(bed):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    adam = lambda model: OPTIMIZERS["adamw"](model.parameters())
    hooks = Hooks(after_wrap=lambda run: get_optimizer_state_dict(run.wrapper, run.optimizer))
    reference, candidate = bed.pair(optimizer=adam, hooks=hooks)
    return Planted(reference.replace(optimizer=adam), candidate, 0, "init", (f"{FIRST}.step",))


def after_resume(recipe, action):
    hooks = Hooks(after_wrap=lambda run: action(run) if run.step == ONSET else None)
    return recipe.replace(resume=Resume(at=ONSET), hooks=hooks)


@fault("zero", BF16)
def resume_zeroes_the_moments(bed):
    reference, candidate = bed.pair()
    zero = lambda run: [run.state(name, bed.moment).zero_() for name, _ in run.model.named_parameters()]
    return Planted(reference, after_resume(candidate, zero), ONSET, "optimizer", (f"{FIRST}.{bed.moment}",))


@fault("missing")
def resume_loads_no_optimizer_state(bed):
    reference, candidate = bed.pair(engine=FSDP2())
    candidate = after_resume(candidate, lambda run: run.optimizer.state.clear())
    return Planted(reference, candidate, ONSET, "optimizer", (f"{FIRST}.{bed.moment}",))


@fault("equal to another tensor", BF16)
def resume_matches_state_by_position(bed):
    def swap(run):
        state, first, second = run.optimizer.state, run.model.mix1.weight, run.model.mix2.weight
        state[first], state[second] = state[second], state[first]

    reference, candidate = bed.pair()
    return Planted(reference, after_resume(candidate, swap), ONSET, "optimizer", (f"mix1.weight.{bed.moment}",))


@fault("different input", ALL)
def resume_resets_the_shuffle(bed):
    reference, candidate = bed.pair(resume=Resume(at=ONSET))
    return Planted(
        reference, candidate.replace(data=lambda step: reference.data(step % ONSET)), ONSET, "input", ("batch.0",)
    )


@fault("random stream", BF16)
def resume_does_not_restore_the_generator(bed):
    reference, candidate = bed.alike(dropout=0.1)
    return Planted(
        reference, after_resume(candidate, lambda run: torch.manual_seed(bed.seed)), ONSET, "forward", ("block.drop",)
    )
