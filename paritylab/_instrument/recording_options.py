from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from paritylab._core.errors import RecipeError
from paritylab._core.keys import Key
from paritylab._core.options import option, validate_options


@dataclass(frozen=True, kw_only=True)
class RecordingOptions:
    steps: int | None = option(None, "Stop recording after this many optimizer steps; the job goes on", minimum=1)
    full_steps: tuple[int, ...] = option((), "Steps at which to store tensors in full, such as 6,7")
    full_names: tuple[str, ...] = option((), "Name patterns of the tensors to store in full")
    inputs: bool = option(False, "Store the inputs' values, not only digests of their rows")
    twin: bool = option(False, "Nudge the starting parameters by one rounding unit, as a floor for diff")
    twin_precision: Literal["fp32", "tf32", "bf16", "fp16"] = option("fp32", "The format whose rounding unit that is")
    overwrite: bool = option(False, "Replace a recording that is already in the folder")

    def __post_init__(self) -> None:
        validate_options(self)
        given: object = self.full_steps
        try:
            steps = given.split(",") if isinstance(given, str) else [given] if isinstance(given, int) else given
            object.__setattr__(self, "full_steps", tuple(map(int, steps)))  # type: ignore[call-overload]
        except (TypeError, ValueError):
            raise RecipeError(f"full_steps must be step numbers, such as 6,7, but got {given!r}.") from None

    def in_full(self, step: int, key: Key) -> bool:
        """Either filter alone means every name at those steps, or those names at every step."""
        if not self.full_steps and not self.full_names:
            return False
        named = any(
            fnmatchcase(key.label, name) or fnmatchcase(key.label, f"{name}.*") for name in self.full_names or "*"
        )
        return named and step in (self.full_steps or (step,))
