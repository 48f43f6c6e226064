"""Reading a user's DeepSpeed JSON, and fitting it to a recipe."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from paritylab._core import RecipeError
from paritylab.engines.base import Setup

Config = dict[str, Any]

_AUTO = "auto"
_FORMATS = {"float32": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16", "bfp16": "bf16"}
# These only report, to files or to services, and a comparison builds an engine many times.
_REPORTING = ("tensorboard", "wandb", "comet", "csv_monitor", "flops_profiler", "comms_logger", "wall_clock_breakdown")
_UNSUPPORTED = {
    "zero_optimization.offload_optimizer.device": ("nvme", "state on disk cannot be read. Set it to 'cpu'"),
    "zero_optimization.offload_param.device": ("nvme", "parameters on disk cannot be read. Set it to 'cpu'"),
    "amp.enabled": (True, "Apex's casts cannot be declared. Use the fp16 or bf16 section"),
    "autotuning.enabled": (True, "it launches jobs of its own. Remove the section"),
    "elasticity.enabled": (True, "the recipe sets the batch and the ranks. Remove the section"),
}
_MODEL_PARALLEL = ("tensor_parallel.autotp_size", "sequence_parallel_size")


def lookup(config: Config, path: str, default: Any = None) -> Any:
    """The value at a dotted path, or `default` where it is absent or "auto"."""
    value: Any = config
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return default if value is None or value == _AUTO else value


def read(source: Any) -> Config:
    """A checked copy of a mapping, of JSON text or of a JSON file."""
    if not isinstance(source, Mapping | str | os.PathLike):
        raise RecipeError(f"DeepSpeed: config must be a dict or the path of a JSON file, but got {source!r}.")
    try:
        if isinstance(source, Mapping):
            text: str | bytes = json.dumps(dict(source))
        else:
            text = str(source) if str(source).lstrip().startswith("{") else Path(source).expanduser().read_bytes()
        config = json.loads(text)
    except (OSError, TypeError, ValueError) as error:
        raise RecipeError(f"DeepSpeed: config must be a dict or a JSON file, but reading it failed: {error}.") from None
    if not isinstance(config, dict):
        raise RecipeError(f"DeepSpeed: config must hold a JSON object, but holds a {type(config).__name__}.")
    if "bfloat16" in config:
        config.setdefault("bf16", config.pop("bfloat16"))
    for name in ("zero_optimization", "fp16", "bf16", "optimizer", "scheduler"):
        if not isinstance(config.get(name, {}), dict):
            raise RecipeError(f"DeepSpeed: config's {name} must be a JSON object, but is {config[name]!r}.")
    _check_supported(config)
    return {key: value for key, value in config.items() if key not in _REPORTING}


def _check_supported(config: Config) -> None:
    for path, (value, reason) in _UNSUPPORTED.items():
        if lookup(config, path) == value:
            raise RecipeError(f"DeepSpeed: config's {path} is {value!r}, but {reason}.")
    for path in _MODEL_PARALLEL:
        if lookup(config, path, 1) > 1:
            raise RecipeError(f"DeepSpeed: config's {path} splits the model, but this engine splits rows. Remove it.")
    if (stage := lookup(config, "zero_optimization.stage", 0)) not in (0, 1, 2, 3):
        raise RecipeError(f"DeepSpeed: config's zero_optimization.stage must be 0, 1, 2 or 3, but is {stage!r}.")
    if lookup(config, "fp16.enabled") and lookup(config, "bf16.enabled"):
        raise RecipeError("DeepSpeed: config enables both fp16 and bf16. Keep one.")


def format_at(config: Config, path: str) -> str | None:
    name = str(lookup(config, path, "")).lower().removeprefix("torch.")
    return _FORMATS.get(name, name) or None


def half_format(config: Config, precision: str) -> str | None:
    """The format to which DeepSpeed casts the model. It has no loss scale without that, so fp16 always casts."""
    if enabled := [name for name in ("fp16", "bf16") if lookup(config, f"{name}.enabled")]:
        return enabled[0]
    follows = precision == "fp16" or config.get(precision, {}).get("enabled") == _AUTO
    return precision if follows else None


def check_precision(config: Config, precision: str) -> None:
    half = half_format(config, precision)
    if precision == "fp16" and config.get("fp16", {}).get("enabled") is False:
        raise RecipeError("DeepSpeed: the recipe's precision is 'fp16', but config disables fp16. Set it to \"auto\".")
    if half and precision in ("fp16", "bf16") and half != precision:
        raise RecipeError(f"DeepSpeed: config enables {half}, but the recipe's precision is {precision!r}. Use one.")
    autocast = format_at(config, "torch_autocast.dtype")
    if lookup(config, "torch_autocast.enabled") and not autocast == precision == "bf16":
        raise RecipeError(
            "DeepSpeed: config's torch_autocast needs the dtype 'bfloat16' there and precision='bf16' in the recipe. "
            "For fp16, use the fp16 section."
        )


def _without_auto(config: Config) -> Config:
    """DeepSpeed's own defaults then apply."""
    return {k: _without_auto(v) if isinstance(v, dict) else v for k, v in config.items() if v != _AUTO}


def _agreed(config: Config, key: str, field: str, value: float) -> float:
    """The judge goes by the recipe, so the two may not differ."""
    if (given := lookup(config, key, value)) != value:
        raise RecipeError(
            f"DeepSpeed: config's {key} is {given}, but the recipe's {field} is {value or None}. "
            f'Pass {field}={given or None} to the recipe, or set {key} to "auto".'
        )
    return value


def fitted(config: Config, setup: Setup, half: str | None, optimizer: Optimizer) -> Config:
    """`config` without "auto", whose values come from the recipe as transformers takes them from its arguments."""
    result = _without_auto(config)
    result.pop("train_batch_size", None)
    result["train_micro_batch_size_per_gpu"] = 1  # used for logging only
    result["gradient_accumulation_steps"] = _agreed(
        config, "gradient_accumulation_steps", "microbatches", setup.microbatches
    )
    if "gradient_clipping" in config:
        result["gradient_clipping"] = _agreed(config, "gradient_clipping", "clip_norm", setup.clip_norm or 0.0)
    for name in ("fp16", "bf16"):
        result[name] = result.get(name, {}) | {"enabled": name == half}
    if "optimizer" in config:
        result["optimizer"]["params"] = _filled(config, "optimizer", optimizer.defaults)
    if "scheduler" in config:
        if setup.scheduled:
            raise RecipeError("DeepSpeed: config and the recipe both have a scheduler. Remove one of them.")
        rate = lookup(result, "optimizer.params.lr", optimizer.defaults.get("lr"))
        result["scheduler"]["params"] = _filled(config, "scheduler", {"warmup_min_lr": 0, "warmup_max_lr": rate})
    return {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False} | result


def _filled(config: Config, section: str, known: Mapping[str, Any]) -> Config:
    params = config[section].get("params", {})
    if unknown := [key for key, value in params.items() if value == _AUTO and key not in known]:
        raise RecipeError(
            f'DeepSpeed: config\'s {section}.params.{unknown[0]} is "auto", and the recipe has no such value. '
            "Write the value in its place."
        )
    return {key: known[key] if value == _AUTO else value for key, value in params.items()}
