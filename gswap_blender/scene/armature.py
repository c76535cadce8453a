"""The armature: one bone for each of the five joints, with local axes equal to the core's axes.

Joint bones have no drivers, so the user can pose them. A hidden layer bone applies the track and the controls before
that pose. When expressions displace a joint by d, the layer bone translates by d and a hidden pivot bone translates by
-d after the pose, so the bone rotates about the displaced joint.
"""

from __future__ import annotations

from collections.abc import Sequence

import bpy
import numpy as np

from ..shot import JOINT_NAMES, JOINT_PARENTS, Shot
from .axes import EULER_ORDER, to_blender_axes
from .controls import JOINT_CONTROLS, get_control_source, get_strength_inputs
from .drivers import PropertySource, build_weighted_sum, set_driver
from .fcurves import compute_euler_angles, get_track_source

_BONE_LENGTHS = (0.05, 0.08, 0.03, 0.015, 0.015)
# Threshold in meters per shape key unit. The sum of 100 smaller terms is below float32 precision at scene scale.
_MIN_JOINT_DISPLACEMENT = 1e-8
# The (axis index, sign) in Blender's world space of each bone-local axis: X, Y and Z.
_WORLD_AXES = ((0, "+"), (2, "+"), (1, "-"))
# The bone whose custom properties store the partial sums of long driver expressions.
SCRATCH_BONE_NAME = "mechanism"


def get_layer_bone_name(joint: str) -> str:
    return f"layer.{joint}"


def get_pivot_bone_name(joint: str) -> str:
    return f"pivot.{joint}"


def update_bones(context: bpy.types.Context, rig: bpy.types.Object, shot: Shot) -> None:
    """Create the bones and their constraints, or move existing bones to the joint positions of `shot`."""
    armature = rig.data
    # Edit bones require edit mode, which a hidden rig cannot enter, so use a temporary object with the same armature.
    proxy_object = bpy.data.objects.new("Editing", armature)
    context.scene.collection.objects.link(proxy_object)
    context.view_layer.objects.active = proxy_object
    try:
        bpy.ops.object.mode_set(mode="EDIT")
        _update_edit_bones(armature, to_blender_axes(shot.head.joint_regressor @ shot.neutral_vertices))
        bpy.ops.object.mode_set(mode="OBJECT")
    finally:
        bpy.data.objects.remove(proxy_object)
    for joint in JOINT_NAMES:
        bone = rig.pose.bones[joint]
        # The core's head model has no scale, and only its root joint has a translation.
        bone.lock_scale, bone.lock_location = [True] * 3, [joint != JOINT_NAMES[0]] * 3
        rig.pose.bones[get_layer_bone_name(joint)].rotation_mode = EULER_ORDER
        for name, get_bone_name, mix_mode in (
            ("Layer", get_layer_bone_name, "BEFORE_FULL"),
            ("Pivot", get_pivot_bone_name, "AFTER_FULL"),
        ):
            constraint = bone.constraints.get(name) or bone.constraints.new("COPY_TRANSFORMS")
            constraint.name, constraint.mix_mode = name, mix_mode
            constraint.target, constraint.subtarget = rig, get_bone_name(joint)
            constraint.owner_space = constraint.target_space = "LOCAL"
    _clear_scratch_bone(rig)


def add_bone_drivers(
    rig: bpy.types.Object,
    track_object: bpy.types.Object,
    shot: Shot,
    expression_keys: Sequence[tuple[float, PropertySource]],
) -> None:
    """Add the rotation and location drivers of the layer and pivot bones.

    `expression_keys` has one (unit, shape key) pair per expression, where unit is the expression coefficient that a
    shape key value of 1 represents.
    """
    bones, mean_angles = rig.pose.bones, compute_euler_angles(shot.track).mean(0)
    joint_basis = np.einsum("jv,vae->jae", shot.head.joint_regressor, shot.expression_basis, dtype=float)
    for joint_index, joint in enumerate(JOINT_NAMES):
        layer_bone, pivot_bone = bones[get_layer_bone_name(joint)], bones[get_pivot_bone_name(joint)]
        strength_name, control_names = JOINT_CONTROLS[joint]
        for axis, control_name in enumerate(control_names):
            # At zero track strength, the jaw and eyes take the rest pose, and the root and neck their mean angles.
            mean_angle = mean_angles[joint_index, axis] if strength_name == "track_head" else 0
            inputs = get_strength_inputs(rig, strength_name) | {"T": get_track_source(track_object, joint, axis)}
            inputs |= {"C": get_control_source(rig, control_name)} if control_name else {}
            rotation_expression = f"S*A*(T{-mean_angle:+.7f}){mean_angle:+.7f}" if mean_angle else "S*A*T"
            set_driver(
                layer_bone, "rotation_euler", rotation_expression + ("+C" if control_name else ""), axis, **inputs
            )

            displacements = [
                (-displacement * unit, shape_key)
                for displacement, (unit, shape_key) in zip(joint_basis[joint_index, axis], expression_keys, strict=True)
            ]
            terms = [term for term in displacements if abs(term[0]) > _MIN_JOINT_DISPLACEMENT]
            expression, inputs = build_weighted_sum(terms, bones[SCRATCH_BONE_NAME], f"{joint} {axis}")
            set_driver(pivot_bone, "location", expression or "0", axis, **inputs)

            location_expression = "-P"
            inputs = {"P": PropertySource(rig, f"{pivot_bone.path_from_id()}.location[{axis}]")}
            if JOINT_PARENTS[joint_index] < 0:
                world_axis, sign = _WORLD_AXES[axis]
                location_expression += f"{sign}(S*A*T+C)"
                inputs |= get_strength_inputs(rig, strength_name)
                inputs |= {
                    "T": get_track_source(track_object, "position", world_axis),
                    "C": get_control_source(rig, f"head_{'xyz'[world_axis]}"),
                }
            set_driver(layer_bone, "location", location_expression, axis, **inputs)


def _update_edit_bones(armature: bpy.types.Armature, joint_positions: np.ndarray) -> None:
    mechanism_collection = armature.collections.get("Mechanism") or armature.collections.new("Mechanism")
    mechanism_collection.is_visible = False

    def update_bone(name: str, joint_index: int) -> bpy.types.EditBone:
        bone = armature.edit_bones.get(name) or armature.edit_bones.new(name)
        bone.head = joint_positions[joint_index]
        bone.tail = joint_positions[joint_index] + (0, 0, _BONE_LENGTHS[joint_index])
        bone.roll = 0
        bone.use_deform = name in JOINT_NAMES
        if not bone.use_deform:
            mechanism_collection.assign(bone)
        return bone

    for joint_index, (joint, parent_index) in enumerate(zip(JOINT_NAMES, JOINT_PARENTS, strict=True)):
        bone = update_bone(joint, joint_index)
        bone.parent = armature.edit_bones[JOINT_NAMES[parent_index]] if parent_index >= 0 else None
    for joint_index, joint in enumerate(JOINT_NAMES):
        update_bone(get_layer_bone_name(joint), joint_index)
        update_bone(get_pivot_bone_name(joint), joint_index)
    update_bone(SCRATCH_BONE_NAME, 0)


def _clear_scratch_bone(rig: bpy.types.Object) -> None:
    scratch_bone, drivers = rig.pose.bones[SCRATCH_BONE_NAME], rig.animation_data_create().drivers
    for fcurve in [fcurve for fcurve in drivers if fcurve.data_path.startswith(scratch_bone.path_from_id())]:
        drivers.remove(fcurve)
    scratch_bone.id_properties_clear()
