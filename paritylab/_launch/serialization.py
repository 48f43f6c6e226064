"""Getting recipes, as the user wrote them in a cell or a script, into the workers."""

import contextlib
import importlib.machinery
import io
import marshal
import pkgutil
import sys
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle
import torch

from paritylab._core import RecipeError
from paritylab._core.batches import KeptBatches
from paritylab._core.torch_private import untyped
from paritylab.recipe import Recipe

_destinations = [torch.device("cpu")]


@contextlib.contextmanager
def arriving_on(device: torch.device) -> Iterator[None]:
    """While it lasts, tensors that were pickled on a GPU are unpickled onto `device`, whichever GPU they left."""
    _destinations.append(device)
    try:
        yield
    finally:
        _destinations.pop()


def _arrive(saved: bytes) -> Any:
    return torch.load(io.BytesIO(saved), map_location=_destinations[-1], weights_only=False)


def _left_a_gpu(obj: Any) -> bool:
    storage = untyped(obj)  # a tensor is pickled with a TypedStorage
    return isinstance(storage, torch.UntypedStorage) and storage.device.type not in ("cpu", "meta")


def _importable(module: types.ModuleType) -> bool:
    top = module.__name__.partition(".")[0]
    return top in sys.builtin_module_names or any(
        finder.find_spec(top, None) for finder in sys.meta_path if hasattr(finder, "find_spec")
    )


class _Pickler(cloudpickle.Pickler):
    """Also sends by value the code of modules that were loaded from a path, which a worker could not import."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.by_value: list[types.ModuleType] = []
        self._seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}

    def reducer_override(self, obj: Any) -> Any:
        if _left_a_gpu(obj):
            return _arrive, obj.__reduce__()[1]
        if isinstance(obj, types.CodeType):
            return marshal.loads, (marshal.dumps(obj),)  # cloudpickle drops the file name, which tracebacks need
        if isinstance(obj, types.ModuleType) and type(obj) is not types.ModuleType and obj.__name__ in sys.modules:
            return importlib.import_module, (obj.__name__,)  # torch.backends.cudnn and its like
        name = getattr(obj, "__module__", None) if isinstance(obj, types.FunctionType | type) else None
        if name in sys.modules and type(obj).__name__ == "pybind11_type":
            # It cannot go by value, and pickle misses one that is exported under another name, as SDPBackend is.
            for alias in (alias for alias, value in vars(sys.modules[name]).items() if value is obj):
                return pkgutil.resolve_name, (f"{name}:{alias}",)
        if name in sys.modules and name not in self._seen:
            self._seen.add(name)
            module = sys.modules[name]
            from_source = str(getattr(module, "__file__", "")).endswith(tuple(importlib.machinery.SOURCE_SUFFIXES))
            if from_source and not _importable(module):
                cloudpickle.register_pickle_by_value(module)
                self.by_value.append(module)
        return super().reducer_override(obj)


def _dumps(value: Any) -> bytes:
    pickler = _Pickler(buffer := io.BytesIO())
    try:
        pickler.dump(value)
    finally:
        for module in pickler.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return buffer.getvalue()


def serialized(value: Any, side: str, fields: dict[str, Any]) -> bytes:
    """`value` pickled; on failure, the error names the one of `fields` that is to blame."""
    try:
        return _dumps(value)
    except Exception as error:
        culprit = next((name for name, field in fields.items() if not _pickles(field)), "recipe")
        raise RecipeError(
            f"The {side}'s `{culprit}` cannot be sent to a worker process: {error}. It refers to something that cannot "
            "be pickled, such as an open file, a lock or a generator. Create that inside the function."
        ) from error


def _pickles(value: Any) -> bool:
    try:
        _dumps(value)
    except Exception:
        return False
    return True


def with_repeatable_data(recipes: tuple[Recipe, ...], steps: int) -> tuple[Recipe, ...]:
    """An iterator cannot be pickled, so its batches are fetched here. Sides that share it share the list."""
    fetched = {id(r.data): r.data.first(steps) for r in recipes if isinstance(r.data, KeptBatches)}
    return tuple(r.replace(data=fetched[id(r.data)]) if id(r.data) in fetched else r for r in recipes)
