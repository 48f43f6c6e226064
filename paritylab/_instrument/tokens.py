"""How much each token of a backward pass weighs, read from the autograd graph of a cross-entropy loss."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from paritylab._core.torch_private import counted_targets

_MOST_NODES = 24
"""The loss lies just behind the root, past some scaling and adding."""


def watch_token_weight(root: Tensor, note: Callable[[Tensor, Tensor], None]) -> None:
    """During the backward pass, `note` gets the weight of each target in `root`, and the number of targets."""
    nodes: list[Any] = [root.grad_fn] if root.grad_fn else []
    for node in itertools.islice(nodes, _MOST_NODES):
        if counted := counted_targets(node):
            count, averaged = counted
            node.register_prehook(lambda given: note(given[0] / count if averaged else given[0], count))  # noqa: B023
            return
        nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]


def unpadded_rows(values: Tensor) -> list[list[int]]:
    """For each row of integers, digests of which one stays the same however far the row is padded."""
    found = []
    for row in np.ascontiguousarray(values.numpy()):
        not_first, not_last = np.flatnonzero(row != row[0]), np.flatnonzero(row != row[-1])
        forms = [row, row[not_first[0] :], row[: not_last[-1] + 1]] if len(not_first) else [row[:1]]
        found.append([xxhash.xxh3_64_intdigest(form) for form in forms])
    return found
