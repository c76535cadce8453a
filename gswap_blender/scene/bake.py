"""Bakes the scene's animation to the core's `Animation` format.

Values are read from the evaluated bones, shape keys and camera, so they include NLA strips, constraints and parenting.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import bpy
import numpy as np
from mathutils import Matrix

from ..errors import UserError
from ..shot import JOINT_NAMES, JOINT_PARENTS, Shot
from .armature import get_pivot_bone_name
from .axes import BLENDER_FROM_CORE, OPENCV_FROM_CAMERA
from .camera import compute_intrinsics
from .fcurves import FACE_FOUND_PROPERTY
from .importer import list_rigs


def save_animation(
    path: Path, context: bpy.types.Context, rig: bpy.types.Object, shot: Shot, frame_numbers: Sequence[int]
) -> None:
    """Bake the performance of `rig` and the camera at `frame_numbers` to the .npz file `path`."""
    if rig.gswap.track_digest != shot.track.digest:
        raise UserError(f"{shot.directory} has been tracked again since it was imported; import it again")
    if not rig.gswap.head or not rig.gswap.camera:
        raise UserError(f"{rig.name} has no head or camera object; import the shot again")
    samples = _evaluate_frames(
        context,
        frame_numbers,
        lambda depsgraph: _sample_frame(depsgraph, rig, _select_camera(context.scene, rig), shot),
    )
    arrays = {key: np.array([sample[key] for sample in samples], np.float32) for key in samples[0]}
    with path.open("wb") as file:
        np.savez(file, allow_pickle=False, numbers=np.array(frame_numbers, np.int64), **arrays)


def find_frames_with_face(context: bpy.types.Context, rig: bpy.types.Object, frame_numbers: Sequence[int]) -> list[int]:
    """Return the `frame_numbers` at which `face_found`, as tracked or manually keyframed, exceeds 0.5."""
    if not rig.gswap.track:
        raise UserError(f"{rig.name} has no track object; import the shot again")
    face_found_flags = _evaluate_frames(
        context, frame_numbers, lambda depsgraph: rig.gswap.track.evaluated_get(depsgraph)[FACE_FOUND_PROPERTY] > 0.5
    )
    return list(compress(frame_numbers, face_found_flags))


def _evaluate_frames(
    context: bpy.types.Context, frame_numbers: Sequence[int], read_value: Callable[[bpy.types.Depsgraph], Any]
) -> list:
    scene, values = context.scene, []
    original_frame, original_subframe = scene.frame_current, scene.frame_subframe
    try:
        for frame_number in frame_numbers:
            scene.frame_set(frame_number)
            values.append(read_value(context.evaluated_depsgraph_get()))
    finally:
        scene.frame_set(original_frame, subframe=original_subframe)
    return values


def _select_camera(scene: bpy.types.Scene, rig: bpy.types.Object) -> bpy.types.Object:
    """Return the scene's camera, or the camera of `rig` if the scene has none or uses any rig's solved camera."""
    if not scene.camera or any(scene.camera == other_rig.gswap.camera for other_rig in list_rigs(scene)):
        return rig.gswap.camera
    return scene.camera


def _sample_frame(
    depsgraph: bpy.types.Depsgraph, rig: bpy.types.Object, camera: bpy.types.Object, shot: Shot
) -> dict[str, object]:
    evaluated_rig, camera = rig.evaluated_get(depsgraph), camera.evaluated_get(depsgraph)
    head = rig.gswap.head.evaluated_get(depsgraph)
    if not evaluated_rig.is_evaluated or not head.is_evaluated or not camera.is_evaluated:
        raise UserError(f"{rig.name}, its head or the camera is disabled in viewports, so its animation cannot be read")
    bones = [evaluated_rig.pose.bones[joint] for joint in JOINT_NAMES]
    # Compute each joint's transform from the head's rest space to world space, both in the core's axes.
    world_from_rig = BLENDER_FROM_CORE.T @ np.array(evaluated_rig.matrix_world)
    skinning_matrices = [
        world_from_rig @ np.array(bone.matrix @ bone.bone.matrix_local.inverted()) @ BLENDER_FROM_CORE for bone in bones
    ]
    # Uniformly scaling the whole scene does not change the projection, so divide the scale out.
    scale = np.cbrt(np.linalg.det(skinning_matrices[0][:3, :3]))
    if not scale > 0 or not _has_uniform_scale(np.array(skinning_matrices), scale):
        raise UserError(f"{rig.name} or one of its bones has a non-uniform or negative scale, which is unsupported")

    world_rotations = [transform[:3, :3] / scale for transform in skinning_matrices]
    local_rotations = [
        rotation if parent_index < 0 else world_rotations[parent_index].T @ rotation
        for rotation, parent_index in zip(world_rotations, JOINT_PARENTS, strict=True)
    ]
    root_position = (
        BLENDER_FROM_CORE[:3, :3].T @ bones[0].bone.head_local
        - evaluated_rig.pose.bones[get_pivot_bone_name(JOINT_NAMES[0])].location
    )
    key_blocks = rig.gswap.head.data.shape_keys.evaluated_get(depsgraph).key_blocks
    world_from_camera = BLENDER_FROM_CORE.T @ np.array(camera.matrix_world.normalized()) @ OPENCV_FROM_CAMERA
    world_from_camera[:3, 3] /= scale
    focal_px, principal_point = compute_intrinsics(camera, int(shot.track.width), int(shot.track.height))
    return {
        "performance.expression": [
            _get_shape_key_value(key_blocks.get(entry.name)) * entry.unit for entry in rig.gswap.expressions
        ],
        "performance.pose": [
            Matrix(rotation.tolist()).to_quaternion().to_exponential_map() for rotation in local_rotations
        ],
        "performance.translation": (skinning_matrices[0] @ (*root_position, 1))[:3] / scale - root_position,
        "camera_from_world": np.linalg.inv(world_from_camera),
        "focal_px": focal_px,
        "centre_px": principal_point,
    }


def _has_uniform_scale(transforms: np.ndarray, scale: float) -> bool:
    return np.allclose(np.linalg.svd(transforms[:, :3, :3], compute_uv=False), scale, rtol=1e-3)


def _get_shape_key_value(key_block: bpy.types.ShapeKey | None) -> float:
    return key_block.value if key_block and not key_block.mute else 0.0
