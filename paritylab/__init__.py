"""Find out whether a wrapped PyTorch run differs from its reference by rounding or by a bug."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paritylab._public import *  # noqa: F403

# A watched job starts its hooks once torch is imported. That must not happen halfway through one of our own modules.
importlib.import_module("torch")


def __getattr__(name: str) -> Any:
    """The public names are loaded on first use, so that a watched job imports only what `_instrument` needs."""
    if name in ("engines", "examples", "recipe", "script"):
        return importlib.import_module(f"paritylab.{name}")
    if name.startswith("_") and name not in ("__all__", "__version__"):
        raise AttributeError(f"module 'paritylab' has no attribute {name!r}")
    public = importlib.import_module("paritylab._public")
    globals().update({each: getattr(public, each) for each in (*public.__all__, "__all__")})
    if name not in globals():
        raise AttributeError(f"module 'paritylab' has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return __getattr__("__all__")


def load_ipython_extension(shell: Any) -> None:
    from paritylab._notebook.magics import ParityMagics

    shell.register_magics(ParityMagics)
