"""The location of the per-user cache."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs


def get_cache_directory() -> Path:
    """Return the directory for downloads and derived files. It may not exist yet."""
    return Path(os.environ.get("GSWAP_CACHE") or platformdirs.user_cache_dir("gaussianswap")).expanduser()
