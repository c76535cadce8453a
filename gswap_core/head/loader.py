"""Loading and caching of the selected head model."""

from __future__ import annotations

import hashlib
from pathlib import Path

from gswap_core import progress
from gswap_core.errors import UserError
from gswap_core.head.builtin import HEAD_CACHE_VERSION, load_builtin_head
from gswap_core.head.model import HeadModel
from gswap_core.utils.array_reader import wrap_read_errors
from gswap_core.utils.cache import get_cache_directory
from gswap_core.utils.serialization import load_record, save_record


def load_head(path: Path | None) -> HeadModel:
    """Load a FLAME pickle or another shot's head.npz from `path`, or the built-in head if `path` is None."""
    if path is None:
        return load_builtin_head()
    if not path.is_file():
        raise UserError(f"{path}: no such file; expected a FLAME .pkl file, such as generic_model.pkl")
    return load_record(path, HeadModel) if path.suffix.lower() == ".npz" else _load_flame_head(path)


def hash_head_files(path: Path) -> str:
    """Return the SHA-256 digest of the model file at `path` and its sidecar files.

    The source files are hashed because the derived head can differ between machines by rounding errors.
    """
    from gswap_core.head.flame import find_sidecar_files

    digest = hashlib.sha256()
    for role, file_path in {"model": path, **find_sidecar_files(path)}.items():
        with wrap_read_errors(file_path), file_path.open("rb") as stream:
            digest.update(role.encode() + hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def _load_flame_head(path: Path) -> HeadModel:
    from gswap_core.head.flame import complete_flame, read_flame

    cache_path = get_cache_directory() / f"flame-{HEAD_CACHE_VERSION}-{hash_head_files(path)[:32]}.npz"
    if not cache_path.exists():
        raw_head = read_flame(path)
        progress.log_message(f"Computing the landmarks, mouth and controls of {path.name}. The result is cached.")
        save_record(cache_path, complete_flame(raw_head, path, load_builtin_head()))
    return load_record(cache_path, HeadModel)
