"""Device meshes, and splitting layers over one."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from paritylab._core import RecipeError
from paritylab._core.torch_private import silence_redistribution_advice
from paritylab.engines.modules import matching

PLAN_HELP = "Module pattern to 'colwise', 'rowwise' or a ParallelStyle; as text, 'fc1=colwise,fc2=rowwise'"
PLAN_EXAMPLE = "plan={'fc1': 'colwise', 'fc2': 'rowwise'}"
_STYLES = ("colwise", "rowwise")


def device_mesh(device: torch.device, **sizes: int) -> Any:
    """Over the default group, with these named dimensions. Neighbouring ranks differ in the last."""
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

    if len(sizes) > 1:
        # Every rank would advise on the speed of gathering over two dimensions, at each clip and save.
        silence_redistribution_advice()
        return init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    # init_device_mesh would swap a gloo group for an NCCL one, which refuses two ranks on a GPU.
    return DeviceMesh.from_group(dist.group.WORLD, device.type, mesh_dim_names=tuple(sizes))  # type: ignore[arg-type]


def parsed_plan(plan: Any, owner: str) -> dict[str, Any]:
    if isinstance(plan, str):
        pairs = (entry.partition("=") for entry in plan.split(",") if entry.strip())
        plan = {name.strip(): style.strip() for name, _, style in pairs}
    if not isinstance(plan, Mapping):
        raise RecipeError(f"{owner}: plan must map module patterns to styles, but got {plan!r}.")
    plan = {name: style.lower() if isinstance(style, str) else style for name, style in plan.items()}
    for name, style in plan.items():
        if isinstance(style, str) and style not in _STYLES:
            raise RecipeError(f"{owner}: plan[{name!r}] must be 'colwise' or 'rowwise', but got {style!r}.")
    return plan


def split_layers(model: nn.Module, mesh: Any, plan: Any) -> None:
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    styles = dict(zip(_STYLES, (ColwiseParallel(), RowwiseParallel())))
    for pattern, style in plan.items():
        for module in matching(model, (pattern,), "plan").values():
            parallelize_module(module, mesh, styles[style] if isinstance(style, str) else style)


def without_foreach(optimizer: Optimizer) -> Optimizer:
    """Left to choose, a GPU optimizer takes foreach kernels, which cannot mix split and unsplit layers."""
    for group in optimizer.param_groups:
        if group.get("foreach", False) is None:
            group["foreach"] = False
    return optimizer


def clip_across_meshes(model: nn.Module, max_norm: float) -> None:
    """clip_grad_norm_ cannot mix the gradients of split and unsplit layers."""
    gradients: list[Any] = [p.grad for p in model.parameters() if p.grad is not None]
    norms = [torch.linalg.vector_norm(gradient) for gradient in gradients]
    total = torch.stack([norm.full_tensor() if hasattr(norm, "full_tensor") else norm for norm in norms]).norm()
    factor = float((max_norm / (total + 1e-6)).clamp(max=1.0))
    for gradient in gradients:
        gradient.mul_(factor)
