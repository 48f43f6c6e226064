"""One side of a trial as plain data, from which both a recipe and a plain PyTorch run are built."""

import functools
from dataclasses import dataclass

import torch
from torch import optim

from drawn.architectures import ARCHITECTURES
from drawn.identities import IDENTITIES
from drawn.sites import Site, intercept

OPTIMIZERS = {
    "SGD": (optim.SGD, dict(lr=0.05)),
    "SGD with momentum": (optim.SGD, dict(lr=0.03, momentum=0.9, weight_decay=0.01)),
    "Nesterov": (optim.SGD, dict(lr=0.02, momentum=0.9, nesterov=True)),
    "Adam": (optim.Adam, dict(lr=3e-3)),
    "AdamW": (optim.AdamW, dict(lr=3e-3, betas=(0.9, 0.95), weight_decay=0.1)),
    "AMSGrad": (optim.AdamW, dict(lr=3e-3, amsgrad=True)),
    "NAdam": (optim.NAdam, dict(lr=3e-3)),
    "Adamax": (optim.Adamax, dict(lr=3e-3)),
    "RMSprop": (optim.RMSprop, dict(lr=3e-4, momentum=0.5)),
    "Adagrad": (optim.Adagrad, dict(lr=3e-3)),
    "Adafactor": (optim.Adafactor, dict(lr=0.01)),
    "Muon": (optim.Muon, dict(lr=0.01)),
}
SHARDED = ("FSDP1", "FSDP2", "FSDP2 with bf16 weights")
RANKS = 2


@dataclass(frozen=True, kw_only=True)
class Setup:
    architecture: str
    seed: int
    optimizer: str
    scheduled: bool = False
    clip_norm: float | None = None
    tables_as_attributes: bool = False
    """Buffers that are not saved become plain attributes, as they often are in hand-written models."""
    dropout: float = 0.0
    autocast: bool = False
    engine: str | None = None
    microbatches: int = 1
    checkpoint: tuple[str, ...] = ()
    checkpoint_kind: str = "torch"
    kernels: tuple[tuple[str, str], ...] = ()
    """Settings of the model's configuration."""
    optimizer_kernel: str | None = None
    channels_last: bool = False
    resume_at: int | None = None
    rewritten: tuple[Site, ...] = ()

    @property
    def parts(self):
        return self.microbatches * (RANKS if self.engine else 1)

    @property
    def precision(self):
        return "bf16" if self.autocast or self.engine == "FSDP2 with bf16 weights" else "fp32"

    def build_model(self):
        model = ARCHITECTURES[self.architecture].build(self.dropout, **dict(self.kernels))
        if self.optimizer == "Muon":  # it takes only matrices
            for parameter in model.parameters():
                parameter.requires_grad_(parameter.requires_grad and parameter.dim() == 2)
        if self.tables_as_attributes:
            _loosen_tables(model)
        if self.channels_last:
            model.to(memory_format=torch.channels_last)
        for site in self.rewritten:
            intercept(model, site, IDENTITIES[site.operator])
        return model

    def build_optimizer(self, model):
        kind, settings = OPTIMIZERS[self.optimizer]
        settings = settings | {"lr": settings["lr"] * ARCHITECTURES[self.architecture].pace}
        kernel = {self.optimizer_kernel: True} if self.optimizer_kernel else {}
        return kind([p for p in model.parameters() if p.requires_grad], **settings, **kernel)

    @property
    def build_scheduler(self):
        return functools.partial(optim.lr_scheduler.ExponentialLR, gamma=0.9) if self.scheduled else None

    def batch(self, step):
        return ARCHITECTURES[self.architecture].draw_batch(torch.Generator().manual_seed(self.seed * 100 + step))


def _loosen_tables(model):
    saved = model.state_dict()
    for name, table in list(model.named_buffers()):
        if name not in saved and table.is_floating_point():
            owner, _, attribute = name.rpartition(".")
            delattr(model.get_submodule(owner), attribute)
            setattr(model.get_submodule(owner), attribute, table)
