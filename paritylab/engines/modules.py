"""Choosing and replacing the submodules of a model."""

from collections import Counter
from fnmatch import fnmatchcase

from torch import nn

from paritylab._core import RecipeError


def _outermost(modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    kept: dict[str, nn.Module] = {}
    for name, module in modules.items():
        if not any(name.startswith(outer + ".") for outer in kept):
            kept[name] = module
    return kept


def matching(model: nn.Module, patterns: tuple[str, ...], field: str) -> dict[str, nn.Module]:
    """The outermost submodules whose names match. A list, which is never called, stands for its members."""
    named = {name: module for name, module in model.named_modules() if name}
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in named):
            raise RecipeError(
                f"{field}: the pattern {pattern!r} matches no module. "
                f"Use names from model.named_modules(), such as {', '.join(list(named)[:6])}."
            )
    lists = {name for name, module in named.items() if isinstance(module, nn.ModuleList | nn.ModuleDict)}
    chosen: dict[str, nn.Module] = {}
    for name, module in named.items():
        parent = name.rpartition(".")[0]
        if (parent in lists and parent in chosen) or any(fnmatchcase(name, pattern) for pattern in patterns):
            chosen[name] = module
    return _outermost({name: module for name, module in chosen.items() if name not in lists})


def shard_units(model: nn.Module, patterns: tuple[str, ...] | None) -> dict[str, nn.Module]:
    """The submodules to shard on their own. By default, the blocks in the outermost lists and sequences."""
    if patterns is not None:
        return matching(model, patterns, "units")
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))

    def stands_alone(module: nn.Module) -> bool:
        inside = Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
        return bool(inside) and all(uses[key] == count for key, count in inside.items())

    sequences = nn.ModuleList | nn.Sequential
    return _outermost({
        name: module
        for name, module in model.named_modules()
        if name
        and isinstance(model.get_submodule(name.rpartition(".")[0]), sequences)
        and not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)
        and not (isinstance(module, nn.Sequential) and len({type(member) for member in module}) == 1)
        and any(module.children())  # a bare layer returns a view, which an in-place activation would cut off
        and stands_alone(module)
    })  # fmt: skip
