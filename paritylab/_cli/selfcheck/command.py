"""A whole selfcheck, printed as it goes."""

from collections.abc import Sequence

import torch

from paritylab._cli.selfcheck import report
from paritylab._cli.selfcheck.checks import Check, run_check
from paritylab._core import RecipeError
from paritylab._core.environment import hardware, versions
from paritylab._core.files import write_whole


def _chosen(device: str) -> str:
    """Never "auto": a check that fell back on the CPU would vouch for a GPU that it had not used."""
    if device == "cuda" and not torch.cuda.device_count():
        raise RecipeError("--device cuda, but torch sees no GPU. Install a CUDA build of torch, or pass --device cpu.")
    return "cuda" if device != "cpu" and torch.cuda.device_count() else "cpu"


def _machine(device: str) -> dict[str, str]:
    try:
        name = hardware(torch.device(device))
    except RuntimeError:  # the rows have the reason, and must still be written
        name = "a GPU that CUDA cannot open"
    return {"device": device, "hardware": name, "gpus": str(torch.cuda.device_count()), **versions([])}


def selfcheck(checks: Sequence[Check], device: str, json_path: str | None = None) -> bool:
    """Whether every check that could run held."""
    if torch.distributed.is_available() and torch.distributed.is_torchelastic_launched():
        raise RecipeError("selfcheck starts its own ranks. Run it without torchrun, once on each kind of node.")
    device = _chosen(device)
    print(report.heading(checks, device), flush=True)
    rows = []
    for check in checks:
        rows.append(run_check(check, device))
        print(report.line(rows[-1]), flush=True)
    machine = _machine(device)
    print(report.ending(rows, machine))
    if json_path:
        write_whole(json_path, lambda file: file.write_text(report.as_json(rows, machine), encoding="utf-8"))
        print(f"Wrote {json_path}")
    return report.passed(rows)
