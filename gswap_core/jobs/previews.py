"""Periodic saving of training renders as a preview image."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from gswap_core import progress
from gswap_core.errors import UserError
from gswap_core.image.color import linear_to_srgb8
from gswap_core.plate import write_png

_PREVIEW_INTERVAL_SECONDS = 2.0
_BACKGROUND_LEVEL = 0.05


def make_preview_callback(path: Path, tags: Mapping[str, str] = {}) -> Callable[[Tensor], None]:
    """Return a callback that saves training renders to `path`, with metadata `tags`, at a limited rate."""
    next_save_time = 0.0

    def save_preview(render: Tensor) -> None:
        nonlocal next_save_time
        if time.monotonic() >= next_save_time:
            color, alpha = render.detach().cpu().split([3, 1], 2)
            # On Windows, a viewer that has the file open blocks the write. That error must not stop training.
            with suppress(UserError):
                write_png(path, linear_to_srgb8((color + (1 - alpha) * _BACKGROUND_LEVEL).numpy()), tags)
                progress.report_preview_path(path)
            next_save_time = time.monotonic() + _PREVIEW_INTERVAL_SECONDS

    return save_preview
