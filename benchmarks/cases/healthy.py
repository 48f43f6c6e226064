"""Pairs that differ only by rounding, among them the traps that defeat simpler floors."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from cases.families import OPTIMIZERS, logits_of
from paritylab import Resume
from paritylab.engines import DDP, FSDP1, FSDP2, FairScaleOffload, Plain, ZeRO


@dataclass(frozen=True)
class Healthy:
    name: str
    pair: Callable
    """Bed -> (reference, candidate)."""
    steps: int = 40
    half: bool = False


def changed(**changes):
    return lambda bed: (reference := bed.recipe(), reference.replace(**changes))


def both(shared, **changes):
    return lambda bed: (reference := shared(bed), reference.replace(**changes))


def other_kernel(shared=lambda bed, **options: bed.recipe(**options), **changes):
    def pair(bed):
        reference = shared(bed)
        return reference, reference.replace(model=shared(bed, other_kernel=True).model, **changes)

    return pair


class OwnAdamW(torch.optim.Optimizer):
    """The textbook formula, with state of other names."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 3e-3, "betas": (0.9, 0.999)})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            state["t"] = t = state.get("t", 0) + 1
            state["m"] = 0.9 * state.get("m", 0) + 0.1 * p.grad
            state["v"] = 0.999 * state.get("v", 0) + 0.001 * p.grad**2
            p -= 3e-3 * (0.01 * p + state["m"] / (1 - 0.9**t) / ((state["v"] / (1 - 0.999**t)).sqrt() + 1e-8))


def with_optimizer(bed, kind=None, **settings):
    return bed.recipe().replace(
        optimizer=lambda model: OPTIMIZERS[kind or bed.optimizer](model.parameters(), **settings)
    )


def own_optimizer(bed):
    reference = with_optimizer(bed, "adamw")
    return reference, reference.replace(optimizer=lambda model: OwnAdamW(model.parameters()))


def zero_head(bed):
    def model():
        built = bed.family.model()
        for parameter in built.head.parameters():
            torch.nn.init.zeros_(parameter)
        return built

    return bed.recipe().replace(model=model)


def near_zero_loss(bed):
    """One small batch is learnt by heart, under two correct formulas for the loss."""

    def spelled_out(model, batch):
        logits = logits_of(model, batch[0])
        return (logits.logsumexp(-1) - logits.gather(1, batch[1].reshape(-1, 1))[:, 0]).mean()

    batch = bed.recipe(rows=2).data(0)
    reference = with_optimizer(bed, "adamw", lr=2e-3).replace(data=lambda step: batch)
    return reference, reference.replace(loss=spelled_out)


def clipped(bed):
    return bed.recipe().replace(clip_norm=0.1)


def with_dropout(bed):
    return bed.recipe(dropout=0.1).replace(microbatches=4)


def with_batchnorm(bed, **options):
    return bed.recipe(batchnorm=True, **options)


HEALTHY = [
    Healthy("two microbatches", changed(microbatches=2), steps=1000),
    Healthy("five uneven microbatches", changed(microbatches=5), steps=100),
    Healthy("microbatches of one row", both(lambda bed: bed.recipe(rows=4), microbatches=4), steps=100),
    Healthy("another kernel", other_kernel(), steps=1000),
    Healthy("another kernel, BatchNorm after a bias", other_kernel(with_batchnorm), steps=200),
    Healthy("another kernel, dropout", other_kernel(lambda bed, **more: bed.recipe(dropout=0.1, **more)), steps=200),
    Healthy("checkpointing", changed(checkpoint="block", microbatches=2), steps=100),
    Healthy("DDP", changed(engine=DDP())),
    Healthy("ZeRO with clipping", both(clipped, engine=ZeRO())),
    Healthy("FSDP2 with offload and clipping", both(clipped, engine=FSDP2(offload=True))),
    Healthy(
        "FSDP2 on four ranks with dropout", both(with_dropout, engine=FSDP2(world_size=4), microbatches=1), steps=15
    ),
    Healthy("FSDP1", changed(engine=FSDP1()), steps=20),
    Healthy("OffloadModel", changed(engine=FairScaleOffload(checkpoint_activation=True, num_microbatches=2))),
    Healthy("SyncBatchNorm", both(with_batchnorm, engine=DDP(), sync_batchnorm=True), steps=20),
    Healthy("resume on another engine", changed(engine=ZeRO(), resume=Resume(at=10, engine=Plain())), steps=20),
    Healthy(
        "fused optimizer",
        lambda bed: (
            ours := with_optimizer(bed),
            ours.replace(optimizer=with_optimizer(bed, fused=True).optimizer, microbatches=2),
        ),
        steps=100,
    ),
    Healthy("own AdamW", own_optimizer, steps=100),
    Healthy("high learning rate", both(lambda bed: with_optimizer(bed, "adamw", lr=0.03), microbatches=3), steps=200),
    Healthy("zero-initialised head", both(zero_head, microbatches=2)),
    Healthy("long sums", both(lambda bed: bed.recipe(rows=2048), microbatches=4), steps=5),
    Healthy("two loss formulas near zero loss", near_zero_loss, steps=200),
    Healthy("bf16", changed(precision="bf16", microbatches=2), steps=300, half=True),
    Healthy("bf16, three microbatches", changed(precision="bf16", microbatches=3), steps=100, half=True),
    Healthy("bf16, another kernel", other_kernel(precision="bf16"), steps=100, half=True),
    Healthy("bf16, zero-initialised head", both(zero_head, precision="bf16", microbatches=2), steps=20, half=True),
    Healthy("bf16 DDP", changed(precision="bf16", engine=DDP()), steps=20, half=True),
    Healthy("FSDP2 computing in bf16", changed(engine=FSDP2(param_dtype="bf16")), steps=20, half=True),
    Healthy("DDP reducing in fp16", changed(engine=DDP(reduce_dtype="fp16")), steps=20, half=True),
    Healthy("fp16 with clipping", both(clipped, precision="fp16", microbatches=2), steps=100, half=True),
    Healthy("fp16, another kernel", other_kernel(precision="fp16"), steps=50, half=True),
    Healthy("emulated TF32", changed(precision="tf32", microbatches=2), steps=30, half=True),
]
