"""torch's private API is used in one file only, so that a new release of torch has one place to break."""

import ast
import re
from pathlib import Path

import pytest
import torch

import paritylab
from paritylab._core import torch_private

PACKAGE = Path(paritylab.__file__).parent
HOME = PACKAGE / "_core" / "torch_private.py"
# Besides these, every private name that HOME uses is kept out of the other files.
KNOWN = {"_backward_hooks", "_forward_hooks", "_forward_pre_hooks", "_growth_tracker", "_scale", "_spec"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def torch_paths(nodes):
    """Each import from torch, and each chain of attributes that starts at a name so imported."""
    roots = set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = [*filter(None, (getattr(node, "module", None) or "").split(".")), *alias.name.split(".")]
                if path[0] == "torch":
                    roots.add(alias.asname or alias.name.partition(".")[0])
                    yield node, path
    for node in nodes:
        inner = node
        while isinstance(inner, ast.Attribute):
            inner = inner.value
        if inner is not node and isinstance(inner, ast.Name) and inner.id in roots:
            yield node, [node.attr]


def private_names(nodes):
    """Private attributes of anything but `self`, and strings that could name one."""
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self" and is_private(node.attr):
            yield node, node.attr
        elif isinstance(node, ast.Constant) and re.match(r"(torch\.)?_[a-zA-Z]", str(node.value)):
            yield node, node.value


def trespasses(source, reserved):
    nodes = list(ast.walk(ast.parse(source)))
    found = {(node.lineno, name) for node, path in torch_paths(nodes) for name in path if is_private(name)}
    found |= {(node.lineno, name) for node, name in private_names(nodes) if name in reserved or name[0] != "_"}
    return sorted(found)


@pytest.fixture(scope="module")
def reserved():
    return KNOWN | {name for _, name in private_names(ast.walk(ast.parse(HOME.read_text())))}


def test_only_one_file_uses_it(reserved):
    found = [
        f"{path.relative_to(PACKAGE)}:{line} {name}"
        for path in sorted(set(PACKAGE.rglob("*.py")) - {HOME})
        for line, name in trespasses(path.read_text(), reserved)
    ]
    assert not found, f"Move these to {HOME.name}: {found}"


@pytest.mark.parametrize(
    "source",
    [
        "import torch; torch._never_seen(x)",
        "import torch._never_seen",
        "import torch.distributed as dist; dist.distributed_c10d._never_seen.count",
        "from torch import nn; nn.modules.conv._NeverSeen",
        "from torch.utils._never_seen import name",
        "from torch.nn.modules.conv import _NeverSeen",
        "importlib.import_module('torch._never_seen')",
        "tensor.grad._version",
        "getattr(module, '_parameters')",
        "scaler._growth_tracker",
    ],
)
def test_each_way_in_is_seen(source, reserved):
    assert trespasses(source, reserved)


def test_public_and_own_names_pass(reserved):
    assert not trespasses("import torch; torch.__version__; self._base; result._log; row._replace(a=1)", reserved)


def test_every_operator_of_c10d_that_returns_work_is_staged():
    staged = set(torch_private.transfers())
    assert {"allreduce_", "send", "recv_", "_allgather_base_"} <= staged and "monitored_barrier_" not in staged
    assert ("gather_into_tensor_" in staged) == hasattr(torch.ops.c10d, "gather_into_tensor_")
