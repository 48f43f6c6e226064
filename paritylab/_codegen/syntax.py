"""Finding the source of a function or class, and the names that it takes from outside."""

import ast
import copy
import dis
import functools
import inspect
import linecache
import sys
import textwrap
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Definition(NamedTuple):
    node: Any
    """A copy, which may be edited."""
    text: str


@functools.lru_cache(maxsize=64)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:
        return ast.Module([], [])


def tree_of(file: str) -> ast.Module:
    """IPython keeps its cells in linecache too."""
    return _parsed("".join(linecache.getlines(file)))


def _first_line(node: Any) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _definition(file: str, node: Any) -> Definition:
    lines = linecache.getlines(file)[_first_line(node) - 1 : node.end_lineno]
    return Definition(copy.deepcopy(node), textwrap.dedent("".join(lines)).rstrip())


def _computes(node: ast.Lambda, code: types.CodeType) -> bool:
    """Whether this lambda is the one that was compiled to that code. A line may hold several."""
    body: Any = node.body
    places: list[Any] = [at.positions for at in dis.get_instructions(code) if at.opname != "RETURN_VALUE"]
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    known = [at for at in places if at.end_col_offset]
    return all(start <= (at.lineno, at.col_offset) and (at.end_lineno, at.end_col_offset) <= end for at in known)


def function_source(function: types.FunctionType) -> Definition | None:
    code = function.__code__
    for node in reversed(list(ast.walk(tree_of(code.co_filename)))):  # the innermost first
        fits = isinstance(node, _FUNCTIONS) and _first_line(node) == code.co_firstlineno
        if fits and (_computes(node, code) if isinstance(node, ast.Lambda) else node.name == code.co_name):  # type: ignore[attr-defined]
            return _definition(code.co_filename, node)
    return None


def methods_of(kind: type) -> list[types.FunctionType]:
    """The functions that are written in the class's own body."""
    members = (getattr(each, "__func__", None) or getattr(each, "fget", each) for each in vars(kind).values())
    functions = (inspect.unwrap(member) for member in members if isinstance(member, types.FunctionType))
    return [each for each in functions if each.__code__.co_qualname.startswith(f"{kind.__qualname__}.")]


def class_source(kind: type) -> Definition | None:
    """A class does not know its file, but its methods do. One without any is looked for in the latest cells."""
    codes = [method.__code__ for method in methods_of(kind)]
    cells = [name for name in reversed(linecache.cache) if "ipy" in name] * (kind.__module__ == "__main__")
    own = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    for file in [code.co_filename for code in codes[:1]] or [own, *cells]:
        for node in ast.walk(tree_of(file)):
            named = isinstance(node, ast.ClassDef) and node.name == kind.__name__
            if named and all(node.lineno <= code.co_firstlineno <= node.end_lineno for code in codes[:1]):  # type: ignore[attr-defined]
                return _definition(file, node)
    return None


def bound_in(statements: list[Any]) -> set[str]:
    """The names that these statements give a value in their own scope."""
    names, outer, pending = set[str](), set[str](), list(statements)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.Global | ast.Nonlocal):
            outer.update(node.names)
        elif isinstance(name := getattr(node, "name", None), str):
            names.add(name)
        if not isinstance(node, (*_FUNCTIONS, *_COMPREHENSIONS, ast.ClassDef)):
            pending += ast.iter_child_nodes(node)
    return names - outer


def free_names(node: Any, bound: frozenset[str] = frozenset(), later: bool = False) -> Iterator[tuple[ast.Name, bool]]:
    """Each use of a name from outside, and whether it is looked up only when a function is called."""
    body: list[Any] = []
    if isinstance(node, ast.Name) and node.id not in bound:
        yield node, later
    elif isinstance(node, _COMPREHENSIONS):
        bound |= bound_in([generator.target for generator in node.generators])
    elif isinstance(node, _FUNCTIONS):
        body = node.body if isinstance(node.body, list) else [node.body]
        own = bound_in(body) | {each.arg for each in ast.iter_child_nodes(node.args) if isinstance(each, ast.arg)}
        for statement in body:
            yield from free_names(statement, bound | own, True)
    for child in ast.iter_child_nodes(node):
        if not any(child is statement for statement in body):
            yield from free_names(child, bound, later)
