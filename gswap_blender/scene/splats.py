"""The avatar's Gaussians as a point cloud that is bound to the head mesh."""

from __future__ import annotations

import math

import bpy
import numpy as np

from ..shot import Avatar, Shot
from .controls import WHOLE_HEAD_PROPERTY, get_control_source, get_strength_inputs
from .drivers import set_driver
from .fcurves import FACE_FOUND_PROPERTY, get_track_source
from .splat_nodes import ensure_splat_node_group

_MODIFIER_NAME = "GaussianSwap"
# The variance, in square pixels, that the core's rasterizer adds to every Gaussian. Blender adds none.
_BLUR_VARIANCE_PX2 = 0.3


def create_point_cloud(name: str, avatar: Avatar) -> bpy.types.PointCloud:
    point_cloud = bpy.data.pointclouds.new(name)
    point_cloud.resize(len(avatar.triangles))
    opacities = 0.5 + 0.5 * np.tanh(avatar.opacity_logits / 2)
    quat_norms = np.linalg.norm(avatar.quats, axis=1, keepdims=True)
    attributes = {
        "triangle": ("INT", "value", avatar.triangles),
        "local_position": ("FLOAT_VECTOR", "vector", avatar.means),
        "local_rotation": ("QUATERNION", "value", avatar.quats / quat_norms.clip(min=1e-12)),
        "local_scale": ("FLOAT_VECTOR", "vector", np.exp(avatar.log_scales)),
        "face": ("FLOAT", "value", avatar.face_weights),
        "opacity": ("FLOAT", "value", opacities),
        "radiance:base": ("FLOAT4", "vector", np.column_stack([avatar.sh[:, 0], opacities])),
    }
    attributes |= {f"radiance:sh_{index}": ("FLOAT_VECTOR", "vector", avatar.sh[:, index + 1]) for index in range(3)}
    for attribute, (data_type, field, values) in attributes.items():
        flat_values = values.astype(np.int32 if data_type == "INT" else np.float32).ravel()
        point_cloud.attributes.new(attribute, data_type, "POINT").data.foreach_set(field, flat_values)
    return point_cloud


def bind_to_rig(splats: bpy.types.Object, rig: bpy.types.Object, shot: Shot) -> None:
    # Parent to the neck bone: Blender evaluates spherical harmonics in object space, the core in the skull's frame.
    splats.parent_type, splats.parent_bone = "BONE", "neck"
    splats.lock_location = splats.lock_rotation = splats.lock_scale = [True] * 3
    modifier = splats.modifiers.get(_MODIFIER_NAME) or splats.modifiers.new(_MODIFIER_NAME, "NODES")
    modifier.node_group = group = ensure_splat_node_group()

    def get_modifier_input(name: str) -> bpy.types.bpy_struct:
        return getattr(modifier.properties.inputs, group.interface.items_tree[name].identifier)

    get_modifier_input("Head").value = rig.gswap.head
    get_modifier_input("Softness").value = math.sqrt(_BLUR_VARIANCE_PX2) * _compute_pixel_size(shot)
    set_driver(get_modifier_input("Whole Head"), "value", "C", C=get_control_source(rig, WHOLE_HEAD_PROPERTY))
    # Hide the splats in untracked frames, unless the strength of the tracked head motion is zero.
    inputs = get_strength_inputs(rig, "track_head") | {"T": get_track_source(rig.gswap.track, FACE_FOUND_PROPERTY)}
    set_driver(get_modifier_input("Visible"), "value", "T>0.5 or S*A==0", -1, **inputs)


def _compute_pixel_size(shot: Shot) -> float:
    """Return the size of one plate pixel, in meters, at the median depth of the eyes."""
    track = shot.track
    eye_midpoint = (shot.head.joint_regressor[3:] @ shot.neutral_vertices).mean(0) + np.median(track.translation, 0)
    return abs(float(track.camera_from_world[2] @ (*eye_midpoint, 1) / track.focal_px))
