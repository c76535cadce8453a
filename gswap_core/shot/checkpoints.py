"""Storage of training checkpoints in the shot directory while a step is incomplete."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch

from gswap_core import __version__
from gswap_core.errors import UserError
from gswap_core.shot.manifest import hash_inputs
from gswap_core.shot.schema import Step
from gswap_core.shot.store import Shot
from gswap_core.utils.array_reader import wrap_read_errors
from gswap_core.utils.atomic_write import write_atomically
from gswap_core.utils.training_loop import CheckpointState, CheckpointStore

CHECKPOINT_INTERVAL_SECONDS = 15.0
_MAX_SAVE_TIME_FRACTION = 0.01


@contextmanager
def open_checkpoint_store(shot: Shot, step: Step, cache_key: str) -> Iterator[CheckpointStore]:
    """Yield a store that shares its checkpoints with earlier runs of `step` that had the same `cache_key`.

    All checkpoints of `step` are deleted when the block succeeds.
    """
    prefix = f"checkpoint.{step}."
    yield _FileCheckpointStore(shot.directory, prefix + hash_inputs(cache_key, __version__)[:16])
    for file in shot.directory.glob(f"{prefix}*.npz"):
        file.unlink()


class _FileCheckpointStore:
    def __init__(self, directory: Path, stem: str) -> None:
        self._directory, self._stem = directory, stem
        self._next_save_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS

    def load_state(self, checkpoint_id: str) -> CheckpointState | None:
        """Return the saved state, or None if it is missing or corrupt, in which case training restarts."""
        path = self._get_checkpoint_path(checkpoint_id)
        with suppress(UserError), wrap_read_errors(path), path.open("rb") as file, np.load(file) as arrays:
            return {key: torch.from_numpy(values) for key, values in arrays.items()}
        return None

    def is_save_due(self) -> bool:
        return time.monotonic() >= self._next_save_time

    def save_state(self, checkpoint_id: str, state: CheckpointState) -> None:
        start_time = time.monotonic()
        arrays: dict = {key: values.detach().cpu().numpy() for key, values in state.items()}
        with write_atomically(self._get_checkpoint_path(checkpoint_id)) as temporary_path:
            np.savez(temporary_path, **arrays)
        self._next_save_time = start_time + max(
            CHECKPOINT_INTERVAL_SECONDS, (time.monotonic() - start_time) / _MAX_SAVE_TIME_FRACTION
        )

    def _get_checkpoint_path(self, checkpoint_id: str) -> Path:
        return self._directory / f"{self._stem}.{checkpoint_id}.npz"
