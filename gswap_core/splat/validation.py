"""Validation of tensor shapes, for kernels that do no bounds checks."""

from __future__ import annotations

from torch import Tensor


def validate_shapes(**expected_shapes: tuple[Tensor | None, tuple[int, ...]]) -> None:
    """Raise `ValueError` if a tensor's shape differs from its expected shape.

    Each keyword is an argument's name. Its value is the tensor (None if omitted) and the expected shape.
    """
    for name, (tensor, shape) in expected_shapes.items():
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {list(shape)}")
