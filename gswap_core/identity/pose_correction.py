"""Rotation of the swapped face relative to the head, so that its apparent orientation matches the performer's.

A photo's shading and proportions imply an orientation that can differ from the mesh's by several degrees.
"""

from __future__ import annotations

from collections.abc import Sequence

import roma
import torch
from torch import Tensor

from gswap_core.avatar.data import Gaussians
from gswap_core.geometry import landmarks
from gswap_core.geometry.cameras import Cameras
from gswap_core.head.model import HeadModel
from gswap_core.head.regions import FaceRegions
from gswap_core.identity.shape import extrapolate_offsets
from gswap_core.identity.views import IdentityView
from gswap_core.image.color import linear_to_srgb8
from gswap_core.networks.landmarker import Landmarker

_MAX_ROTATION_RADIANS = 0.14


def correct_face_rotation(
    head: HeadModel,
    regions: FaceRegions,
    rig: HeadModel,
    face_gaussians: Gaussians,
    views: Sequence[IdentityView],
    camera: Cameras,
) -> Tensor:
    """Return the template of `rig`, shape [V, 3], with the face rotated to the orientation detected in the plate.

    The camera of each of `views` must be a viewport crop of the shot's `camera`.
    """
    rigidity_weights, rotation_vectors = compute_rigidity_weights(head, regions), []
    with Landmarker() as landmarker:
        for view in views:
            images = view.render_composite(rig, face_gaussians)[0], view.plate
            swapped_landmarks, plate_landmarks = (
                landmarker.refine_landmarks(linear_to_srgb8(image.contiguous().numpy())) for image in images
            )
            if swapped_landmarks is not None and plate_landmarks is not None:
                camera_space_rotation = roma.rigid_points_registration(
                    torch.from_numpy(swapped_landmarks), torch.from_numpy(plate_landmarks), rigidity_weights
                )[0]
                camera_from_head = (
                    camera.camera_from_world[:3, :3]
                    @ rig.compute_world_from_head(rig.template, view.performance)[0, :, :3]
                )
                rotation_vectors.append(roma.rotmat_to_rotvec(camera_space_rotation) @ camera_from_head)
    if not rotation_vectors:
        return rig.template
    rotation = roma.rotvec_to_rotmat(
        torch.stack(rotation_vectors).mean(0).clamp(-_MAX_ROTATION_RADIANS, _MAX_ROTATION_RADIANS)
    )
    centered_vertices = rig.template - rig.interpolate_landmarks(rig.template)[landmarks.OVAL].mean(0)
    return rig.template + extrapolate_offsets(head, regions, centered_vertices @ rotation.T - centered_vertices)


def compute_rigidity_weights(head: HeadModel, regions: FaceRegions) -> Tensor:
    """Return each landmark's weight for estimating head rotation, shape [478], low on the lips, eyelids and jaw."""
    return head.interpolate_landmarks(regions.featureless_skin * (1 - 0.8 * regions.beard))
