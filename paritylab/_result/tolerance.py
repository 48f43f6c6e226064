import math
import numbers
from dataclasses import dataclass

from paritylab._core import RecipeError


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """Every element must satisfy |candidate - reference| <= atol + rtol * |reference|, as in torch.allclose.

    Both must be given: a default for one would silently decide the result.
    """

    rtol: float
    atol: float

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
                raise RecipeError(f"Tolerance: {name} must be a finite number of at least 0, but got {value!r}.")
            object.__setattr__(self, name, float(value))


LEVELS = {
    "fp32": Tolerance(rtol=1e-4, atol=1e-5),
    "tf32": Tolerance(rtol=1e-2, atol=2e-3),
    "fp16": Tolerance(rtol=1e-2, atol=2e-3),
    "bf16": Tolerance(rtol=5e-2, atol=2e-2),
}
CHOICES = ("auto", "exact", *LEVELS)
LEVEL_RTOLS = tuple(sorted({level.rtol for level in LEVELS.values()}))


def checked_tolerance(tolerance: object) -> str | Tolerance:
    if isinstance(tolerance, Tolerance):
        return tolerance
    if isinstance(tolerance, str) and tolerance.lower() in CHOICES:
        return tolerance.lower()
    raise RecipeError(
        f"tolerance must be one of {', '.join(map(repr, CHOICES))} or Tolerance(rtol=, atol=), but got {tolerance!r}."
    )


def fixed_limits(tolerance: str | Tolerance) -> Tolerance | None:
    """The rtol and atol of a fixed tolerance. None for "auto"."""
    if isinstance(tolerance, Tolerance):
        return tolerance
    return Tolerance(rtol=0, atol=0) if tolerance == "exact" else LEVELS.get(tolerance)


def stored_rtols(tolerance: str | Tolerance) -> tuple[float, ...]:
    """The rtols at which a run stores the atol it needs: the levels', then the run's own."""
    return (*LEVEL_RTOLS, tolerance.rtol if isinstance(tolerance, Tolerance) else 1e-3)


def smallest_atol(tolerance: str | Tolerance) -> float:
    """A difference no larger than this passes every level, and the run's own tolerance."""
    return min(LEVELS["fp32"].atol, tolerance.atol if isinstance(tolerance, Tolerance) else math.inf)
