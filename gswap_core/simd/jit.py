"""numba compilation options, array conversion and multithreaded dispatch for CPU kernels."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from gswap_core.simd.vector import LANE_COUNT, load_vector, prefetch_row, store_vector
from gswap_core.utils.kernel_cache import make_kernel_decorator

# glibc retains freed memory up to twice the size of the largest freed block, if that block is under 32 MiB (see
# mallopt). Without this allocation, each pass may release its arrays to the operating system and page-fault on them
# again.
np.empty(31 * 2**20, np.uint8)

jit_kernel: Any = make_kernel_decorator(error_model="numpy")
inline_function: Any = numba.njit(  # type: ignore[call-overload]
    forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)


def to_float32_array(tensor: Tensor) -> np.ndarray:
    """Return `tensor` as a contiguous float32 array, without a copy where possible."""
    return np.ascontiguousarray(tensor.detach().numpy(), np.float32)


def to_gatherable_array(tensor: Tensor) -> np.ndarray:
    """Return `tensor` as an array for `vector.gather_rows`: float32, or float16 viewed as uint16.

    numba has no float16 type.
    """
    return tensor.contiguous().numpy().view(np.uint16) if tensor.dtype == torch.float16 else to_float32_array(tensor)


def to_index_array(tensor: Tensor, row_count: int) -> np.ndarray:
    """Return `tensor` as a contiguous int64 array of indices.

    Raise `IndexError` for an index outside `range(row_count)`, because kernels do not check bounds.
    """
    indices = np.ascontiguousarray(tensor.numpy(), np.int64)
    if indices.size and indices.view(np.uint64).max() >= row_count:
        raise IndexError(f"indices range from {indices.min()} to {indices.max()}, but row_count is {row_count}")
    return indices


def allocate_float32(*shape: int) -> np.ndarray:
    return np.empty(shape, np.float32)


def scale_gradient(gradient: np.ndarray, d_loss: Tensor) -> Tensor:
    """Multiply the `gradient` saved by a loss's forward pass by the upstream gradient `d_loss`, which is usually 1."""
    return torch.from_numpy(gradient if d_loss == 1 else gradient * d_loss.item())


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the thread pool for `process_id`. Each process has its own, because a fork does not copy threads."""
    return ThreadPoolExecutor(os.cpu_count(), "splat")


def run_in_parallel(function: Callable[..., None], item_count: int, chunk_size: int, *arguments: Any) -> None:
    """Call `function(start, stop, *arguments)` over `range(item_count)` in chunks of `chunk_size`.

    The chunks are distributed over at most `torch.get_num_threads()` threads.
    """
    thread_count = min(torch.get_num_threads(), item_count // chunk_size)
    if thread_count <= 1:
        function(0, item_count, *arguments)
        return
    chunk_starts = iter(range(0, item_count, chunk_size))

    def process_chunks() -> None:
        for start in chunk_starts:
            function(start, min(start + chunk_size, item_count), *arguments)

    futures = [_get_thread_pool(os.getpid()).submit(process_chunks) for _ in range(thread_count - 1)]
    process_chunks()
    for future in futures:
        # Under load, all chunks may be finished before a pool thread starts its task.
        if not future.cancel():
            future.result()


@jit_kernel
def scatter_add_rows(rows: np.ndarray, output_indices: np.ndarray, output_count: int) -> np.ndarray:
    """Sum `rows` into `output_count` output rows, selected by `output_indices`.

    The summation order is fixed, so the result does not depend on the thread count.
    """
    sums = np.zeros((output_count, rows.shape[1]), np.float32)
    vectorized_column_count = rows.shape[1] // LANE_COUNT * LANE_COUNT
    for row in range(len(rows)):
        output_index = np.uint64(output_indices[row])
        for column in range(0, vectorized_column_count, LANE_COUNT):
            partial_sum = load_vector(sums, output_index, column, 1) + load_vector(rows, row, column, 1)
            store_vector(sums, output_index, column, partial_sum)
        for column in range(vectorized_column_count, rows.shape[1]):
            sums[output_index, column] += rows[row, column]
        prefetch_row(sums, output_indices[min(row + 16, len(rows) - 1)])
    return sums
