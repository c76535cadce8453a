"""Orbiting of an animation's camera around the head."""

from __future__ import annotations

import roma
import torch

from gswap_core.avatar.data import Animation
from gswap_core.geometry import landmarks
from gswap_core.head.model import HeadModel, transform_points


def apply_orbit(shaped_head: HeadModel, animation: Animation, start_degrees: float, end_degrees: float) -> Animation:
    """Return `animation` with its camera orbiting from `start_degrees` to `end_degrees`.

    The rotation axis is parallel to the camera's y axis and passes through the mean head position. A positive angle
    moves the camera to the right.
    """
    face_center = shaped_head.interpolate_landmarks(shaped_head.template)[landmarks.OVAL].mean(0)
    world_from_head = shaped_head.compute_world_from_head(shaped_head.template, animation.performance)
    pivot = transform_points(world_from_head, face_center).mean(0)
    camera_from_world = animation.cameras.camera_from_world
    pivot_in_camera = transform_points(camera_from_world[:, :3], pivot)
    orbit_transforms = torch.eye(4).repeat(len(animation), 1, 1)
    angles = torch.linspace(start_degrees, end_degrees, len(animation))
    orbit_transforms[:, :3, :3] = roma.euler_to_rotmat("y", angles[:, None], degrees=True)
    orbit_transforms[:, :3, 3] = pivot_in_camera - transform_points(orbit_transforms[:, :3], pivot_in_camera)
    return animation.replace_extrinsics(orbit_transforms @ camera_from_world)
