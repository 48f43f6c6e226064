"""What a script does in plain PyTorch: whether a fault has any effect, and whether a cause is true."""

import contextlib
import gc
import io
import os
import pickle
import runpy
import signal
import sys
from pathlib import Path

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook


def _flat(tensors):
    return torch.cat([torch.zeros(0), *(each.detach().flatten().double() for each in tensors if each is not None)])


def _sorted(tensors):
    """The garbage collector lists parameters in no fixed order."""
    return _flat(tensors).sort().values


def _observed(file, arguments):
    seen = {"inputs": [], "raw": [], "gradients": [], "groups": [], "start": [], "kinds": []}
    called, backward, kept = [], torch.Tensor.backward, []
    buffers = []
    known = {id(each) for each in gc.get_objects() if type(each) is torch.nn.Parameter}
    parameters = lambda: [p for p in gc.get_objects() if type(p) is torch.nn.Parameter and id(p) not in known]

    def noting_backward(*args, **kwargs):
        backward(*args, **kwargs)
        kept[:] = kept or parameters()
        called[:] = [{id(p): p.grad.clone() for p in kept if p.grad is not None}]

    def before_module(module, args):
        buffers.extend(each.clone() for each in module.buffers(recurse=False) if not seen["start"])
        seen["inputs"] += [each.detach() for each in args if torch.is_tensor(each) and each.grad_fn is None]

    def before_step(optimizer, *_):
        own = [p for group in optimizer.param_groups for p in group["params"]]
        seen["start"] = seen["start"] or [
            _sorted(kept + buffers),
            _sorted(v for s in optimizer.state.values() for v in s.values()),
        ]
        seen["raw"].append(_flat(called[0].get(id(p)) for p in own))
        seen["gradients"].append(_flat(p.grad for p in own))
        groups = optimizer.param_groups
        seen["groups"].append([{k: len(v) if k == "params" else v for k, v in group.items()} for group in groups])
        seen["kinds"].append(type(optimizer).__name__)

    torch.Tensor.backward = noting_backward
    register_module_forward_pre_hook(before_module)
    register_optimizer_step_pre_hook(before_step)
    sys.argv = [file, *arguments]
    with contextlib.redirect_stdout(io.StringIO()):
        runpy.run_path(file, run_name="__main__")
    return seen | {"final": _sorted(kept)}


def plain_run(file, arguments, **variables):
    """In a fork. None if it crashes."""
    (result := Path("observed.pickle")).unlink(missing_ok=True)
    if not (child := os.fork()):
        try:
            signal.alarm(20)
            os.environ.update(variables)
            result.write_bytes(pickle.dumps(_observed(file, arguments)))
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    return pickle.loads(result.read_bytes()) if result.exists() else None


def _differ(seen, expected):
    return seen.shape != expected.shape or not torch.allclose(seen.double(), expected.double(), 1e-5, 1e-7)


def has_effect(seen, expected):
    """It takes as many steps, and ends with other weights, which are finite."""
    is_whole = seen and len(seen["groups"]) == len(expected["groups"]) and seen["final"].isfinite().all()
    return bool(is_whole) and _differ(seen["final"], expected["final"])


def is_true(cause, finding, seen, expected):
    """None for a cause that these observations cannot decide."""
    step = min(finding.step, len(seen["groups"]) - 1)
    own, other = (side["gradients"][step] for side in (seen, expected))
    if cause == "clipping skipped":
        return not _differ(own, expected["raw"][step]) and _differ(own, other)
    if cause == "coupled weight decay":
        return {seen["kinds"][0], expected["kinds"][0]} == {"Adam", "AdamW"}
    if cause == "scheduler rate":
        rates, right = ([groups[0]["lr"] for groups in side["groups"]] for side in (seen, expected))
        return rates != right and all(any(abs(rate / each - 1) < 1e-6 for each in right) for rate in rates[:2])
    if cause == "different setting":
        return seen["groups"][step] != expected["groups"][step]
    if cause in ("different input", "equal across ranks"):
        return len(seen["inputs"]) != len(expected["inputs"]) or any(map(_differ, seen["inputs"], expected["inputs"]))
    if cause == "different start":
        return any(map(_differ, seen["start"], expected["start"]))
    return False if cause in ("mean of means", "local clipping norm") and not _differ(own, other) else None
