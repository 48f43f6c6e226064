"""Faults, as hooks that run unchanged under paritylab and in the plain PyTorch loop."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.fsdp import FullyShardedDataParallel

from drawn.mutations import Mutation
from drawn.sites import Site, intercept

begun = {"step": -1, "rank": 0}
"""The faulty run's step and rank. Kept outside the model, where they would be a difference in state."""


def _only(fault):
    return f", on rank {fault.rank}" * (fault.rank is not None) + ", in bf16 only" * fault.half_only


@dataclass(frozen=True, kw_only=True)
class OperatorFault:
    """From step `onset` on, the output of the operator at `site` is mutated, or the gradient of that output."""

    onset: int
    site: Site
    direction: str
    mutation: Mutation
    rank: int | None = None
    """The only rank on which it strikes."""
    half_only: bool = False
    """It strikes only where matrix products come out in bf16, as a faulty kernel for that format would."""

    is_latent = False

    @property
    def kind(self):
        return self.direction

    @property
    def module(self):
        return self.site.module

    @property
    def hooks(self):
        return {"zero_grad": self._begin_step}

    def install(self, model):
        intercept(model, self.site, self._call)

    def _begin_step(self, run):
        begun.update(step=run.step, rank=run.rank)
        run.optimizer.zero_grad()

    def _call(self, operator, /, *args, **kwargs):
        output = operator(*args, **kwargs)
        if begun["step"] < self.onset or not isinstance(output, Tensor) or not output.is_floating_point():
            return output
        if self.rank not in (None, begun["rank"]):
            return output
        if self.half_only and torch.mm(*torch.ones(2, 1, 1, device=output.device)).dtype != torch.bfloat16:
            return output
        if self.direction == "forward":
            return self.mutation(output)
        if output.requires_grad:
            output.register_hook(lambda gradient: None if gradient is None else self.mutation(gradient))
        return output

    def __str__(self):
        place = f"{self.site.operator} in {self.module or 'the root'} (line {self.site.line})"
        return f"{self.mutation}: {self.direction} of {place}, from step {self.onset}{_only(self)}"


@dataclass(frozen=True, kw_only=True)
class StateFault:
    """A gradient is mutated after the backward pass of step `onset`; anything else after that step's update."""

    onset: int
    kind: str
    """gradient, parameter, optimizer state, buffer, tensor attribute, attribute or setting."""
    name: str
    key: str | int | None = None
    """The entry of the optimizer's state, or the place in a setting that is a tuple."""
    mutation: Mutation
    lasting: bool = False
    """Whether it is done again at every later step."""
    rank: int | None = None
    half_only = False

    @property
    def is_latent(self):
        """A number or switch moves no tensor until the next step uses it."""
        return self.kind in ("attribute", "setting")

    @property
    def module(self):
        return None if self.kind == "setting" else self.name.rpartition(".")[0]

    @property
    def direction(self):
        return {"gradient": "backward", "attribute": "forward"}.get(self.kind, "update")

    @property
    def hooks(self):
        return {"after_backward" if self.kind == "gradient" else "after_step": self._strike}

    def install(self, model):
        """The hooks do it all."""

    @torch.no_grad()
    def _strike(self, run):
        if run.step < self.onset or (run.step > self.onset and not self.lasting) or self.rank not in (None, run.rank):
            return
        if self.kind == "setting":
            for group in run.optimizer.param_groups:
                group[self.name] = self._changed(group[self.name])
        elif self.kind == "attribute":
            owner, attribute = self._owner(run.model)
            setattr(owner, attribute, self._changed(getattr(owner, attribute)))
        else:
            tensor = self._tensor(run)
            tensor.copy_(self.mutation(tensor))

    def _owner(self, model):
        owner = model.get_submodule(self.module)
        return owner.module if isinstance(owner, FullyShardedDataParallel) else owner, self.name.rpartition(".")[2]

    def _tensor(self, run):
        if self.kind == "optimizer state":
            return run.state(self.name, self.key)
        if self.kind in ("gradient", "parameter"):
            return getattr(run, self.kind)(self.name)
        return getattr(*self._owner(run.model))

    def _changed(self, value):
        if isinstance(value, tuple):
            return tuple(self._changed(item) if index == self.key else item for index, item in enumerate(value))
        mutation = self.mutation
        if self.kind == "setting" and value >= 0.5:  # a decay rate must stay below 1
            mutation = dataclasses.replace(mutation, size=-abs(mutation.size))
        return type(value)(mutation(torch.tensor(value, dtype=torch.float64)).item())

    def __str__(self):
        entry = self.name if self.key is None else f"{self.name}[{self.key}]"
        return (
            f"{self.mutation}: {self.kind} {entry}, {'from' if self.lasting else 'at'} step {self.onset}{_only(self)}"
        )
