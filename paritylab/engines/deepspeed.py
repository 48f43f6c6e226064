import contextlib
import copy
import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paritylab._core import DTYPES, RecipeError, map_tensors, option, patched
from paritylab._core.errors import require
from paritylab._core.precision import autocast
from paritylab._state import held_by
from paritylab._state.optimizers import OptimizerList, needs_closure
from paritylab.engines import deepspeed_config
from paritylab.engines.base import DistributedEngine, Setup, Wrapped
from paritylab.engines.deepspeed_config import Config, format_at, lookup

_OFFLOADS = ("offload_optimizer", "offload_param")


class _DeepSpeedWrapped(Wrapped):
    module: Any
    clips_inside_step = True
    _has_gradients = _repeats = False

    def make_scaler(self) -> None:
        """DeepSpeed scales the loss itself."""

    def loss_scale(self) -> float:
        return float(self.module._get_optimizer_loss_scale()) if self.module.fp16_enabled() else 1.0

    def skipped(self) -> bool:
        return not self.module.was_step_applied()

    def zero_grad(self) -> None:
        """DeepSpeed clears gradients itself, at the end of its step."""

    @contextlib.contextmanager
    def microbatch(self, last: bool) -> Iterator[None]:
        if self._repeats:  # a rerun may have another number of microbatches than the configuration
            self.module.set_gradient_accumulation_boundary(last)
        yield
        self._has_gradients = last
        if not last:
            self.module.step()  # counts the microbatch; updates nothing before the last one

    def clear_gradients(self) -> None:
        """DeepSpeed's buffers stay, since the gradients to update with are written into them."""

    def forget_backward(self) -> None:
        """Only a step resets all that DeepSpeed keeps of a backward pass, so it takes one that updates nothing."""
        engine, self._repeats = self.module, True
        if self._has_gradients:
            with contextlib.ExitStack() as idle:
                for optimizer in filter(None, (self.optimizer, getattr(engine.optimizer, "backup_optimizer", None))):
                    idle.enter_context(patched(optimizer, "step", lambda *_, **__: None))
                idle.enter_context(patched(engine, "lr_scheduler", None))
                idle.enter_context(patched(engine, "global_steps", engine.global_steps))
                self.step(None)

    @torch.no_grad()
    def weights_written(self) -> None:
        zero = self.module.optimizer
        if hasattr(zero, "update_lp_params"):
            zero.update_lp_params()
            return
        if hasattr(zero, "empty_partition_cache"):
            zero.empty_partition_cache()
        for slot in self.reader.slots():
            for values, _ in slot.working_copies()[:1]:
                values.copy_(slot.value.values.view_as(values))

    def set_loss_scale(self, scale: float) -> None:
        if self.module.fp16_enabled():
            zero = self.module.optimizer
            (getattr(zero, "loss_scale_config", None) or zero.loss_scaler).cur_scale = scale

    def backward(self, loss: Tensor) -> None:
        self.module.backward(loss, scale_wrt_gas=False)

    def clip(self, max_norm: float) -> None:
        """DeepSpeed clips inside its step, as its configuration says."""

    def step(self, scaler: Any) -> None:
        self._has_gradients = False
        self.module.step()

    def save(self, folder: Path) -> None:
        self.module.save_checkpoint(str(folder), tag="resume")

    def load(self, folder: Path) -> None:
        self.module.load_checkpoint(str(folder), tag="resume")


@dataclass(frozen=True, kw_only=True)
class DeepSpeed(DistributedEngine):
    """DeepSpeed's ZeRO, set up by these options or by your own JSON."""

    library = "deepspeed"
    portable_checkpoints = takes_cast_models = False
    writable = True

    stage: Literal[0, 1, 2, 3] | None = option(
        None, "1 shards optimizer state, 2 also gradients, 3 also parameters; by default config's, or 2 without one"
    )
    offload_optimizer: bool = option(False, "Keep optimizer state on the CPU and update there")
    offload_param: bool = option(False, "Keep parameters on the CPU; needs stage 3")
    default_clipping: bool = option(False, "Leave gradient_clipping unset, so that DeepSpeed's own default applies")
    compile_ops: bool = option(False, "Let DeepSpeed compile its optimizers and shared-memory operator on first use")
    config: Mapping[str, Any] | str | os.PathLike[str] | None = option(None, "Your own JSON file, or a dict")

    def __post_init__(self) -> None:
        super().__post_init__()
        # Not fields: the file as it was read here, and the precision of the recipe that holds this engine.
        vars(self).update(_config=self._with_options(), _precision="fp32")
        stage = lookup(self._settings, "zero_optimization.stage", 0)
        if self.offload_param and stage != 3:
            raise RecipeError(f"DeepSpeed: offload_param needs stage=3, but got stage={stage}.")
        if self.offload_optimizer and stage == 0:
            raise RecipeError("DeepSpeed: offload_optimizer needs stage 1, 2 or 3, but got stage=0.")

    def __hash__(self) -> int:
        return hash(repr(self))

    def _with_options(self) -> Config:
        if self.config is None:
            config: Config = {"zero_optimization": {"stage": 2}, "gradient_clipping": "auto"}
        else:
            config = deepspeed_config.read(self.config)
        zero = config.setdefault("zero_optimization", {})
        zero |= {} if self.stage is None else {"stage": self.stage}
        zero |= {name: zero.get(name, {}) | {"device": "cpu"} for name in _OFFLOADS if getattr(self, name)}
        if self.default_clipping:
            config.pop("gradient_clipping", None)
        return config

    @property
    def _settings(self) -> Config:
        return vars(self)["_config"]

    def at_precision(self, precision: str) -> Self:
        engine = copy.copy(self)
        vars(engine)["_precision"] = precision
        return engine

    @property
    def compute_format(self) -> str | None:
        return deepspeed_config.half_format(self._settings, vars(self)["_precision"])

    @property
    def reduce_format(self) -> str | None:
        paths = ["communication_data_type", "data_types.grad_accum_dtype"]
        paths += ["torch_autocast.dtype"] if lookup(self._settings, "torch_autocast.enabled") else []
        formats = [self.compute_format, *(format_at(self._settings, path) for path in paths)]
        return next((half for half in ("bf16", "fp16") if half in formats), None)

    @property
    def weight_format(self) -> str | None:
        half = self.compute_format
        return half if lookup(self._settings, f"{half}.{half}_master_weights_and_grads") else None

    @property
    def start_format(self) -> str | None:
        return self.compute_format  # even the fp32 master weights begin as copies of the rounded ones

    @property
    def _offloads(self) -> bool:
        return any(lookup(self._settings, f"zero_optimization.{name}.device") == "cpu" for name in _OFFLOADS)

    @property
    def _optimizer_type(self) -> str:
        return str(lookup(self._settings, "optimizer.type", "")).lower()

    @property
    def _swaps_adam(self) -> bool:
        compiled = self._optimizer_type in ("adam", "adamw")
        return compiled and not self.compile_ops and not lookup(self._settings, "optimizer.params.torch_adam")

    def check(self, device: str, precision: str) -> None:
        super().check(device, precision)
        deepspeed_config.check_precision(self._settings, precision)
        kind = self._optimizer_type
        if not self.compile_ops and (kind in ("lamb", "lion") or (kind == "adagrad" and self._offloads)):
            raise RecipeError(f"DeepSpeed: config's optimizer, {kind}, has to be compiled. Pass compile_ops=True.")

    def stand_ins(self, device: str) -> list[str]:
        labels = []
        if device == "cpu" and self._offloads:
            labels.append("DeepSpeed offload ran from CPU to CPU: no device copy took place.")
        if device == "cpu" and self.compute_format == "fp16":
            labels.append(
                "DeepSpeed's check for fp16 hardware was bypassed on the CPU. Its loss scaling and updates were real."
            )
        if self._swaps_adam:
            labels.append("torch's Adam stood in for DeepSpeed's compiled one. Pass compile_ops=True to run that.")
        return labels

    def configuration(self, setup: Setup, optimizer: Optimizer) -> Config:
        config = deepspeed_config.fitted(self._settings, setup, self.compute_format, optimizer)
        if setup.clip_norm is not None and not self.default_clipping:
            config["gradient_clipping"] = setup.clip_norm
        if setup.device.type == "cpu":
            # The default buckets take 2 GB a rank, which only pays on a GPU.
            buckets = {"reduce_bucket_size": 5_000_000, "allgather_bucket_size": 5_000_000}
            config["zero_optimization"] = buckets | config["zero_optimization"]
        if self._swaps_adam:
            config["optimizer"]["params"]["torch_adam"] = True
        return config

    def environment(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        if device.type != "cpu" or self.compute_format != "fp16":
            return contextlib.nullcontext()
        # It asks for native fp16 instructions, without which torch's kernels are only slower.
        return patched(_library(device).get_accelerator(), "is_fp16_supported", lambda: True)

    def wrap(self, model: nn.Module, setup: Setup) -> Wrapped:
        deepspeed = _library(setup.device)
        deepspeed.utils.logger.setLevel(logging.ERROR)
        deepspeed.utils.groups._WORLD_GROUP = None  # cached, and the other side may have another size
        if not self.compile_ops:
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # On a GPU the engine switches off any autocast that was opened outside it.
        model.forward = autocast(setup.precision, setup.device)(model.forward)
        if self.compute_format:
            _cast_inputs(model, DTYPES[self.compute_format])
        optimizer = _checked(setup.make_optimizer(model), model)
        given = {"model_parameters": _groups(optimizer)} if self._optimizer_type else {"optimizer": optimizer}
        module, *_ = deepspeed.initialize(model=model, config=self.configuration(setup, optimizer), **given)
        return _DeepSpeedWrapped(module, module.basic_optimizer, setup)


def _library(device: torch.device) -> Any:
    os.environ |= {"DS_ACCELERATOR": device.type, "LOCAL_RANK": str(device.index or 0)}
    return require("deepspeed", "deepspeed")


def _checked(optimizer: Optimizer, model: nn.Module) -> Optimizer:
    if isinstance(optimizer, OptimizerList):
        raise RecipeError(
            "DeepSpeed takes one optimizer, but the recipe returns a list. Use one with several groups, or FSDP2."
        )
    if needs_closure(optimizer):
        raise RecipeError(f"DeepSpeed passes no closure, which {type(optimizer).__name__} needs. Use another engine.")
    if not set(held_by(optimizer)) <= set(model.parameters()):
        raise RecipeError(
            "DeepSpeed trains only the model's parameters, but the optimizer holds another. Make it part of the model."
        )
    return optimizer


def _groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    """For the optimizer that a configuration names: the recipe's groups, with only what each sets for itself."""
    shared = optimizer.defaults
    return [
        {key: value for key, value in group.items() if key != "param_names" and shared.get(key, ...) is not value}
        for group in optimizer.param_groups
    ]


def _cast_inputs(model: nn.Module, dtype: torch.dtype) -> None:
    """DeepSpeed casts the weights and leaves the inputs to the training loop."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    model.register_forward_pre_hook(lambda _, args, kwargs: map_tensors(cast, (args, kwargs)), with_kwargs=True)
