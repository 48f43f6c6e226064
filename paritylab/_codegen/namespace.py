"""The top level of a script that is being written: its names, imports, definitions and data files."""

import ast
import builtins
import itertools
import keyword
import os
import re
import sys
from collections.abc import Hashable
from pathlib import Path

from paritylab._codegen.layout import assembled, bracketed, double_quoted

DATA_FOLDER = "reproduce_data"
_PATH = re.compile(r"""HERE / ('/(?:[^'\\]|\\.)*'|"/(?:[^"\\]|\\.)*")""")
_LOAD = f'''def load(name, *classes):
    with torch.serialization.safe_globals(list(classes)):
        return torch.load(Path(__file__).parent / "{DATA_FOLDER}" / name, weights_only=True)'''


class Namespace:
    def __init__(self, reserved: set[str], prefix: str = "") -> None:
        """`prefix` begins the names of its data files."""
        self.reserved, self._prefix = reserved, prefix
        self.copied: list[str] = []
        self.variables: dict[str, str] = {}
        """The secrets that the script reads from its environment in place of holding them, by variable."""
        self._taken = reserved | {"load", "HERE", *vars(builtins), *keyword.kwlist}
        self.names: dict[Hashable, str] = {}
        """The top-level name of each object that the script defines or imports."""
        self.definitions: list[str] = []
        self.files: dict[str, bytes] = {}
        self.roots: list[str] = []
        self._imports: set[str] = set()
        self._members: dict[str, list[str]] = {}
        self.packages: set[str] = set()
        for module in ("sys", "torch"):
            self.imported(module)
        self._taken |= {"os", "Path", "tempfile", "dist"}

    def claim(self, thing: Hashable, wanted: str) -> str:
        options = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(2)))
        self.names[thing] = name = next(option for option in options if option not in self._taken)
        self._taken.add(name)
        return name

    def imported(self, module: str, member: str | None = None, alias: str | None = None) -> str:
        """The name under which the script has a module or one of its members."""
        wanted = alias or member or module.rpartition(".")[2]
        if (thing := (module, member, wanted)) in self.names:
            return self.names[thing]
        if thing in _OWN_IMPORTS:
            self._taken.discard(wanted)
        name = self.claim(thing, wanted)
        self.packages.add(module.partition(".")[0])
        if member:
            self._members.setdefault(module, []).append(member + f" as {name}" * (name != member))
        else:
            self._imports.add(f"import {module}" + f" as {name}" * (name != module))
        return name

    def import_submodule(self, module: str) -> None:
        self._imports.add(f"import {module}")

    def add_file(self, wanted: str, content: bytes) -> str:
        self.imported("pathlib", "Path")
        wanted = self._prefix + wanted
        options = itertools.chain([f"{wanted}.pt"], (f"{wanted}_{number}.pt" for number in itertools.count(2)))
        return next(name for name in options if self.files.setdefault(name, content) is content)

    def path(self, absolute: str) -> str:
        """An expression for a path. `source` makes it relative to the script, which is passed around."""
        self.imported("pathlib", "Path")
        return f"str(HERE / {absolute!r})"

    def finished(self) -> "Namespace":
        """A copy that refers to none of the user's objects, and so can be sent to another process."""
        plain = Namespace(self.reserved)
        plain.take_imports_and_files(self)
        plain.definitions, plain.copied = self.definitions, self.copied
        return plain

    def take_imports_and_files(self, other: "Namespace") -> None:
        self._imports |= other._imports
        for module, members in other._members.items():
            self._members[module] = list(dict.fromkeys([*self._members.get(module, ()), *members]))
        self.packages |= other.packages
        self.files |= other.files
        self.variables |= other.variables

    def source(self, docstring: str, body: list[str], folder: Path, directory: str | None = None) -> str:
        """The script as it must be in `folder`. `directory` is where the user's code expects to run."""
        setup = [f"sys.path.insert(0, {self.path(root)})" for root in reversed(dict.fromkeys(self.roots))]
        setup += [f"{self.imported('os')}.chdir({self.path(directory)})"] if directory else []
        if any(_PATH.search(each) for each in (*setup, *self.definitions, *body)):
            setup.insert(0, "HERE = Path(__file__).resolve().parent")
        lines = sorted(self._imports)
        for module, members in sorted(self._members.items()):
            listed = bracketed(f"from {module} import (", sorted({*members}))
            lines.append(listed if "\n" in listed else f"from {module} import {', '.join(sorted({*members}))}")
        standard = [line for line in lines if line.split()[1].partition(".")[0] in sys.stdlib_module_names]
        groups = [[docstring], standard, setup, [line for line in lines if line not in standard]]
        head = "\n\n".join("\n".join(group) for group in groups if group)
        rest = assembled([*[_LOAD] * bool(self.files), *self.definitions, *body])
        whole = head + "\n" * (3 if rest.startswith(("def ", "class ", "@")) else 2) + rest + "\n"
        relative = lambda found: f"HERE / {os.path.relpath(ast.literal_eval(found[1]), folder.resolve())!r}"
        return double_quoted(_PATH.sub(relative, whole))


_OWN_IMPORTS: set[tuple[str, str | None, str]] = {("os", None, "os"), ("tempfile", None, "tempfile")}
_OWN_IMPORTS |= {("pathlib", "Path", "Path"), ("torch.distributed", None, "dist")}
"""The script's fixed parts use these names, so nothing else may take them."""
