"""Camera roll compensation: a sideways or inverted head is solved upright, with the roll assigned to the camera.

This keeps the root rotation small, and prevents the neck joint from absorbing part of the roll.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import roma
import torch
from torch import Tensor

from gswap_core.geometry import landmarks
from gswap_core.geometry.cameras import Cameras
from gswap_core.track.tracks import LandmarkTrack, smooth_within_segments

# Maximum roll that is attributed to the head rather than to the camera, in radians.
_MAX_HEAD_ROLL = 0.4


def estimate_camera_rolls(landmark_track: LandmarkTrack) -> Tensor:
    """Return the face's roll in excess of `_MAX_HEAD_ROLL`, shape [T], in radians clockwise in the image."""
    x, y, _ = (landmark_track.landmarks[:, landmarks.CHIN] - landmark_track.landmarks[:, landmarks.FOREHEAD]).T.numpy()
    segment_ids = landmark_track.segment_ids.numpy()
    segments = np.split(np.arctan2(-x, y), np.flatnonzero(np.diff(segment_ids)) + 1)
    rolls = np.concatenate([np.unwrap(segment) for segment in segments])
    excess_rolls = rolls - rolls.clip(-_MAX_HEAD_ROLL, _MAX_HEAD_ROLL)
    return torch.from_numpy(smooth_within_segments(excess_rolls, segment_ids, 2)).float()


def rolls_to_matrices(rolls: Tensor) -> Tensor:
    """Return the matrices [..., 3, 3] that rotate by `rolls` about the camera's optical axis."""
    return roma.rotvec_to_rotmat(torch.nn.functional.pad(rolls[..., None], (2, 0)))


def remove_roll(pixels: Tensor, camera: Cameras, rolls: Tensor) -> Tensor:
    """Return the landmarks `pixels` [T, P, 3] with `rolls` [T] removed by a rotation about the principal point."""
    center = torch.nn.functional.pad(camera.principal_point.float(), (0, 1))
    return (pixels - center) @ rolls_to_matrices(rolls) + center


def apply_camera_roll(camera: Cameras, roll: Tensor) -> Cameras:
    """Return `camera` rotated by `roll`, so that it projects the upright head to its orientation in the plate."""
    roll_transform = torch.block_diag(rolls_to_matrices(roll), torch.ones(1))
    return replace(camera, camera_from_world=roll_transform @ camera.camera_from_world)


def compute_roll_transforms(camera: Cameras, rolls: Tensor) -> Tensor:
    """Return the rigid transforms [T, 4, 4] from the upright head to its pose in front of the static `camera`."""
    rolled_extrinsics = torch.stack([apply_camera_roll(camera, roll).camera_from_world for roll in rolls])
    return camera.camera_from_world.inverse() @ rolled_extrinsics
