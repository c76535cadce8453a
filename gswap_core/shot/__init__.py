"""The shot directory, which stores the manifest and the results of each step for one shot."""

from gswap_core.shot.manifest import hash_inputs
from gswap_core.shot.store import Shot, open_shot

__all__ = ["Shot", "hash_inputs", "open_shot"]
