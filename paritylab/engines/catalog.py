"""Finding engines by name, for flags and widgets."""

import re

from paritylab._core import RecipeError
from paritylab.engines.base import DistributedEngine, Engine


def _key(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()


def engine_classes() -> dict[str, type[Engine]]:
    """Every engine that has been defined, by class name. Of two with one name, the later definition wins."""
    found: dict[str, type[Engine]] = {}
    queue = Engine.__subclasses__()
    for kind in queue:
        queue.extend(kind.__subclasses__())
        if kind is not DistributedEngine and not kind.__name__.startswith("_"):
            found[kind.__name__] = kind
    return dict(sorted(found.items(), key=lambda item: (item[0] != "Plain", item[0].lower())))


def engine_named(name: str) -> type[Engine]:
    classes = engine_classes()
    for known, kind in classes.items():
        if _key(known) == _key(name):
            return kind
    raise RecipeError(f"There is no engine {name!r}. Choose one of {', '.join(classes)}.")
