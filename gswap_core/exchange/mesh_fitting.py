"""Fitting of head parameters to meshes in the head model's topology (the paper's template fitting)."""

from __future__ import annotations

from dataclasses import dataclass

import roma
import torch
from torch import Tensor

from gswap_core import progress
from gswap_core.exchange.coefficients import apply_vertex_offsets
from gswap_core.geometry.surface import SurfacePoints
from gswap_core.head.model import NECK, ROOT, HeadModel, Performance, blend_joint_transforms, compute_joint_transforms
from gswap_core.head.performance import compute_rest_joints, iterate_posed_vertices
from gswap_core.track.gauss_newton import FRAME_BATCH_SIZE, GaussNewtonSolver, Residuals
from gswap_core.track.jacobians import TRANSLATION, PointRig, parameters_to_performance
from gswap_core.utils.frame_range import sample_indices

_SAMPLE_POINT_COUNT, _KEYFRAME_COUNT = 1000, 16
_SHAPE_STEP_COUNT, _OFFSET_STEP_COUNT, _FRAME_STEP_COUNT = 6, 3, 4
# The vertex residual, in meters, whose cost equals that of one standard deviation of a parameter. The identity is
# regularized more strongly, since the vertex offsets absorb its residual.
_VERTEX_RESIDUAL_STD, _IDENTITY_RESIDUAL_STD = 0.0001, 0.002


@dataclass(frozen=True)
class MeshFit:
    """The head parameters that best reproduce a sequence of T meshes."""

    identity: Tensor
    neutral_vertices: Tensor
    performance: Performance
    errors: Tensor
    """Root mean square distance from the target vertices in meters, shape [T]."""


def fit_meshes(head: HeadModel, meshes: Tensor) -> MeshFit:
    """Fit `head` to `meshes` [T, V, 3] with Gauss-Newton, where V is the model file's vertex count.

    The shape is fitted to a subset of keyframes. Every frame is then fitted with that shape fixed.
    """
    solver, term = _MeshSolver(head), _VertexTerm(head, meshes)
    keyframe_indices = torch.tensor(sample_indices(len(meshes), _KEYFRAME_COUNT))
    keyframe_meshes = meshes[keyframe_indices]
    identity = torch.zeros(head.identity_basis.shape[2])
    parameters = solver.initialize_parameters(head.template, keyframe_meshes)
    for _ in progress.report_progress(range(_SHAPE_STEP_COUNT), "Fitting the shape"):
        identity, parameters = solver.update_identity(term, identity, parameters, keyframe_indices)
    neutral_vertices, offsets = head.compute_neutral_vertices(identity), torch.zeros(head.source_vertex_count, 3)
    for _ in range(_OFFSET_STEP_COUNT):
        performance = parameters_to_performance(parameters)
        offsets = offsets + _compute_rest_residuals(head, neutral_vertices, performance, keyframe_meshes).mean(0)
        neutral_vertices = apply_vertex_offsets(head, identity, offsets)
        parameters = solver.update_frames_independently([term], neutral_vertices, parameters, keyframe_indices)

    batches, batch_parameters = torch.arange(len(meshes)).split(FRAME_BATCH_SIZE), []
    for frame_indices in progress.report_progress(batches, "Fitting the meshes"):
        parameters = solver.initialize_parameters(neutral_vertices, meshes[frame_indices])
        for _ in range(_FRAME_STEP_COUNT):
            parameters = solver.update_frames_independently([term], neutral_vertices, parameters, frame_indices)
        batch_parameters.append(parameters)
    performance = parameters_to_performance(torch.cat(batch_parameters))
    mesh_pairs = zip(iterate_posed_vertices(head, neutral_vertices, performance), meshes, strict=True)
    errors = [(fitted[: len(target)] - target).square().sum(1).mean().sqrt() for fitted, target in mesh_pairs]
    return MeshFit(identity, neutral_vertices, performance, torch.stack(errors))


class _VertexTerm:
    """Position residuals in meters, at a subset of the vertices of the target `meshes`."""

    def __init__(self, head: HeadModel, meshes: Tensor) -> None:
        corners = head.faces.flatten()
        corner_per_vertex = torch.full((len(head.template),), -1)
        corner_per_vertex.scatter_reduce_(0, corners, torch.arange(len(corners)), "amax")
        referenced_indices = (corner_per_vertex[: head.source_vertex_count] >= 0).nonzero()[:, 0]
        self._vertex_indices = referenced_indices[:: max(len(referenced_indices) // _SAMPLE_POINT_COUNT, 1)]
        self._meshes = meshes
        sampled_corners = corner_per_vertex[self._vertex_indices]
        self.rig = PointRig(head, SurfacePoints(sampled_corners // 3, torch.eye(3)[sampled_corners % 3]))

    def compute_residuals(self, neutral_vertices: Tensor, parameters: Tensor, frame_indices: Tensor) -> Residuals:
        posed = self.rig.pose_points(neutral_vertices, parameters)
        values = posed.positions - self._meshes[frame_indices[:, None], self._vertex_indices]
        jacobians = self.rig.apply_chain_rule(posed, torch.eye(3).expand_as(posed.jacobian_rest))
        # The prior is smaller than the rounding error of float32 normal equations, so they are formed in float64.
        return Residuals(*(tensor.double() for tensor in (values, *jacobians)))


class _MeshSolver(GaussNewtonSolver):
    """An undamped Gauss-Newton solver with a weak zero-mean Gaussian prior on the pose and the expression."""

    def __init__(self, head: HeadModel) -> None:
        self._head = head
        prior_std = torch.cat([torch.ones(15), torch.full((3,), torch.inf), head.expression_std.clamp(min=0.3)])
        self._prior_precision = (_VERTEX_RESIDUAL_STD / prior_std.double()).square()

    def initialize_parameters(self, neutral_vertices: Tensor, meshes: Tensor) -> Tensor:
        """Return initial parameters from a rigid registration of the skull to each of `meshes`."""
        rest_vertices = neutral_vertices[: self._head.source_vertex_count].expand_as(meshes)
        weights = self._head.skin_weights[: self._head.source_vertex_count, NECK].clamp(min=0).expand(len(meshes), -1)
        rotation, translation = roma.rigid_points_registration(rest_vertices, meshes, weights)
        root_position = self._head.joint_regressor[ROOT] @ neutral_vertices
        parameters = torch.zeros(len(meshes), len(self._prior_precision))
        parameters[:, :3] = roma.rotmat_to_rotvec(rotation)
        parameters[:, TRANSLATION] = translation + rotation @ root_position - root_position
        return parameters.double()

    def update_identity(
        self, term: _VertexTerm, identity: Tensor, parameters: Tensor, frame_indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return `identity` and the `parameters` of `frame_indices` after one joint Gauss-Newton step."""
        identity, parameters = self._update_shape_and_frames(
            term.compute_residuals(self._head.compute_neutral_vertices(identity), parameters, frame_indices),
            identity.double(),
            parameters,
            basis=term.rig.interpolate_attribute(self._head.identity_basis).double(),
            shape_precision=torch.eye(len(identity)).double(),
            data_weight=1 / (len(frame_indices) * _IDENTITY_RESIDUAL_STD**2),
        )
        return identity.float(), parameters

    def _add_regularization(self, parameters: Tensor, hessian: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return hessian + self._prior_precision.diag(), gradient + self._prior_precision * parameters


def _compute_rest_residuals(
    head: HeadModel, neutral_vertices: Tensor, performance: Performance, meshes: Tensor
) -> Tensor:
    """Return the vertex displacements [T, V, 3] that, applied before skinning, would reproduce `meshes`."""
    joints = compute_rest_joints(head, neutral_vertices, performance)
    transforms = compute_joint_transforms(joints, performance.pose, performance.translation)
    jacobian_rest = blend_joint_transforms(head.skin_weights[: head.source_vertex_count], transforms)[..., :3]
    posed_vertices = head.pose_vertices(neutral_vertices, performance)[:, : head.source_vertex_count]
    return torch.linalg.solve(jacobian_rest, meshes - posed_vertices)
