"""Triton compilation decorators, input conversion and row indexing for GPU kernels."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import triton
import triton.language as tl
from torch import Tensor

# Triton evaluates annotations at compile time and accepts only Triton types.
Block: TypeAlias = tl.tensor  # noqa: UP040
"""A tensor with one value for each row, Gaussian or pixel that a Triton program processes."""
Pointer: TypeAlias = tl.tensor  # noqa: UP040

inline_function: Any = triton.jit
BLOCK_SIZE = tl.constexpr(128)


def jit_kernel(function: Callable[..., None]) -> Any:
    """Wrap `function` as a Triton kernel that is not specialized on its `int` parameters.

    Otherwise Triton recompiles it whenever a size's divisibility by 16 changes.
    """
    int_parameter_names = [
        name for name, parameter in inspect.signature(function).parameters.items() if parameter.annotation == "int"
    ]
    return triton.jit(function, do_not_specialize=int_parameter_names)


def count_programs(row_count: int) -> int:
    return triton.cdiv(row_count, BLOCK_SIZE.value)


def to_contiguous_float32(*tensors: Tensor) -> list[Tensor]:
    return [tensor.float().contiguous() for tensor in tensors]


@inline_function
def get_program_rows(row_count: int) -> tuple[Block, Block]:
    """Return this program's row indices and the mask of those below `row_count`."""
    rows = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    return rows, rows < row_count
