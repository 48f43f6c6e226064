"""Number formats by name."""

EPSILON = {"fp64": 2.0**-52, "fp32": 2.0**-23, "tf32": 2.0**-10, "fp16": 2.0**-10, "bf16": 2.0**-7, "fp8": 2.0**-3}
"""Each format's rounding unit. That of float8 is e4m3's."""
FP16_SMALLEST = 2.0**-24
"""The smallest positive fp16 value."""


def coarsest(*formats: str | None) -> str:
    """The format with the largest rounding unit; of equals, the first."""
    return max((name for name in formats if name), key=EPSILON.__getitem__, default="fp32")


def is_half(name: str) -> bool:
    return EPSILON[name] > EPSILON["fp32"]
