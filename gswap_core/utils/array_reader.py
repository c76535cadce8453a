"""Validated access to named arrays in third-party files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gswap_core.errors import UserError


class ArrayReader:
    """A mapping of named arrays from the file `path`. A missing or invalid entry raises UserError."""

    def __init__(self, path: Path, content: Any) -> None:
        if not isinstance(content, Mapping):
            raise UserError(f"{path}: contains no named arrays")
        self.path = path
        self._content = content

    def __contains__(self, key: str) -> bool:
        return key in self._content

    def get_raw_value(self, key: str) -> Any:
        """Return the entry `key` without validating its value."""
        if key not in self:
            raise UserError(f"{self.path}: `{key}` is missing")
        with wrap_read_errors(self.path):
            return self._content[key]

    def get_group(self, key: str) -> ArrayReader:
        """Return a reader for the nested mapping stored under `key`."""
        return ArrayReader(self.path, self.get_raw_value(key))

    def read_floats(self, key: str, *shape: int) -> Tensor:
        """Return the array `key` as a float32 tensor of `shape`, in which -1 matches any length.

        Leading axes of length 1 are added or removed as needed.
        """
        return torch.from_numpy(self._read_numeric_array(key, shape).astype(np.float32, order="C"))

    def read_indices(self, key: str, *shape: int, upper_bound: int) -> Tensor:
        """Return the array `key` as an int64 tensor of `shape`, with all values in [0, `upper_bound`)."""
        values = self._read_numeric_array(key, shape)
        if values.min() < 0 or values.max() >= upper_bound or (values % 1).any():
            raise UserError(f"{self.path}: `{key}` must contain integers from 0 to {upper_bound - 1}")
        return torch.from_numpy(values.astype(np.int64, order="C"))

    def _read_numeric_array(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        with wrap_read_errors(self.path):
            stored_array = np.asarray(self.get_raw_value(key))
        if stored_array.dtype.kind not in "fiu" or not stored_array.size or not (np.abs(stored_array) < 1e30).all():
            raise UserError(f"{self.path}: `{key}` must contain finite numbers")
        values = stored_array.reshape((1,) * (len(shape) - stored_array.ndim) + stored_array.shape)
        while values.ndim > len(shape) and len(values) == 1:
            values = values[0, ...]
        if values.ndim != len(shape) or any(
            expected_length not in (-1, length) for expected_length, length in zip(shape, values.shape, strict=True)
        ):
            raise UserError(
                f"{self.path}: `{key}` has shape {stored_array.shape}, not {str(shape).replace('-1', 'any')}"
            )
        return values


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception raised in the block to a UserError that names `path`.

    The handler is broad because zipfile, json and numpy's header parser raise many exception types on corrupt input.
    """
    try:
        yield
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror or error})") from error
    except Exception as error:
        raise UserError(f"{path}: truncated or damaged ({' '.join(str(error).split())[:120]})") from error


@contextmanager
def open_arrays(path: Path) -> Iterator[ArrayReader]:
    """Open an .npz file, whose arrays are loaded on access, or an .npy file, whose array gets the key `array`."""
    with wrap_read_errors(path):
        file = path.open("rb")
    with file:
        with wrap_read_errors(path):
            content = np.load(file, allow_pickle=False)
        yield ArrayReader(path, {"array": content} if isinstance(content, np.ndarray) else content)
