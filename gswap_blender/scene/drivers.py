"""Drivers with simple expressions, which Blender evaluates without Python, even when script execution is disabled.

Expressions contain only numbers and generated one-letter variable names. Names read from a shot appear only in data
paths.
"""

from __future__ import annotations

from collections.abc import Sequence
from string import ascii_letters
from typing import Any, NamedTuple

import bpy

# Blender truncates a driver expression to 255 characters, and each term has at most 15.
_MAX_TERMS_PER_DRIVER = 14


class PropertySource(NamedTuple):
    """A driver variable source: the property at `path` of the data-block `owner`."""

    owner: bpy.types.ID
    path: str


class BoneRotationSource(NamedTuple):
    """A driver variable source: the W, X, Y or Z component of a bone's local quaternion, including constraints."""

    rig: bpy.types.Object
    bone: str
    component: str


def format_custom_property_path(name: str) -> str:
    """Return the data path of the custom property `name`."""
    return f'["{bpy.utils.escape_identifier(name)}"]'


def set_driver(
    struct: Any, path: str, expression: str, index: int = -1, **inputs: PropertySource | BoneRotationSource
) -> None:
    """Set the driver of `path` on `struct` to `expression` with the variables `inputs`, replacing any existing one."""
    struct.driver_remove(path, index)
    fcurve = struct.driver_add(path, index)
    # A new driver F-curve has default keyframes or a modifier that remap its value. Remove the keyframes, because
    # values near a keyframe are snapped to it.
    fcurve.keyframe_points.clear()
    fcurve.driver.expression = expression
    for name, source in inputs.items():
        variable = fcurve.driver.variables.new()
        variable.name = name
        if isinstance(source, BoneRotationSource):
            variable.type = "TRANSFORMS"
            target = variable.targets[0]
            target.id, target.bone_target, target.transform_type = source.rig, source.bone, f"ROT_{source.component}"
            target.transform_space, target.rotation_mode = "LOCAL_SPACE", "QUATERNION"
        else:
            target = variable.targets[0]
            target.id_type = source.owner.id_type
            target.id, target.data_path = source


def build_weighted_sum(
    terms: Sequence[tuple[float, PropertySource]], scratch_bone: bpy.types.PoseBone, name_prefix: str
) -> tuple[str, dict[str, PropertySource]]:
    """Return a driver expression for the weighted sum of `terms`, and its input variables.

    The expression is empty or starts with a sign, and leaves about 40 characters for the caller to add. A sum with too
    many terms for one driver is split into partial sums, which are driven properties of `scratch_bone` with names that
    start with `name_prefix`.
    """
    while len(terms) > _MAX_TERMS_PER_DRIVER:
        partial_sums = []
        for start in range(0, len(terms), _MAX_TERMS_PER_DRIVER):
            name = f"{name_prefix} {len(terms)}.{start}"
            scratch_bone[name] = 0.0
            expression, inputs = build_weighted_sum(
                terms[start : start + _MAX_TERMS_PER_DRIVER], scratch_bone, name_prefix
            )
            path = format_custom_property_path(name)
            set_driver(scratch_bone, path, expression, -1, **inputs)
            partial_sums.append((1.0, PropertySource(scratch_bone.id_data, scratch_bone.path_from_id() + path)))
        terms = partial_sums
    named_terms = list(zip(ascii_letters, terms, strict=False))
    expression = "".join(f"{weight:+.7g}*{name}" for name, (weight, _) in named_terms)
    return expression, {name: source for name, (_, source) in named_terms}
