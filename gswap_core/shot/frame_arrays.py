"""Arrays of one image per frame, stored as .npy files and accessed with only one image in memory at a time."""

from __future__ import annotations

import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from gswap_core.errors import UserError
from gswap_core.utils.array_reader import wrap_read_errors


def write_frame_array(path: Path, dtype: str, shape: tuple[int, ...], images: Iterable[np.ndarray]) -> None:
    """Stream `images` to an .npy file at `path` with the given `dtype` and total `shape`."""
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
        file.writelines(image.astype(dtype).tobytes() for image in images)


def open_frame_array(path: Path, frame_count: int, dimension_count: int) -> np.ndarray:
    """Memory-map the .npy file at `path`, which must have `frame_count` images and `dimension_count` axes."""
    with wrap_read_errors(path):
        images = np.lib.format.open_memmap(path, mode="r")
    if images.ndim != dimension_count or len(images) != frame_count:
        raise UserError(f"{path} does not belong to this shot")
    return images.view(_UncachedMemmap) if hasattr(mmap, "MADV_DONTNEED") else images


class _UncachedMemmap(np.memmap):
    """A memory map that releases its pages before each read, so the file does not accumulate in resident memory."""

    def __getitem__(self, index: Any) -> Any:
        if (memory_map := getattr(self, "_mmap", None)) is not None:
            memory_map.madvise(mmap.MADV_DONTNEED)
        return self.view(np.ndarray)[index]
