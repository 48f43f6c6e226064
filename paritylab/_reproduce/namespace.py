"""The top level of a script that is being written: its names, imports, definitions and data files."""

import builtins
import itertools
import keyword
import sys
from collections.abc import Hashable

from paritylab._reproduce.layout import assembled, bracketed, double_quoted

DATA_FOLDER = "reproduce_data"
_LOAD = f'''def load(name, *classes):
    with torch.serialization.safe_globals(list(classes)):
        return torch.load(Path(__file__).parent / "{DATA_FOLDER}" / name, weights_only=True)'''


class Namespace:
    def __init__(self, reserved: set[str]) -> None:
        self.reserved = reserved
        self._taken = reserved | {"load", *vars(builtins), *keyword.kwlist}
        self.names: dict[Hashable, str] = {}
        """The top-level name of each object that the script defines or imports."""
        self.definitions: list[str] = []
        self.files: dict[str, bytes] = {}
        self.roots: list[str] = []
        self._modules: set[str] = set()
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
            self._modules.add(f"import {module}" + f" as {name}" * (name != module))
        return name

    def import_submodule(self, module: str) -> None:
        self._modules.add(f"import {module}")

    def add_file(self, wanted: str, content: bytes) -> str:
        self.imported("pathlib", "Path")
        options = itertools.chain([f"{wanted}.pt"], (f"{wanted}_{number}.pt" for number in itertools.count(2)))
        return next(name for name in options if self.files.setdefault(name, content) is content)

    def source(self, docstring: str, body: list[str], directory: str | None = None) -> str:
        """`directory` is where the user's code expects to run."""
        setup = [f"sys.path.insert(0, {root!r})" for root in reversed(dict.fromkeys(self.roots))]
        setup += [f"{self.imported('os')}.chdir({directory!r})"] if directory else []
        lines = sorted(self._modules)
        for module, members in sorted(self._members.items()):
            listed = bracketed(f"from {module} import (", sorted(members))
            lines.append(listed if "\n" in listed else f"from {module} import {', '.join(sorted(members))}")
        standard = [line for line in lines if line.split()[1].partition(".")[0] in sys.stdlib_module_names]
        groups = [[docstring], standard, setup, [line for line in lines if line not in standard]]
        head = "\n\n".join("\n".join(group) for group in groups if group)
        rest = assembled([*[_LOAD] * bool(self.files), *self.definitions, *body])
        return double_quoted(head + "\n" * (3 if rest.startswith(("def ", "class ", "@")) else 2) + rest + "\n")


_OWN_IMPORTS: set[tuple[str, str | None, str]] = {("os", None, "os"), ("tempfile", None, "tempfile")}
_OWN_IMPORTS |= {("pathlib", "Path", "Path"), ("torch.distributed", None, "dist")}
"""The script's fixed parts use these names, so nothing else may take them."""
