"""Serialization of dataclasses of arrays as .npz files, which contain no pickles and need only numpy to read.

The key of a nested field is its dotted path, such as `performance.pose`.
"""

from __future__ import annotations

import dataclasses
import hashlib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gswap_core.utils.array_reader import wrap_read_errors
from gswap_core.utils.atomic_write import DEFAULT_WRITE_CONTEXT, WriteContext, write_atomically
from gswap_core.utils.stored_keys import get_stored_fields


def save_record(path: Path, record: Any, write_context: WriteContext = DEFAULT_WRITE_CONTEXT) -> None:
    """Write the dataclass `record` atomically to `path` as a compressed .npz file."""
    with write_atomically(path, write_context) as temporary_path:
        np.savez_compressed(temporary_path, **_flatten_record(record, ""))


def load_record[Record](path: Path, record_type: type[Record]) -> Record:
    """Load a `record_type` dataclass from the .npz file at `path`. Raise UserError if the file is invalid."""
    with wrap_read_errors(path), path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
        return _deserialize_value(record_type, arrays, "")


def hash_record(record: Any) -> str:
    """Return the SHA-256 hex digest of the keys, dtypes, shapes and values of the arrays in `record`."""
    digest = hashlib.sha256()
    for key, array in _flatten_record(record, "").items():
        digest.update(f"{key}{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def are_records_close(first: Any, second: Any, tolerance: float) -> bool:
    """Return whether two numeric records of one type have equal shapes, and values that agree within `tolerance`.

    Floating-point values may also differ by numpy's default relative tolerance. Integers must be equal.
    """
    array_pairs = zip(_flatten_record(first, "").values(), _flatten_record(second, "").values(), strict=True)
    return all(
        a.shape == b.shape and (np.allclose(a, b, atol=tolerance) if a.dtype.kind == "f" else np.array_equal(a, b))
        for a, b in array_pairs
    )


def record_to_json(value: Any) -> Any:
    """Return `value` with each dataclass in it replaced by a dictionary of its stored keys."""
    if dataclasses.is_dataclass(value):
        stored_fields = get_stored_fields(type(value))
        return {key.name: record_to_json(getattr(value, field.name)) for field, key, _ in stored_fields}
    if isinstance(value, dict):
        return {name: record_to_json(item) for name, item in value.items()}
    return value


def _flatten_record(record: Any, prefix: str) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for field, key, _ in get_stored_fields(type(record)):
        value, array_key = getattr(record, field.name), prefix + key.name
        if dataclasses.is_dataclass(value):
            arrays |= _flatten_record(value, array_key + ".")
        else:
            arrays[array_key] = value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
    return arrays


def _deserialize_value(target_type: Any, arrays: Mapping[str, np.ndarray], key: str) -> Any:
    if dataclasses.is_dataclass(target_type):
        values = {}
        for field, field_key, value_type in get_stored_fields(target_type):
            array_key = f"{key}.{field_key.name}".lstrip(".")
            if array_key in arrays or not field_key.optional:
                values[field.name] = _deserialize_value(value_type, arrays, array_key)
        return typing.cast(type, target_type)(**values)
    array = arrays[key]
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError(f"{key} contains values that are not finite")
    return torch.from_numpy(array) if target_type is torch.Tensor else target_type(array.tolist())
