"""Writing the user's objects as Python. Each script is run here, in a namespace of its own."""

import ast
import dataclasses
import functools
import importlib
import linecache
import sys
import threading
import types
import uuid

import pytest
import torch

from paritylab import ParityError
from paritylab._codegen.layout import docstring, merged
from paritylab._codegen.program import Program
from paritylab._reproduce import checking


def cell(source, names=None):
    """As IPython runs one: its source is in linecache and nowhere else."""
    file, names = f"<ipython-input-{uuid.uuid4().hex}>", {"__name__": "__main__"} if names is None else names
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), names)
    return names


@pytest.fixture
def rebuilt(tmp_path):
    def rebuild(value, **options):
        program = Program({"model"}, **options)
        source = program.source('"""A test."""', [f"found = {program.expression(value, 'given')}"], tmp_path / "out")
        checking.write(tmp_path / "out", source, program.files)
        names = {"__file__": str(tmp_path / "out" / checking.SCRIPT), "__name__": "script"}
        exec(source, names)
        return names["found"], source

    return rebuild


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    (tmp_path / "own_layers.py").write_text("SCALE = 3\n\n\ndef scaled(x):\n    return SCALE * x  # as written\n")
    yield importlib.import_module("own_layers")
    del sys.modules["own_layers"]


def test_classes_from_cells_are_copied_with_their_comments_and_whatever_they_use(rebuilt):
    names = cell("import torch.nn.functional as F\nfrom torch import nn\nWIDTH, UNUSED = 3, 4")
    cell(
        """
class Base(nn.Module):
    def other(self):
        return Derived()  # its own subclass

class Derived(Base):
    def forward(self, x):
        return F.relu(x) * WIDTH
""",
        names,
    )
    base, source = rebuilt(names["Base"])
    assert base().other()(torch.tensor(2.0)) == 6
    assert "# its own subclass" in source and "UNUSED" not in source


def test_lambdas_on_one_line_closures_and_defaults_keep_their_own_values(rebuilt):
    names = cell(
        """
times = lambda n: lambda x: n * x
functions = [times(2), times(3), lambda x: -x, lambda x: x + 1, *[lambda x, n=n: x**n for n in (2, 3)]]
"""
    )
    functions, _ = rebuilt(names["functions"])
    assert [function(5) for function in functions] == [10, 15, -5, 6, 25, 125]


def test_two_versions_of_a_function_and_names_that_the_script_uses_do_not_collide(rebuilt):
    names = cell("def version():\n    return 1\nold = version\nmodel = 10")
    cell("def version():\n    return model + (lambda model: model)(2)", names)
    (old, new), source = rebuilt((names["old"], names["version"]))
    assert (old(), new()) == (1, 12) and "\nmodel =" not in source


def test_state_that_functions_share_stays_shared(rebuilt):
    names = cell(
        """
def counter():
    count, seen = 0, []
    def add():
        nonlocal count
        count += 1
        seen.append(count)
    return add, lambda: (count, seen)
"""
    )
    (add, read), _ = rebuilt(names["counter"]())
    add()
    assert read() == (1, [1])


def test_the_users_modules_are_imported_unless_it_is_to_stand_alone(rebuilt, module):
    function = cell("import own_layers\nfunction = lambda x: own_layers.scaled(x) + 1")["function"]
    copy, source = rebuilt(function)
    assert copy(2) == 7 and "import own_layers" in source and "as written" not in source
    copy, source = rebuilt(function, standalone=True)
    assert copy(2) == 7 and "own_layers" not in source and "as written" in source


@dataclasses.dataclass
class Sizes:
    width: int = 4
    depth: int = 2


def test_values_come_back_equal_and_settings_are_spelled_out(rebuilt):
    values = [float("inf"), (1,), {"a": torch.bfloat16}, types.SimpleNamespace(lr=0.1), list(range(99)), "it's"]
    (found, sizes, bound), source = rebuilt((values, Sizes(depth=5), functools.partial(max, 7)), standalone=True)
    assert found == values and (sizes.width, sizes.depth) == (4, 5) and bound(3) == 7
    assert "Sizes(depth=5)" in source


def test_a_captured_model_is_stored_and_loads_without_running_code(rebuilt):
    names = cell("import copy, torch\nbase = torch.nn.Linear(2, 2)\nbuild = lambda: copy.deepcopy(base)")
    build, source = rebuilt(names["build"])
    assert torch.equal(build().weight, names["base"].weight) and "weights_only=True" in source


def test_what_cannot_be_written_is_named(rebuilt):
    with pytest.raises(ParityError, match="`lock`, a lock, can be neither"):
        rebuilt(cell("function = lambda: lock", {"__name__": "__main__", "lock": threading.Lock()})["function"])
    with pytest.raises(ParityError, match="source of <lambda> cannot be found"):
        rebuilt(eval("lambda: 0", {"__name__": "__main__"}))


def test_the_users_text_cannot_end_the_docstring():
    assert len(ast.parse(docstring('a name with """ and \\', 'and a quote"')).body) == 1


def test_the_sides_branch_only_where_they_differ():
    assert merged(["a", "b", "d"], ["a", "c", "d", "e"]) == [
        *("a", "if is_candidate:\n    c", "else:\n    b", "d", "if is_candidate:\n    e")
    ]


def test_only_an_earlier_reproducer_is_replaced(tmp_path):
    checking.write(tmp_path, docstring("A long name. " * 6, checking.PROMISE), {"old.pt": b""})
    checking.check_free(tmp_path)
    checking.write(tmp_path, "print('my own')", {})
    assert not list(tmp_path.rglob("*.pt"))
    with pytest.raises(ParityError, match="did not write it"):
        checking.check_free(tmp_path)
    with pytest.raises(ParityError, match="is a file"):
        checking.check_free(tmp_path / checking.SCRIPT)
