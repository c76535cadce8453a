"""Conversion of camera parameters between the core and Blender."""

from __future__ import annotations

import bpy
import numpy as np
from mathutils import Matrix

from ..errors import UserError
from ..shot import HeadTrack
from .axes import BLENDER_FROM_CORE, OPENCV_FROM_CAMERA


def apply_camera(camera: bpy.types.Object, track: HeadTrack) -> None:
    """Set the transform, focal length and lens shift of `camera` from the solved camera in `track`."""
    world_from_camera = BLENDER_FROM_CORE @ np.linalg.inv(track.camera_from_world.astype(float)) @ OPENCV_FROM_CAMERA
    camera.matrix_basis = Matrix(world_from_camera.tolist())
    camera_data, width, height = camera.data, int(track.width), int(track.height)
    camera_data.type, camera_data.sensor_fit = "PERSP", "AUTO"
    fit_size_px = max(width, height)
    camera_data.lens = track.focal_px * camera_data.sensor_width / fit_size_px
    camera_data.shift_x = (width / 2 - track.principal_point[0]) / fit_size_px
    camera_data.shift_y = (track.principal_point[1] - height / 2) / fit_size_px
    # The USD and Alembic exporters write `sensor_height` unchanged, although the AUTO sensor fit ignores it.
    camera_data.sensor_height = camera_data.sensor_width * min(width, height) / fit_size_px
    camera_data.clip_start, camera_data.display_size = 0.01, 0.1


def compute_intrinsics(camera: bpy.types.Object, width: int, height: int) -> tuple[float, tuple[float, float]]:
    """Return the focal length and principal point of `camera`, in pixels, for an image of `width` x `height`."""
    camera_data = camera.data
    if camera.type != "CAMERA" or camera_data.type != "PERSP":
        raise UserError(f"{camera.name}: delivery frames require a perspective camera")
    fit_size_px = {"AUTO": max(width, height), "HORIZONTAL": width, "VERTICAL": height}[camera_data.sensor_fit]
    sensor_size = camera_data.sensor_height if camera_data.sensor_fit == "VERTICAL" else camera_data.sensor_width
    principal_point = width / 2 - camera_data.shift_x * fit_size_px, height / 2 + camera_data.shift_y * fit_size_px
    return camera_data.lens / sensor_size * fit_size_px, principal_point
