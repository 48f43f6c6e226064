"""A Python file as its statements, each with the variables that it reads and binds."""

import ast
import functools
import linecache
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

Access = tuple[Any, ...]
"""A variable and the attributes or constant keys after it: `args.lr` is `("args", "lr")`."""

_NOT_USERS = tuple(f"{folder}/" for folder in (sysconfig.get_path("stdlib"), Path(torch.__file__).parent))
_NOT_USERS += (f"{Path(__file__).parents[2]}/",)
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")


class Statement(NamedTuple):
    """A simple statement, or the header of a compound one. Statements that share a line count as one."""

    first: int
    last: int
    text: str
    """Without comments or layout, so that it is equal for a copy that was only reformatted."""
    reads: tuple[Access, ...]
    binds: tuple[Access, ...]
    branches: bool
    loop_end: int
    """For a loop, the last line of its body; otherwise 0."""


def is_users(file: str) -> bool:
    """Whether a file is the user's own code. A package that is installed as editable is."""
    return not (file.startswith(("<", *_NOT_USERS)) or "/site-packages/" in file or "/dist-packages/" in file)


def _access(node: ast.AST) -> Access | None:
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute) and (owner := _access(node.value)):
        return (*owner, node.attr)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and (owner := _access(node.value)):
        return (*owner, node.slice.value)
    return None


def _accesses(node: ast.AST) -> Iterator[tuple[Access, bool]]:
    """Each with whether it is assigned to."""
    if isinstance(node, ast.AugAssign) and (target := _access(node.target)):
        yield target, False
    if found := _access(node):
        yield found, isinstance(node.ctx, ast.Store)  # type: ignore[attr-defined]
    else:
        for child in ast.iter_child_nodes(node):
            yield from _accesses(child)


def _header(node: Any) -> Any:
    """A copy of a statement without the statements within it."""
    fields: Any = {name: [] if name in _BLOCKS else value for name, value in ast.iter_fields(node)}
    return ast.copy_location(type(node)(**fields), node) if hasattr(node, "lineno") else type(node)(**fields)


def _statements(node: Any) -> Iterator[Statement]:
    blocks = [each for name in _BLOCKS for each in getattr(node, name, ())]
    if isinstance(node, ast.stmt):
        header = _header(node)
        placed: list[Any] = [each for each in ast.walk(header) if each is not header and hasattr(each, "lineno")]
        first = min([node.lineno, *(each.lineno for each in placed)])
        last = max([node.lineno, *(each.end_lineno for each in placed)]) if blocks else node.end_lineno
        accesses = list(_accesses(header))
        reads, binds = (tuple(dict.fromkeys(a for a, stores in accesses if stores == way)) for way in (False, True))
        branches = isinstance(node, ast.If | ast.For | ast.While)
        loop_end = node.body[-1].end_lineno if isinstance(node, ast.For | ast.While) else 0
        yield Statement(first, last or first, ast.unparse(header).strip(), reads, binds, branches, loop_end or 0)
    for inner in blocks:
        yield from _statements(inner)


def statements_in(source: str) -> dict[int, Statement]:
    """By each of their lines. It is empty if the source cannot be parsed."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return {}
    found: dict[int, Statement] = {}
    for own in _statements(tree):
        if other := found.get(own.first):
            joined = f"{other.text} {own.text}", other.reads + own.reads, other.binds + own.binds
            own = Statement(other.first, max(other.last, own.last), *joined, other.branches, other.loop_end)
        found |= dict.fromkeys(range(own.first, own.last + 1), own)
    return found


@functools.cache
def source_of(file: str) -> str:
    linecache.checkcache(file)
    return "".join(linecache.getlines(file))


@functools.cache
def statements_of(file: str) -> dict[int, Statement]:
    """Only for a job's own process, in which a file does not change."""
    return statements_in(source_of(file)) if is_users(file) else {}
