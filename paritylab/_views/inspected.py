"""Two whole tensors side by side: in words, and as a figure."""

import base64
import io
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from paritylab._instrument.tracing.distances import gap, size
from paritylab._views import palette

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_CELLS, _MOST_POINTS = 128, 3000


def _described(tensor: Tensor | None) -> str:
    if tensor is None:
        return "none"
    if tensor.numel() == 1:
        return f"{tensor.item():.9g}"
    spoiled = int((~tensor.isfinite()).sum())
    kind = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
    return f"{kind}, norm {size(tensor):.6g}" + f", {spoiled} not finite" * bool(spoiled)


def _error(reference: Tensor, candidate: Tensor) -> Tensor:
    wide = torch.promote_types(torch.promote_types(reference.dtype, candidate.dtype), torch.float32)
    same = (candidate == reference) | (candidate.isnan() & reference.isnan())
    return (candidate.to(wide) - reference.to(wide)).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def facts(reference: Tensor | None, candidate: Tensor | None, by_rank: Mapping[int, float]) -> list[str]:
    lines = [f"Reference: {_described(reference)}. Candidate: {_described(candidate)}."]
    if reference is not None and candidate is not None and reference.shape == candidate.shape and reference.numel():
        error = _error(reference, candidate)
        index = tuple(map(int, torch.unravel_index(error.argmax(), error.shape)))
        worst = f"; the worst, {list(index)}, is {candidate[index].item():.6g} against {reference[index].item():.6g}"
        relative = gap(candidate, reference) / (size(reference) or 1)
        differing = f"{int(error.count_nonzero()):,} of {error.numel():,} elements differ{worst * bool(index)}"
        lines.append(f"Relative error {relative:.3g}. {differing}." if error.any() else "They are equal.")
    ranks = "; ".join(f"{rank}: {error:.3g}" for rank, error in by_rank.items())
    return lines + [f"Error by rank: {ranks}."] * bool(by_rank)


def _matrix(tensor: Tensor) -> Tensor:
    """The first dimension gives the rows. A vector is one row."""
    real = tensor.abs() if tensor.is_complex() else tensor
    return real.float().reshape(len(tensor) if tensor.dim() > 1 else 1, -1)


def _pooled(matrix: Tensor) -> np.ndarray:
    """Each cell shows its element of largest magnitude, so that no single wrong one is averaged away."""
    cells = [min(length, _MOST_CELLS) for length in matrix.shape]
    magnitude = matrix.abs().nan_to_num(math.inf, math.inf)[None]
    _, chosen = torch.nn.functional.adaptive_max_pool2d(magnitude, cells, return_indices=True)
    return matrix.flatten()[chosen[0]].numpy()


def _reach(*arrays: np.ndarray) -> float:
    return max(float(np.abs(array[np.abs(array) < 1e30]).max(initial=0)) for array in arrays) or 1.0


def _heatmap(axes: Any, title: str, cells: np.ndarray, shape: torch.Size, reach: float) -> Any:
    from matplotlib import colormaps
    from matplotlib.ticker import MaxNLocator

    colours = colormaps["RdBu_r"].with_extremes(bad=palette.NON_FINITE)
    extent = (-0.5, shape[1] - 0.5, shape[0] - 0.5, -0.5)
    axes.set_title(title)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    return axes.imshow(cells, colours, vmin=-reach, vmax=reach, aspect="auto", extent=extent, interpolation="nearest")


def _scatter(axes: Any, reference: Tensor, candidate: Tensor, error: Tensor) -> None:
    """An even sample, and the worst elements."""
    count = error.numel()
    worst = error.flatten().topk(min(count, _MOST_POINTS // 10)).indices
    chosen = torch.cat([torch.arange(0, count, max(count // _MOST_POINTS, 1)), worst]).unique()
    x, y = (tensor.flatten()[chosen].numpy() for tensor in (reference, candidate))
    drawn = (np.abs(x) < 1e30) & (np.abs(y) < 1e30)
    axes.axline((0, 0), slope=1, color=palette.NEUTRAL, linewidth=0.8)
    axes.scatter(x[drawn], y[drawn], s=5, color=palette.CANDIDATE, linewidths=0, zorder=2)
    axes.set(xlabel="reference", ylabel="candidate", title="Element by element")


def _profile(axes: Any, what: str, errors: np.ndarray, places: Any = None) -> None:
    from matplotlib.ticker import MaxNLocator

    finite = np.isfinite(errors)
    heights, places = np.where(finite, errors, _reach(errors)), np.arange(len(errors)) if places is None else places
    if len(errors) <= _MOST_CELLS:
        axes.bar(places, heights, color=np.where(finite, palette.ALARM, palette.NON_FINITE))
    else:
        axes.plot(places, heights, color=palette.ALARM, linewidth=0.8)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    axes.set(xlabel=what, title=f"Error by {what}", ylim=(0, None))


def figure(reference: Tensor | None, candidate: Tensor | None, by_rank: Mapping[int, float]) -> "Figure | None":
    """None where there is nothing to draw. A tensor that one side lacks is drawn as zeros."""
    from paritylab._views.figures import _figure

    present = [tensor for tensor in (reference, candidate) if tensor is not None]
    if not present or present[0].numel() < 2 or present[0].shape != present[-1].shape:
        return None
    expected, seen = (torch.zeros_like(present[0]) if each is None else each for each in (reference, candidate))
    error = _matrix(_error(expected, seen))
    expected, seen = _matrix(expected), _matrix(seen)
    drawing = _figure(5.0, 9.0)
    top, bottom = drawing.subfigures(2)  # type: ignore[misc]
    maps = top.subplots(1, 3)
    sides, difference = [_pooled(expected), _pooled(seen)], _pooled((seen - expected).masked_fill(error == 0, 0))
    for axes, title, cells, tensor in zip(maps, ("Reference", "Candidate"), sides, (reference, candidate)):
        image = _heatmap(axes, title + " (none)" * (tensor is None), cells, error.shape, _reach(*sides))
    top.colorbar(image, ax=maps[:2])
    top.colorbar(_heatmap(maps[2], "Candidate − reference", difference, error.shape, _reach(difference)), ax=maps[2])
    profiles = {"row": error.norm(dim=1).numpy()} if len(error) > 1 else {}
    profiles["column" if profiles else "element"] = error.norm(dim=0).numpy()
    panels = bottom.subplots(1, 1 + len(profiles) + bool(by_rank))
    _scatter(panels[0], expected, seen, error)
    for axes, (what, errors) in zip(panels[1:], profiles.items()):
        _profile(axes, what, errors)
    if by_rank:
        _profile(panels[-1], "rank", np.array(list(by_rank.values())), list(by_rank))
    for axes in panels:
        axes.ticklabel_format(axis="y", scilimits=(-2, 3))
    panels[0].locator_params(nbins=4)
    return drawing


def as_image(drawing: "Figure") -> str:
    drawing.savefig(buffer := io.BytesIO(), format="png", dpi=90)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
