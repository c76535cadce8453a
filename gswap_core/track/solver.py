"""The tracker's solver: pose initialization, temporal smoothing and the shape fit."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import roma
import scipy.linalg
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from gswap_core.head.model import ROOT, HeadModel
from gswap_core.track.gauss_newton import GaussNewtonSolver, Residuals, Term
from gswap_core.track.jacobians import TRANSLATION
from gswap_core.track.priors import FramePrior, ShapeSpace
from gswap_core.track.residuals import LandmarkTerm

# Damping of the expression coefficients, which prevents oscillation across their limits.
_DAMPING = 0.01
# The keyframes of one shot have correlated errors, so their total weight relative to the prior is capped at this many
# views.
_EFFECTIVE_VIEW_COUNT = 3


class Solver(GaussNewtonSolver):
    """A damped Gauss-Newton solver with the priors of `FramePrior` and `ShapeSpace`."""

    def __init__(self, head: HeadModel) -> None:
        self.head = head
        self.prior = FramePrior(head)
        self.shape_space = ShapeSpace(head)

    def initialize_pose(self, term: LandmarkTerm, frame_indices: Tensor) -> Tensor:
        """Return initial parameters: zero expression, and a rigid alignment of template and observed landmarks."""
        head, camera = self.head, term.camera
        observed = term.observed[frame_indices]
        template_landmarks = head.interpolate_landmarks(head.template).expand_as(observed)
        rotation, _, pixels_per_meter = roma.rigid_points_registration(
            template_landmarks, observed, compute_scaling=True
        )
        center_xy = (observed[..., :2].mean(1) - camera.principal_point.float()) / pixels_per_meter[:, None]
        camera_space_center = torch.cat([center_xy, float(camera.focal_px) / pixels_per_meter[:, None]], 1)
        world_from_camera = camera.camera_from_world[:3, :3].T
        rotation = world_from_camera @ rotation

        parameters = torch.zeros(len(frame_indices), len(self.prior.smoothness_weights))
        parameters[:, :3] = roma.rotmat_to_rotvec(rotation)
        root = head.joint_regressor[ROOT] @ head.template
        center = camera_space_center @ world_from_camera.T + camera.position
        parameters[:, TRANSLATION] = center - rotation @ (template_landmarks[0].mean(0) - root) - root
        return parameters.double()

    def update_frames_jointly(
        self, terms: Sequence[Term], neutral_vertices: Tensor, parameters: Tensor, segment_ids: Tensor
    ) -> Tensor:
        """Return `parameters` after one Gauss-Newton step over all frames, coupled by an acceleration penalty.

        The system is banded, so the run time is linear in the frame count.
        """
        frame_count, parameter_count = parameters.shape
        frame_indices = torch.arange(frame_count)
        normal_equations = self._accumulate_normal_equations(terms, neutral_vertices, parameters, frame_indices)
        hessian, gradient = (tensor.numpy() for tensor in normal_equations)
        # bands[d, t, i] is the entry d rows below the diagonal, in the column of parameter i of frame t.
        bands = np.zeros((2 * parameter_count + 1, frame_count, parameter_count))
        for offset in range(parameter_count):
            bands[offset, :, : parameter_count - offset] = np.diagonal(hessian, -offset, 1, 2)

        if frame_count > 2:
            acceleration = parameters.diff(n=2, dim=0)
            smoothness_weights = self.prior.smoothness_weights * (segment_ids[2:] == segment_ids[:-2])[:, None]
            # The penalty grows only linearly above one standard deviation, which preserves real abrupt motion.
            robust_weights = (smoothness_weights * (1 + smoothness_weights * acceleration.square()).rsqrt()).numpy()
            stencil = (1, -2, 1)
            for first_tap, weight in enumerate(stencil):
                frame_slice = slice(first_tap, frame_count - 2 + first_tap)
                gradient[frame_slice] += weight * robust_weights * acceleration.numpy()
                for second_tap in range(first_tap, 3):
                    band_index = (second_tap - first_tap) * parameter_count
                    bands[band_index, frame_slice] += weight * stencil[second_tap] * robust_weights

        # OpenBLAS threads busy-wait between the many small matrix products, which takes minutes under high CPU load.
        with threadpool_limits(1, "blas"):
            step = scipy.linalg.solveh_banded(bands.reshape(len(bands), -1), gradient.ravel(), lower=True)
        return parameters - torch.from_numpy(step).reshape(frame_count, parameter_count)

    def update_shape(
        self, views: Sequence[tuple[LandmarkTerm, Tensor]], shape_coefficients: Tensor, parameters: Tensor
    ) -> tuple[Tensor, Tensor, float]:
        """Take one Gauss-Newton step on `shape_coefficients` and `parameters`; return both and the cost before it.

        Each entry of `views` is a term and its frame indices. `parameters` has one row per frame, in the same order.
        """
        neutral_vertices = self.shape_space.compute_neutral_vertices(shape_coefficients)
        parameters_by_view = parameters.split([len(frame_indices) for _, frame_indices in views])
        residuals_by_view = [
            term.compute_residuals(neutral_vertices, view_parameters, frame_indices)
            for (term, frame_indices), view_parameters in zip(views, parameters_by_view, strict=True)
        ]
        residuals = Residuals(*(torch.cat(parts) for parts in zip(*residuals_by_view, strict=True)))
        data_weight = min(1, _EFFECTIVE_VIEW_COUNT / len(parameters))
        precision = self.shape_space.precision
        cost = data_weight * residuals.values.square().sum() + shape_coefficients @ precision @ shape_coefficients
        basis = views[0][0].interpolate_attribute(self.shape_space.basis)
        shape_coefficients, parameters = self._update_shape_and_frames(
            residuals, shape_coefficients, parameters, basis=basis, shape_precision=precision, data_weight=data_weight
        )
        return shape_coefficients, parameters, float(cost)

    def _add_regularization(self, parameters: Tensor, hessian: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        prior_hessian, prior_gradient = self.prior.compute_normal_equations(parameters)
        damping = hessian.diagonal(dim1=1, dim2=2) * 1e-5
        damping[:, TRANSLATION.stop :] *= _DAMPING / 1e-5
        return hessian + prior_hessian + damping.diag_embed(), gradient + prior_gradient
