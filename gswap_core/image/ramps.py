"""Transfer functions that map a range of values to 0..1. They accept numpy arrays and torch tensors."""

from __future__ import annotations

from typing import Any


def linearstep[Pixels: Any](values: Pixels, zero_at: float, one_at: float) -> Pixels:
    """Map `values` to [0, 1] with a linear ramp that is 0 at `zero_at` and 1 at `one_at`."""
    return ((values - zero_at) / (one_at - zero_at)).clip(0, 1)


def smoothstep[Pixels: Any](values: Pixels, zero_at: float, one_at: float) -> Pixels:
    """Map `values` to [0, 1] with a cubic Hermite ramp that is 0 at `zero_at` and 1 at `one_at`."""
    ramp = linearstep(values, zero_at, one_at)
    return ramp * ramp * (3 - 2 * ramp)
