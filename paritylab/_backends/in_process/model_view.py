from collections.abc import Iterator
from typing import Any

from torch import nn

from paritylab._state import original_name


class ModelView:
    """Calls go through the wrapper. Attributes, names and `isinstance` are those of the model inside it."""

    def __init__(self, model: nn.Module, wrapper: Any) -> None:
        vars(self).update(_model=model, _wrapper=wrapper)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)

    def __getitem__(self, index: Any) -> Any:
        return self._model[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._model)

    def __len__(self) -> int:
        return len(self._model)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return repr(self._model)

    def _owner(self) -> Any:
        # FairScale's FSDP takes the parameters out of the model and keeps them itself.
        return self._wrapper if hasattr(type(self._wrapper), "summon_full_params") else self._model

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        return self._owner().parameters(recurse)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return ((original_name(name), p) for name, p in self._owner().named_parameters(*args, **kwargs))
