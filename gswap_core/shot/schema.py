"""The schema of shot directories and animation files: format version, file names, array keys and shapes.

`build.py` copies this file into the Blender extension, so it must run on Blender's Python 3.13 and import only the
standard library and numpy.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

FORMAT_VERSION = 1
MANIFEST_FILE = "shot.json"

Step = Literal["footage", "track", "occluders", "avatar", "swapped"]
# The steps are in dependency order: each depends on all earlier ones. The `occluders` step is optional.
STEP_FILES: dict[Step, tuple[str, ...]] = {
    "footage": ("sightings.npz", "crops.npy"),
    "track": ("head.npz", "track.npz"),
    "occluders": ("occluders.npy",),
    "avatar": ("avatar.npz",),
    "swapped": ("swapped.npz",),
}


@dataclass(frozen=True)
class ArraySpec:
    """The constraints on one array of an .npz file."""

    shape: tuple[int | str, ...]
    """A letter is a symbolic dimension, whose size is equal in all arrays that are validated together.

    They count frames (T), landmarks (L), vertices (V), triangles (F), expressions (E), controls (C) and Gaussians (N).
    """
    index_dimension: str | None = None
    """The symbolic dimension that the values index, if they are indices."""
    is_increasing: bool = False
    is_positive: bool = False


Layout = Mapping[str, ArraySpec]
"""The constraints on the arrays of an .npz file, by stored key. The file may have other arrays too."""

_NONEMPTY_DIMENSIONS = ("T", "F", "N")
_JOINT_COUNT = 5

LANDMARK_TRACK_LAYOUT: Layout = {
    "numbers": ArraySpec(("T",)),
    "landmarks": ArraySpec(("T", "L", 3)),
    "windows": ArraySpec(("T", 3)),
    "takes": ArraySpec(("T",)),
}
HEAD_LAYOUT: Layout = {
    "template": ArraySpec(("V", 3)),
    "faces": ArraySpec(("F", 3), index_dimension="V"),
    "uvs": ArraySpec(("F", 3, 2)),
    "expression_names": ArraySpec(("E",)),
    "expression_basis": ArraySpec(("V", 3, "E")),
    "expression_limits": ArraySpec(("E", 2)),
    "control_names": ArraySpec(("C",)),
    "control_weights": ArraySpec(("C", "E")),
    "pose_basis": ArraySpec(("V", 3, 9 * (_JOINT_COUNT - 1))),
    "joint_regressor": ArraySpec((_JOINT_COUNT, "V")),
    "skin_weights": ArraySpec(("V", _JOINT_COUNT)),
}
_PERFORMANCE_LAYOUT: Layout = {
    "numbers": ArraySpec(("T",), is_increasing=True),
    "performance.expression": ArraySpec(("T", "E")),
    "performance.pose": ArraySpec(("T", _JOINT_COUNT, 3)),
    "performance.translation": ArraySpec(("T", 3)),
}
TRACK_LAYOUT: Layout = {
    **_PERFORMANCE_LAYOUT,
    "neutral": ArraySpec(("V", 3)),
    "camera.camera_from_world": ArraySpec((4, 4)),
    "camera.focal_px": ArraySpec(()),
    "camera.centre_px": ArraySpec((2,)),
    "camera.width": ArraySpec(()),
    "camera.height": ArraySpec(()),
}
AVATAR_LAYOUT: Layout = {
    "gaussians.triangles": ArraySpec(("N",), index_dimension="F"),
    "gaussians.means": ArraySpec(("N", 3)),
    "gaussians.quats": ArraySpec(("N", 4)),
    "gaussians.log_scales": ArraySpec(("N", 3)),
    "gaussians.opacity_logits": ArraySpec(("N",)),
    "gaussians.sh": ArraySpec(("N", 4, 3)),
    "face": ArraySpec(("N",)),
    "neutral": ArraySpec(("V", 3)),
    "expression_basis": ArraySpec(("V", 3, "E")),
}
ANIMATION_LAYOUT: Layout = {
    **_PERFORMANCE_LAYOUT,
    "camera_from_world": ArraySpec(("T", 4, 4)),
    "focal_px": ArraySpec(("T",), is_positive=True),
    "centre_px": ArraySpec(("T", 2)),
}


def validate_arrays(arrays: Mapping[str, np.ndarray], layout: Layout, dimension_sizes: dict[str, int]) -> None:
    """Raise ValueError, naming the key, if one of `arrays` violates `layout` or has non-finite values.

    A symbolic dimension that is not in `dimension_sizes` is added to it, with the size of its first occurrence.
    """
    for key, spec in layout.items():
        array = arrays[key]
        _validate_shape(key, array.shape, spec.shape, dimension_sizes)
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ValueError(f"{key} has values that are not finite")
        if spec.index_dimension:
            upper_bound = dimension_sizes[spec.index_dimension]
            if array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= upper_bound:
                raise ValueError(f"{key} must be integer indices from 0 to {upper_bound - 1}")
        if spec.is_increasing and (array.dtype.kind not in "iuf" or (array[1:] <= array[:-1]).any()):
            raise ValueError(f"{key} must be strictly increasing")
        if spec.is_positive and (array <= 0).any():
            raise ValueError(f"{key} must be positive")


def _validate_shape(
    key: str, shape: tuple[int, ...], symbolic_shape: tuple[int | str, ...], dimension_sizes: dict[str, int]
) -> None:
    for dimension, size in zip(symbolic_shape, shape, strict=False):
        if dimension in _NONEMPTY_DIMENSIONS and not size:
            raise ValueError(f"{key} is empty")
        if isinstance(dimension, str):
            dimension_sizes.setdefault(dimension, size)
    expected_shape = [dimension_sizes.get(size, size) if isinstance(size, str) else size for size in symbolic_shape]
    if list(shape) != expected_shape:
        raise ValueError(f"{key} has shape {list(shape)}, expected [{', '.join(map(str, expected_shape))}]")
