"""Posing of sparse surface points, with their Jacobians with respect to the tracker's parameters.

A frame's parameter vector has 15 pose angles, 3 translation components and then the expression coefficients.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from gswap_core.geometry.surface import SurfacePoints
from gswap_core.head.model import (
    HeadModel,
    Performance,
    blend_joint_transforms,
    compute_blendshape_offsets,
    compute_joint_transforms,
    compute_pose_features,
    transform_points,
)

POSE, TRANSLATION, EXPRESSION = slice(0, 15), slice(15, 18), slice(18, None)
_FINITE_DIFFERENCE_STEP = 1e-6


def parameters_to_performance(parameters: Tensor) -> Performance:
    parameters = parameters.float()
    return Performance(parameters[:, EXPRESSION], parameters[:, POSE].unflatten(1, (5, 3)), parameters[:, TRANSLATION])


@dataclass(frozen=True)
class PosedPoints:
    """The positions and Jacobians of P surface points in T frames."""

    positions: Tensor
    """World-space positions, shape [T, P, 3]."""
    jacobian_rest: Tensor
    """Jacobian of each position with respect to the point's rest position, shape [T, P, 3, 3]."""
    jacobian_pose: Tensor
    """Jacobian of each position with respect to the pose angles, shape [T, P, 3, 15]."""


class PointRig:
    """A head model evaluated only at a sparse set of surface points."""

    def __init__(self, head: HeadModel, points: SurfacePoints) -> None:
        self.head = head
        self.points = points
        self.expression_basis = self.interpolate_attribute(head.expression_basis)
        self._pose_basis = self.interpolate_attribute(head.pose_basis)
        self._skin_weights = self.interpolate_attribute(head.skin_weights)
        self._joint_basis = torch.einsum("jv,vce->jce", head.joint_regressor, head.expression_basis)

    def interpolate_attribute(self, vertex_values: Tensor) -> Tensor:
        """Return `vertex_values` [V, ...] interpolated at the surface points, shape [P, ...]."""
        return self.points.interpolate_attributes(self.head.faces, vertex_values)

    def pose_points(self, neutral_vertices: Tensor, parameters: Tensor) -> PosedPoints:
        """Return the points posed by `parameters` [T, N], with their Jacobians."""
        expression = parameters[:, EXPRESSION].float()
        joint_offsets = compute_blendshape_offsets(self._joint_basis, expression)
        joints = self.head.joint_regressor @ neutral_vertices + joint_offsets

        # The kinematic chain is small, so float64 finite differences are cheaper than its analytic derivative.
        perturbations = torch.cat([torch.zeros(1, 15), torch.eye(15)]).double() * _FINITE_DIFFERENCE_STEP
        poses = (parameters[:, None, POSE].double() + perturbations).unflatten(2, (5, 3))
        transforms = compute_joint_transforms(
            joints[:, None].double(), poses, parameters[:, None, TRANSLATION].double()
        )
        features = compute_pose_features(poses)
        d_transforms, d_features = (
            ((x[:, 1:] - x[:, :1]) / _FINITE_DIFFERENCE_STEP).float() for x in (transforms, features)
        )

        expression_offsets = compute_blendshape_offsets(self.expression_basis, expression)
        rest_positions = self.interpolate_attribute(neutral_vertices) + expression_offsets
        rest_positions = rest_positions + compute_blendshape_offsets(self._pose_basis, features[:, 0].float())
        skinning_matrices = blend_joint_transforms(self._skin_weights, transforms[:, 0].float())
        weighted_positions = (
            self._skin_weights[:, :, None] * torch.nn.functional.pad(rest_positions, (0, 1), value=1)[:, :, None]
        )
        jacobian_joints = torch.einsum("tpjh,tkjch->tpck", weighted_positions, d_transforms)
        jacobian_correctives = skinning_matrices[..., :3] @ torch.einsum("pcf,tkf->tpck", self._pose_basis, d_features)
        return PosedPoints(
            transform_points(skinning_matrices, rest_positions),
            skinning_matrices[..., :3],
            jacobian_joints + jacobian_correctives,
        )

    def apply_chain_rule(self, posed: PosedPoints, jacobian_position: Tensor) -> tuple[Tensor, Tensor]:
        """Propagate the residuals' `jacobian_position` [T, P, R, 3] through the skinning of `posed`.

        Return the Jacobians with respect to the parameters [T, P, R, N] and to the rest positions [T, P, R, 3].
        """
        jacobian_rest = jacobian_position @ posed.jacobian_rest
        jacobian_expression = torch.einsum("tprc,pce->tpre", jacobian_rest, self.expression_basis)
        jacobian_pose = jacobian_position @ posed.jacobian_pose
        return torch.cat([jacobian_pose, jacobian_position, jacobian_expression], -1), jacobian_rest
