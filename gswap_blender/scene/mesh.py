"""The head mesh: UVs, skin weights, and driven shape keys for expressions and pose correctives."""

from __future__ import annotations

import bpy
import numpy as np

from ..shot import JOINT_NAMES, Shot
from .armature import SCRATCH_BONE_NAME
from .axes import to_blender_axes
from .controls import get_control_source, get_strength_inputs
from .drivers import BoneRotationSource, PropertySource, build_weighted_sum, set_driver
from .fcurves import get_track_source

# Blender clamps a shape key's value to its slider range, whose largest allowed magnitude is 10.
_SLIDER_LIMIT = 10
# The custom property that identifies a head mesh. USD export and import preserve it.
HEAD_MARKER_PROPERTY = "gaussianswap_head"
# Driver expressions for the entries of R - I in row-major order, in terms of the quaternion of the rotation R.
_POSE_FEATURES = {
    "xx": "-2*(Y*Y+Z*Z)",
    "xy": "2*(X*Y-W*Z)",
    "xz": "2*(X*Z+W*Y)",
    "yx": "2*(X*Y+W*Z)",
    "yy": "-2*(X*X+Z*Z)",
    "yz": "2*(Y*Z-W*X)",
    "zx": "2*(X*Z-W*Y)",
    "zy": "2*(Y*Z+W*X)",
    "zz": "-2*(X*X+Y*Y)",
}


def create_mesh(name: str, shot: Shot) -> bpy.types.Mesh:
    mesh = bpy.data.meshes.new(name)
    mesh.from_pydata(to_blender_axes(shot.neutral_vertices).tolist(), [], shot.head.faces.tolist(), shade_flat=False)
    mesh.uv_layers.new(name="UVMap").uv.foreach_set("vector", shot.head.uvs.astype(np.float32).ravel())
    mesh[HEAD_MARKER_PROPERTY] = True
    return mesh


def has_same_topology(mesh: bpy.types.Mesh, shot: Shot) -> bool:
    loop_vertex_indices = np.empty(len(mesh.loops), np.int32)
    mesh.loops.foreach_get("vertex_index", loop_vertex_indices)
    has_same_vertex_count = len(mesh.vertices) == len(shot.neutral_vertices)
    return has_same_vertex_count and np.array_equal(loop_vertex_indices, shot.head.faces.ravel())


def apply_skin_weights(head: bpy.types.Object, rig: bpy.types.Object, shot: Shot) -> None:
    for joint, weights in zip(JOINT_NAMES, shot.head.skin_weights.T, strict=True):
        vertex_group = head.vertex_groups.get(joint) or head.vertex_groups.new(name=joint)
        vertex_group.remove(range(len(weights)))
        for vertex_index in np.flatnonzero(weights > 0).tolist():
            vertex_group.add((vertex_index,), weights[vertex_index], "REPLACE")
    (head.modifiers.get("Armature") or head.modifiers.new("Armature", "ARMATURE")).object = rig


def compute_shape_key_units(shot: Shot) -> np.ndarray:
    """Return the expression coefficient that a value of 1 represents for each shape key, shape [E].

    The unit is 1, unless the coefficient's range exceeds the slider limit.
    """
    max_magnitude = np.abs(shot.track.expression).max(0) + np.abs(shot.head.expression_limits).max(1)
    return np.ceil(max_magnitude / _SLIDER_LIMIT).clip(min=1)


def update_shape_keys(
    head: bpy.types.Object, rig: bpy.types.Object, track_object: bpy.types.Object, shot: Shot
) -> list[tuple[float, PropertySource]]:
    """Create or update the driven expression and corrective shape keys of `head`.

    Returns a (unit, driver source of the shape key's value) pair for each expression.
    """
    neutral_vertices = to_blender_axes(shot.neutral_vertices).astype(np.float32)
    _set_basis(head, neutral_vertices)
    shape_keys, expression_keys = head.data.shape_keys, []

    def set_shape_key(name: str, offsets: np.ndarray) -> bpy.types.ShapeKey:
        key_block = shape_keys.key_blocks.get(name) or head.shape_key_add(name=name, from_mix=False)
        widen_slider_range(key_block)
        key_block.points.foreach_set("co", (neutral_vertices + to_blender_axes(offsets)).astype(np.float32).ravel())
        return key_block

    named_controls = [get_control_source(rig, name) for name in shot.head.control_names.tolist()]
    units = compute_shape_key_units(shot)
    for index, (name, unit) in enumerate(zip(shot.head.expression_names.tolist(), units, strict=True)):
        key_block = set_shape_key(name, shot.expression_basis[..., index] * unit)
        control_weights = shot.head.control_weights[:, index].tolist()
        terms = [(weight, source) for weight, source in zip(control_weights, named_controls, strict=True) if weight]
        control_sum, inputs = build_weighted_sum(terms, rig.pose.bones[SCRATCH_BONE_NAME], f"expression {index}")
        inputs |= get_strength_inputs(rig, "track_face") | {
            "T": get_track_source(track_object, name),
            "C": get_control_source(rig, name),
        }
        value_expression = f"S*A*T+C{control_sum}"
        set_driver(
            key_block, "value", value_expression if unit == 1 else f"({value_expression})/{unit:g}", -1, **inputs
        )
        expression_keys.append((float(unit), PropertySource(shape_keys, key_block.path_from_id("value"))))

    features = [(joint, *feature) for joint in JOINT_NAMES[1:] for feature in _POSE_FEATURES.items()]
    corrective_offsets = np.moveaxis(shot.head.pose_basis, 2, 0)
    for (joint, matrix_entry, expression), offsets in zip(features, corrective_offsets, strict=True):
        name = f"corrective.{joint}.{matrix_entry}"
        if offsets.any() or name in shape_keys.key_blocks:
            quaternion_inputs = {
                component: BoneRotationSource(rig, joint, component) for component in "WXYZ" if component in expression
            }
            set_driver(set_shape_key(name, offsets), "value", expression, -1, **quaternion_inputs)
    return expression_keys


def widen_slider_range(key_block: bpy.types.ShapeKey) -> None:
    key_block.slider_min, key_block.slider_max = -_SLIDER_LIMIT, _SLIDER_LIMIT


def remove_shape_keys(head: bpy.types.Object, names: set[str]) -> None:
    for key_block in head.data.shape_keys.key_blocks[:] if head.data.shape_keys else []:
        if key_block.name in names:
            key_block.driver_remove("value")
            head.shape_key_remove(key_block)


def _set_basis(head: bpy.types.Object, neutral_vertices: np.ndarray) -> None:
    """Set the basis shape to `neutral_vertices`, preserving the offsets of all shape keys, including the user's."""
    mesh = head.data
    if not mesh.shape_keys:
        head.shape_key_add(name="Basis", from_mix=False)
    basis, points = np.empty(neutral_vertices.size, np.float32), np.empty(neutral_vertices.size, np.float32)
    mesh.shape_keys.reference_key.points.foreach_get("co", basis)
    for key_block in mesh.shape_keys.key_blocks:
        key_block.points.foreach_get("co", points)
        key_block.points.foreach_set("co", points - basis + neutral_vertices.ravel())
    mesh.vertices.foreach_set("co", neutral_vertices.ravel())
    mesh.update()
