"""A parametric head model with FLAME's structure: linear blendshapes, pose correctives and five skinned joints.

Units are meters. +Y is up, the face points along +Z, and the head's anatomical left is +X.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

import roma
import torch
from torch import Tensor

from gswap_core.geometry.surface import SurfacePoints
from gswap_core.utils.stored_keys import Key

ROOT, NECK, JAW, LEFT_EYE, RIGHT_EYE = range(5)
JOINT_PARENTS = (-1, ROOT, NECK, NECK, NECK)


class HeadPart(IntEnum):
    """The anatomical label of a vertex."""

    SKIN = 0
    EYEBALL = 1
    EYE_SOCKET = 2
    TEETH = 3
    TONGUE = 4
    MOUTH_CAVITY = 5


@dataclass(frozen=True)
class Performance:
    """The expression, pose and translation parameters of a head for T frames."""

    expression: Annotated[Tensor, Key("expression")]
    """Expression coefficients, shape [T, E]."""
    pose: Annotated[Tensor, Key("pose")]
    """Axis-angle rotation of each joint relative to its parent, in radians, shape [T, 5, 3]."""
    translation: Annotated[Tensor, Key("translation")]
    """Translation added after skinning, in meters, shape [T, 3]."""

    def __len__(self) -> int:
        return len(self.pose)

    def __getitem__(self, frame_indices: Tensor | slice | list[int]) -> Performance:
        return Performance(self.expression[frame_indices], self.pose[frame_indices], self.translation[frame_indices])

    def remove_head_motion(self) -> Performance:
        """Return a copy with zero root rotation, neck rotation and translation; jaw, eyes and expression are kept."""
        pose = self.pose.clone()
        pose[:, [ROOT, NECK]] = 0
        return Performance(self.expression, pose, torch.zeros_like(self.translation))


@dataclass(frozen=True)
class HeadModel:
    """A head mesh with its blendshape bases, skinning weights, controls and landmark embedding."""

    template: Annotated[Tensor, Key("template")]
    """Vertex positions of the mean head in the rest pose, shape [V, 3]."""
    faces: Annotated[Tensor, Key("faces")]
    """Vertex indices of each triangle, counterclockwise when viewed from outside, int64, shape [F, 3]."""
    uvs: Annotated[Tensor, Key("uvs")]
    """Texture coordinates of each triangle corner, shape [F, 3, 2]."""
    parts: Annotated[Tensor, Key("parts")]
    """The `HeadPart` label of each vertex, int64, shape [V]."""
    identity_basis: Annotated[Tensor, Key("identity_basis")]
    """Identity blendshapes, scaled for unit-variance coefficients, shape [V, 3, I]."""
    expression_basis: Annotated[Tensor, Key("expression_basis")]
    """Expression blendshapes, shape [V, 3, E]."""
    expression_names: Annotated[tuple[str, ...], Key("expression_names")]
    expression_limits: Annotated[Tensor, Key("expression_limits")]
    """Minimum and maximum plausible value of each expression coefficient, shape [E, 2]."""
    expression_std: Annotated[Tensor, Key("expression_spread")]
    """Prior standard deviation of each expression coefficient, shape [E]."""
    control_names: Annotated[tuple[str, ...], Key("control_names")]
    control_weights: Annotated[Tensor, Key("control_weights")]
    """Expression coefficients that each named control adds at a value of 1, shape [C, E]."""
    pose_basis: Annotated[Tensor, Key("pose_basis")]
    """Pose-corrective blendshapes, weighted by the result of `compute_pose_features`, shape [V, 3, 36]."""
    joint_regressor: Annotated[Tensor, Key("joint_regressor")]
    """Linear regressor from vertex positions to joint positions, shape [5, V]."""
    skin_weights: Annotated[Tensor, Key("skin_weights")]
    """Linear blend skinning weights, shape [V, 5]."""
    landmarks: Annotated[SurfacePoints, Key("landmarks")]
    """Surface locations of the 478 landmarks. Empty until `head.landmark_embedding` has computed them."""
    landmark_depth_bias: Annotated[Tensor, Key("landmark_depth_bias")]
    """Depth predicted by the landmarker minus the true depth, in meters, shape [478]."""
    source_vertex_count: Annotated[int, Key("file_vertices")]
    """Number of vertices in the source model file. Vertices with higher indices form the added mouth interior."""

    def compute_neutral_vertices(self, identity: Tensor) -> Tensor:
        """Return the rest-pose vertices [V, 3] for the `identity` coefficients."""
        return self.template + self.identity_basis @ identity

    def create_rest_performance(self, frame_count: int = 1) -> Performance:
        """Return a performance of `frame_count` frames with all parameters set to zero."""
        return Performance(
            torch.zeros(frame_count, len(self.expression_names)),
            torch.zeros(frame_count, 5, 3),
            torch.zeros(frame_count, 3),
        )

    def interpolate_landmarks(self, vertex_values: Tensor) -> Tensor:
        """Interpolate `vertex_values` [V, ...] at the landmarks, giving shape [478, ...]."""
        return self.landmarks.interpolate_attributes(self.faces, vertex_values)

    def pose_vertices(self, neutral_vertices: Tensor, performance: Performance) -> Tensor:
        """Return the world-space vertices [T, V, 3] of `neutral_vertices` posed by `performance`."""
        return self.pose_vertices_and_skull(neutral_vertices, performance)[0]

    def pose_vertices_and_skull(self, neutral_vertices: Tensor, performance: Performance) -> tuple[Tensor, Tensor]:
        """Return the results of `pose_vertices` and `compute_world_from_head` from one evaluation."""
        shaped_vertices = neutral_vertices + compute_blendshape_offsets(self.expression_basis, performance.expression)
        joints = self.joint_regressor @ shaped_vertices
        transforms = compute_joint_transforms(joints, performance.pose, performance.translation)
        correctives = compute_blendshape_offsets(self.pose_basis, compute_pose_features(performance.pose))
        vertices = transform_points(
            blend_joint_transforms(self.skin_weights, transforms), shaped_vertices + correctives
        )
        return vertices, transforms[..., NECK, :, :]

    def compute_world_from_head(self, neutral_vertices: Tensor, performance: Performance) -> Tensor:
        """Return the rigid transform of the skull in each frame, shape [T, 3, 4]."""
        shaped_vertices = neutral_vertices + compute_blendshape_offsets(self.expression_basis, performance.expression)
        joints = self.joint_regressor @ shaped_vertices
        return compute_joint_transforms(joints, performance.pose, performance.translation)[:, NECK]


def compute_blendshape_offsets(basis: Tensor, coefficients: Tensor) -> Tensor:
    """Return the vertex offsets [..., V, 3] for `basis` [V, 3, K] weighted by `coefficients` [..., K]."""
    return (coefficients @ basis.flatten(0, 1).T).unflatten(-1, (-1, 3))


def compute_pose_features(pose: Tensor) -> Tensor:
    """Return the row-major entries of R - I for every non-root joint of `pose` [..., 5, 3], shape [..., 36]."""
    return (roma.rotvec_to_rotmat(pose[..., 1:, :]) - torch.eye(3, dtype=pose.dtype, device=pose.device)).flatten(-3)


def compute_joint_transforms(joints: Tensor, pose: Tensor, translation: Tensor) -> Tensor:
    """Compute each joint's rest-to-world transform by forward kinematics, shape [..., 5, 3, 4]."""
    rotations = roma.rotvec_to_rotmat(pose)
    local_transforms = torch.cat([rotations, joints[..., None] - rotations @ joints[..., None]], -1)
    root_translation = torch.nn.functional.pad(translation[..., None], (3, 0))
    world_transforms = [local_transforms[..., ROOT, :, :] + root_translation]
    for joint, parent in enumerate(JOINT_PARENTS[1:], 1):
        parent_transform = world_transforms[parent]
        world_transforms.append(
            parent_transform[..., :3] @ local_transforms[..., joint, :, :]
            + torch.nn.functional.pad(parent_transform[..., 3:], (3, 0))
        )
    return torch.stack(world_transforms, -3)


def blend_joint_transforms(weights: Tensor, transforms: Tensor) -> Tensor:
    """Blend the joint `transforms` [..., 5, 3, 4] by `weights` [V, 5] into per-vertex transforms [..., V, 3, 4]."""
    return (weights @ transforms.flatten(-2)).unflatten(-1, (3, 4))


def transform_points(transforms: Tensor, points: Tensor) -> Tensor:
    """Apply the affine `transforms` [..., 3, 4] to `points` [..., 3]."""
    return (transforms[..., :3] * points[..., None, :]).sum(-1) + transforms[..., 3]
