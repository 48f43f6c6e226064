"""The names that a run has changed. Every change is plain data, so that other supervisors can repeat it."""

import os

from .journal import Change
from .mounts import is_within

REPLACE, DETACH, TOUCH, MOVE, ADD = "replace", "detach", "touch", "move", "add"


class Node:
    """A name that the job has changed, or a folder above one."""

    def __init__(self, source: str | None) -> None:
        self.source = source
        """The user's file or folder that shows here. None if the job has replaced or removed it."""
        self.children: dict[str, Node] = {}
        self.modified = 0
        """Of a folder: when the job last changed its entries, in nanoseconds."""
        self.mode: int | None = None
        """Of one of the user's folders: the permissions that the job has given it."""

    @property
    def shows_users_files(self) -> bool:
        return self.source is not None or any(child.shows_users_files for child in self.children.values())


class Tree:
    def __init__(self) -> None:
        self._top = Node("")
        self._added: set[str] = set()
        """What this run has added to the caches."""
        self.moved: dict[str, str] = {}
        """The seen path of each of the user's files and folders that the job has renamed."""

    def find(self, seen: str) -> tuple[Node, list[str]]:
        """The deepest node on the way, and the names that remain below it."""
        node, names = self._top, seen.split("/")[1:] if seen != "/" else []
        for depth, name in enumerate(names):
            if name not in node.children:
                return node, names[depth:]
            node = node.children[name]
        return node, []

    def node(self, seen: str) -> Node:
        node, names = self.find(seen)
        for name in names:
            node = node.children.setdefault(name, Node(None if node.source is None else f"{node.source}/{name}"))
        return node

    def show(self, seen: str, real: str | None) -> None:
        """Before the job starts: put another file or folder, or nothing, in the place of the user's."""
        node, names = self.find(seen)
        if real or (node.source is not None and not (names and node.source in self.moved)):
            self._put(seen, Node(real))
        if real:
            self.moved[real] = seen

    def was_added(self, seen: str) -> bool:
        while seen and seen not in self._added:
            seen = seen.rpartition("/")[0]
        return bool(seen)

    def _put(self, seen: str, node: Node) -> Node:
        """Returns the node that was there."""
        before, (folder, name) = self.node(seen), os.path.split(seen)
        self.node(folder).children[name] = node
        return before

    def apply(self, change: Change) -> None:
        kind, seen, *more = change
        if kind == REPLACE:
            self.node(seen).source = None
        elif kind == DETACH:
            self._put(seen, Node(None))
        elif kind == TOUCH:
            node = self.node(seen)
            node.modified, node.mode = more[0], node.mode if more[1] is None else more[1]
        elif kind == ADD:
            self._added.add(seen)
        else:
            self._move(seen, *more)

    def _move(self, old: str, new: str) -> None:
        self._put(new, node := self._put(old, Node(None)))
        for real, seen in self.moved.items():
            if is_within(seen, old):
                self.moved[real] = new + seen[len(old) :]
        if node.source:
            self.moved[node.source] = new
