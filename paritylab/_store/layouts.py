"""Matching the tensors of a job that has split its model by hand with those of the whole model.

Pipeline stages and experts are often numbered from 0 on each rank, and a rank may hold a plain slice of a matrix.
Nothing says where such a tensor belongs, except for its starting values.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from paritylab._state import renamed

Box = Sequence[Sequence[int]]
"""The shape of a whole tensor, and the start and size of a slice of it."""


class Layout(NamedTuple):
    """Where one rank's tensors belong."""

    names: Mapping[str, str] = {}
    """New names for parameters and modules, as `renamed` takes them."""
    slices: Mapping[str, Box] = {}
    """By a parameter's new name."""

    def after(self, names: Mapping[str, str]) -> "Layout":
        """One layout that does what these `names` do, and then what this one does."""
        inverse = {new: old for old, new in names.items()}
        first = {old: renamed(new, self.names) for old, new in names.items()}
        return self._replace(names=first | {renamed(old, inverse): new for old, new in self.names.items()})


class Match(NamedTuple):
    """A tensor of the whole model, or a slice of one, that has the values of one of a rank's tensors."""

    name: str
    box: Box = ()

    @property
    def part(self) -> int:
        """Which of the equal slices it is."""
        return sum(start // size for start, size in zip(*self.box[1:]))


def _in_common(first: list[str], second: list[str]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second)))


def _chosen(matches: Mapping[str, list[Match]], order: Sequence[str], rank: int) -> dict[str, Match]:
    """Tensors of ones or zeros match many. Each is placed as its nearest relative is that has only one match."""
    own, whole = ({name: at for at, name in enumerate(names)} for names in (matches, order))
    sure = {name: found[0] for name, found in matches.items() if len(found) == 1}
    part = next((match.part for match in sure.values() if match.box), rank)
    chosen = {}
    for name, found in matches.items() if sure else ():
        kinship = lambda other: (_in_common(name.split("."), other.split(".")), -abs(own[other] - own[name]))  # noqa: B023
        relative = name if name in sure else max(sure, key=kinship)
        expected = whole[sure[relative].name] + own[name] - own[relative]
        if found:
            chosen[name] = min(found, key=lambda match: (abs(whole[match.name] - expected), abs(match.part - part)))
    return chosen


def _with_modules(names: Mapping[str, str]) -> dict[str, str]:
    """If `a.0.weight` is `b.2.weight`, then the module `a.0` is `b.2`, and its buffers move along."""
    options: dict[str, set[str]] = defaultdict(set)
    for old, new in ((old.split("."), new.split(".")) for old, new in names.items()):
        for common in range(min(_in_common(old[::-1], new[::-1]), len(old) - 1) + 1):
            options[".".join(old[: len(old) - common])].add(".".join(new[: len(new) - common]))
    return {old: new.pop() for old, new in options.items() if len(new) == 1}


def inferred_layouts(ranks: Sequence[Mapping[str, list[Match]]], order: Sequence[str]) -> list[Layout]:
    """From the matches of each rank's parameters, and the whole model's names. Empty if all are in place already."""
    chosen = [_chosen(matches, order, rank) for rank, matches in enumerate(ranks)]
    if all(match == Match(name) for own in chosen for name, match in own.items()):
        return []
    if any(len({match.name for match in own.values()}) < len(own) for own in chosen):
        return []  # two of a rank's tensors would get one name
    return [
        Layout(_with_modules({name: m.name for name, m in own.items()}), {m.name: m.box for m in own.values() if m.box})
        for own in chosen
    ]
