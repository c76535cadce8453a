"""Operations on a `Performance`: resampling, rigid transformation and batched posing."""

from __future__ import annotations

from collections.abc import Iterator

import roma
import torch
from torch import Tensor

from gswap_core.head.model import ROOT, HeadModel, Performance, compute_blendshape_offsets, transform_points

_FRAME_BATCH_SIZE = 64


def interpolate_performance(performance: Performance, frame_indices: Tensor) -> Performance:
    """Interpolate `performance` at fractional `frame_indices` [N], which are clamped to the valid range."""
    frame_indices = frame_indices.clamp(0, len(performance) - 1)
    before, after = performance[frame_indices.floor().long()], performance[frame_indices.ceil().long()]
    fraction = (frame_indices % 1).float()[:, None]
    relative_rotation = roma.rotvec_composition([-before.pose, after.pose])
    return Performance(
        before.expression.lerp(after.expression, fraction),
        roma.rotvec_composition([before.pose, relative_rotation * fraction[..., None]]),
        before.translation.lerp(after.translation, fraction),
    )


def compute_rest_joints(head: HeadModel, neutral_vertices: Tensor, performance: Performance) -> Tensor:
    """Return the joint positions after expression and before skinning, shape [T, 5, 3]."""
    joint_expression_basis = torch.einsum("jv,vce->jce", head.joint_regressor, head.expression_basis)
    joint_offsets = compute_blendshape_offsets(joint_expression_basis, performance.expression)
    return head.joint_regressor @ neutral_vertices + joint_offsets


def apply_rigid_transform(
    head: HeadModel, neutral_vertices: Tensor, performance: Performance, transforms: Tensor
) -> Performance:
    """Return a performance whose posed vertices are those of `performance` under the rigid `transforms` [T, 4, 4]."""
    root_positions, pose = compute_rest_joints(head, neutral_vertices, performance)[:, ROOT], performance.pose.clone()
    pose[:, ROOT] = roma.rotmat_to_rotvec(transforms[:, :3, :3] @ roma.rotvec_to_rotmat(pose[:, ROOT]))
    translation = transform_points(transforms[:, :3], root_positions + performance.translation) - root_positions
    return Performance(performance.expression, pose, translation)


def iterate_posed_vertices(head: HeadModel, neutral_vertices: Tensor, performance: Performance) -> Iterator[Tensor]:
    """Yield the posed vertices [V, 3] of each frame, computed in batches to bound memory use."""
    for start in range(0, len(performance), _FRAME_BATCH_SIZE):
        yield from head.pose_vertices(neutral_vertices, performance[start : start + _FRAME_BATCH_SIZE])


def compute_posed_landmarks(head: HeadModel, neutral_vertices: Tensor, performance: Performance) -> Tensor:
    """Return the world-space landmark positions of each frame, shape [T, 478, 3]."""
    posed_vertices = iterate_posed_vertices(head, neutral_vertices, performance)
    return torch.stack([head.interpolate_landmarks(vertices) for vertices in posed_vertices])
