"""Making the names of two jobs meet, where each could only name what it saw."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from paritylab._state import Region


def matching_prefixes(candidate: Mapping[str, Sequence[str]], reference: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Networks are named after their variables. This maps a name that the reference lacks to its like network."""
    free = [prefix for prefix in reference if prefix not in candidate]
    found = {}
    for prefix, names in candidate.items():
        alike = (other for other in free if set(reference[other]) == set(names))
        if prefix not in reference and (match := next(alike, None)) is not None:
            found[prefix] = match
            free.remove(match)
    return found


def differing_by_rank(shards: Iterable[tuple[str, Region, int]]) -> frozenset[str]:
    """From each rank's parameters with their digests: names that stand for another tensor on each, as experts do."""
    digests: dict[tuple[str, Region], set[int]] = defaultdict(set)
    shapes: dict[str, set[tuple[int, ...]]] = defaultdict(set)
    for name, region, digest in shards:
        digests[name, region].add(digest)
        shapes[name].add(region.shape)
    return frozenset(name for (name, _), own in digests.items() if len(own) > 1 or len(shapes[name]) > 1)


def on_rank(name: str, rank: int) -> str:
    return f"rank{rank}.{name}"
