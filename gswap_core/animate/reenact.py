"""Retargeting of a driver's performance to an avatar."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import roma
import torch
from torch import Tensor

from gswap_core.animate.face_controls import FaceControls, compute_skull_rotations
from gswap_core.animate.timeline import BaseAnimation
from gswap_core.avatar.data import Animation
from gswap_core.geometry.cameras import Cameras
from gswap_core.head.model import (
    JAW,
    LEFT_EYE,
    NECK,
    RIGHT_EYE,
    ROOT,
    Performance,
    compute_joint_transforms,
    transform_points,
)
from gswap_core.head.performance import compute_rest_joints, interpolate_performance
from gswap_core.image.ramps import smoothstep

# After the driver's last frame, the face blends to its rest pose over this many seconds.
_FADE_OUT_DURATION = 0.3


@dataclass(frozen=True)
class Driver:
    """A timestamped source performance for retargeting."""

    times: Tensor
    """Increasing frame times in seconds from the start of the driver's clip, shape [T]."""
    performance: Performance
    neutral_vertices: Tensor
    camera: Cameras | None = None
    is_absolute: bool = False
    """Whether all-zero parameters represent the driver's rest pose, as in ARKit curves."""


@dataclass(frozen=True)
class Transfer:
    """Flags that select the channels to retarget from the driver. The other channels keep the shot's values."""

    expression: bool = True
    jaw: bool = True
    gaze: bool = True
    head: bool = True
    camera: bool = True


def retarget_performance(face: FaceControls, base: BaseAnimation, driver: Driver, options: Transfer) -> Animation:
    """Return an animation that adds the offsets of `driver` from its rest pose to the performer's rest pose."""
    frame_indices = np.interp(base.times, driver.times, np.arange(len(driver.times)))
    driver_performance = interpolate_performance(driver.performance, torch.from_numpy(frame_indices))
    driver_face = FaceControls(face.head, driver.neutral_vertices)
    driver_rest_pose = driver_face.estimate_rest_pose(driver.performance)
    rest_pose = face.estimate_rest_pose(base.tracked_performance)
    driver_rest_rotation = compute_skull_rotations(driver_rest_pose)
    if driver.is_absolute:
        driver_rest_pose = face.head.create_rest_performance()
    driver_weight = smoothstep(base.times - driver.times[-1], _FADE_OUT_DURATION, 0).float()[:, None]

    base_performance = base.animation.performance
    expression = base_performance.expression
    pose = base_performance.pose.clone()
    translation = base_performance.translation
    if options.expression:
        expression_offsets = driver_performance.expression - driver_rest_pose.expression
        expression = rest_pose.expression + driver_weight * expression_offsets
        # Eye sizes differ between people, so apertures are transferred as ratios instead of distances.
        driver_rest_apertures = driver_face.compute_eye_apertures(driver_rest_pose.expression).clamp(min=0.002)
        aperture_ratios = driver_face.compute_eye_apertures(driver_performance.expression) / driver_rest_apertures
        expression = face.apply_eye_apertures(
            expression, face.compute_eye_apertures(rest_pose.expression) * (1 + driver_weight * (aperture_ratios - 1))
        )
    for joint in [JAW] * options.jaw + [LEFT_EYE, RIGHT_EYE] * options.gaze:
        rotation_offsets = driver_performance.pose[:, joint] - driver_rest_pose.pose[:, joint]
        pose[:, joint] = rest_pose.pose[:, joint] + driver_weight * rotation_offsets
    if options.head:
        neck_rotations = (
            roma.rotvec_to_rotmat(rest_pose.pose[:, NECK])
            @ driver_rest_rotation.mT
            @ compute_skull_rotations(driver_performance)
        )
        pose[:, ROOT], pose[:, NECK] = rest_pose.pose[:, ROOT], roma.rotmat_to_rotvec(neck_rotations)
        translation = rest_pose.translation.repeat(len(pose), 1)
    animation = replace(base.animation, performance=Performance(expression, pose, translation))
    if options.camera and driver.camera:
        neck_positions = _compute_camera_space_neck(driver_face, driver_performance, driver.camera.camera_from_world)
        neck_depth = _compute_camera_space_neck(face, rest_pose, animation.cameras.camera_from_world[0])[0, 2]
        animation = animation.replace_extrinsics(
            _retarget_camera_motion(animation.cameras.camera_from_world, neck_positions, neck_depth)
        )
    return animation


def _compute_camera_space_neck(face: FaceControls, performance: Performance, camera_from_world: Tensor) -> Tensor:
    joints = compute_rest_joints(face.head, face.neutral_vertices, performance)
    transforms = compute_joint_transforms(joints, performance.pose, performance.translation)
    return transform_points(camera_from_world[:3], transform_points(transforms, joints)[:, NECK])


def _retarget_camera_motion(cameras: Tensor, neck_positions: Tensor, neck_depth: Tensor) -> Tensor:
    """Return `cameras` translated so that the head's image position and scale vary as the driver's do."""
    median_position, translated_cameras = neck_positions.median(0).values, cameras.clone()
    depth_ratios = neck_positions[:, 2:] / median_position[2]
    translated_cameras[:, :3, 3] += torch.cat(
        [neck_positions[:, :2] - median_position[:2] * depth_ratios, neck_depth * (depth_ratios - 1)], 1
    )
    return translated_cameras
