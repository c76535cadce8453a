"""The built-in head model, which is openly licensed and requires no registration."""

from __future__ import annotations

from gswap_core import progress
from gswap_core.head.model import HeadModel
from gswap_core.utils.cache import get_cache_directory
from gswap_core.utils.serialization import load_record, save_record

# Increment this version whenever a code change alters a generated head model, built-in or FLAME.
HEAD_CACHE_VERSION = 3


def load_builtin_head() -> HeadModel:
    """Load the built-in head from the cache. The first call builds and caches it, which takes several seconds."""
    path = get_cache_directory() / f"head-{HEAD_CACHE_VERSION}.npz"
    if not path.exists():
        from gswap_core.head.landmark_embedding import embed_landmarks, label_cavities
        from gswap_core.head.makehuman import build_head

        progress.log_message("Building the built-in head model. The result is cached.")
        save_record(path, embed_landmarks(label_cavities(build_head())))
    return load_record(path, HeadModel)
