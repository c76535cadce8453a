"""Priors on the head's pose, expression and shape."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gswap_core.geometry import landmarks
from gswap_core.head.deformation_basis import compute_lip_gaps, compute_smooth_basis
from gswap_core.head.model import JAW, LEFT_EYE, NECK, RIGHT_EYE, ROOT, HeadModel
from gswap_core.track.jacobians import EXPRESSION, POSE, TRANSLATION

# Standard deviations in radians about X, Y and Z. The root's are large, since its rotation includes the camera angle.
_POSE_STD = {
    ROOT: (0.5, 0.5, 0.5),
    NECK: (0.4, 0.5, 0.3),
    JAW: (0.15, 0.01, 0.01),
    LEFT_EYE: (0.3, 0.4, 0.001),
    RIGHT_EYE: (0.3, 0.4, 0.001),
}
_GAZE_DIFFERENCE_STD = 0.03
# Outside a coefficient's limits, its standard deviation is divided by this factor.
_LIMIT_PENALTY_FACTOR = 8.0
# L1 weight of a unidirectional blendshape per standard deviation, L1 weight of the jaw per radian, and penalty for two
# antagonist blendshapes at full activation.
_L1_WEIGHT, _JAW_L1_WEIGHT, _ANTAGONIST_WEIGHT = 3.0, 100.0, 200.0
# Widths over which the L1 penalties are smoothed near zero, in standard deviations and in radians.
_L1_EPSILON, _JAW_L1_EPSILON = 0.1, 0.005
_EXPRESSION_OFFSET_STD = 0.5
_OFFSET_WIDTH, _OFFSET_MODE_COUNT, _OFFSET_STD = 0.012, 100, (0.0012, 0.0012, 0.0006)


class FramePrior:
    """A prior on each frame's parameters and on their acceleration between frames."""

    def __init__(self, head: HeadModel) -> None:
        parameter_count = 18 + len(head.expression_names)
        std = torch.full((parameter_count,), 100.0)
        std[POSE] = torch.tensor(list(_POSE_STD.values())).flatten()
        std[EXPRESSION] = head.expression_std
        self._precision = std.double() ** -2
        self._lower_limits = torch.full((parameter_count,), -torch.inf).double()
        self._upper_limits = torch.full((parameter_count,), torch.inf).double()
        self._lower_limits[EXPRESSION], self._upper_limits[EXPRESSION] = head.expression_limits.T
        self._lower_limits[3 * JAW] = 0

        # Unidirectional blendshapes are sparse, and are rarely active together with their antagonists.
        is_unidirectional = head.expression_limits[:, 0] > -0.5
        self._l1_weights = torch.zeros(parameter_count).double()
        self._l1_weights[EXPRESSION] = is_unidirectional * _L1_WEIGHT / head.expression_std
        self._l1_weights[3 * JAW] = _JAW_L1_WEIGHT
        self._l1_epsilon = std.double() * _L1_EPSILON
        self._l1_epsilon[3 * JAW] = _JAW_L1_EPSILON
        displacement_directions = (
            normalize(head.interpolate_landmarks(head.expression_basis).flatten(0, 1), dim=0) * is_unidirectional
        )
        self._antagonist_penalty = torch.zeros(parameter_count, parameter_count).double()
        self._antagonist_penalty[EXPRESSION, EXPRESSION] = (
            _ANTAGONIST_WEIGHT * (-displacement_directions.T @ displacement_directions - 0.2).relu()
        )

        identity_matrix = torch.eye(parameter_count).double()
        gaze_difference = (
            identity_matrix[3 * LEFT_EYE : 3 * LEFT_EYE + 2] - identity_matrix[3 * RIGHT_EYE : 3 * RIGHT_EYE + 2]
        ) / _GAZE_DIFFERENCE_STD
        self._quadratic_form = self._precision.diag() + gaze_difference.T @ gaze_difference

        # Standard deviation of each parameter's second difference over frames. It is larger for the lips, eyelids and
        # eyes, which move fast.
        acceleration_std = torch.empty(parameter_count)
        acceleration_std[POSE] = torch.tensor([0.0007, 0.003, 0.03, 0.1, 0.1]).repeat_interleave(3)
        acceleration_std[TRANSLATION] = torch.tensor([0.0004, 0.0004, 0.0004])
        displacement_norms = head.interpolate_landmarks(head.expression_basis).norm(dim=1)
        is_fast = displacement_norms[landmarks.INNER_LIPS + landmarks.EYES].amax(0) > 0.5 * displacement_norms.amax(0)
        acceleration_std[EXPRESSION] = head.expression_std * torch.where(is_fast, 0.4, 0.1)
        self.smoothness_weights = acceleration_std.double() ** -2

    def compute_normal_equations(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Return half the Hessian [T, N, N] and half the gradient [T, N] of the prior's cost at `parameters` [T, N]."""
        limit_violation = parameters - parameters.clamp(self._lower_limits, self._upper_limits)
        limit_penalty = (limit_violation != 0) * self._precision * _LIMIT_PENALTY_FACTOR**2
        l1_weights = self._l1_weights + parameters.relu() @ self._antagonist_penalty
        irls_weights = l1_weights / parameters.hypot(self._l1_epsilon)
        hessian = self._quadratic_form + (limit_penalty + irls_weights).diag_embed()
        return hessian, parameters @ self._quadratic_form + limit_penalty * limit_violation + irls_weights * parameters


class ShapeSpace:
    """A linear model of the neutral face: the identity basis plus smooth offsets, with unit-variance coefficients."""

    def __init__(self, head: HeadModel) -> None:
        self._head = head
        modes = compute_smooth_basis(head, _OFFSET_WIDTH, _OFFSET_MODE_COUNT)
        offsets = (torch.tensor(_OFFSET_STD).diag()[:, :, None] * modes[:, None, None]).flatten(2)
        # A small constant expression is absorbed into the neutral shape. A large one remains in the performance.
        expression_offsets = _EXPRESSION_OFFSET_STD * head.expression_basis * head.expression_std
        self.basis = torch.cat([head.identity_basis, offsets, expression_offsets], 2)
        # Constrain the lip gap to zero at rest, so that a closed mouth stays closed after transfer to another face.
        lip_gap_jacobian = compute_lip_gaps(head, self.basis)[:, 1].double() / 0.00005
        self.precision = torch.eye(self.basis.shape[2]).double() + lip_gap_jacobian.T @ lip_gap_jacobian

    def compute_neutral_vertices(self, shape_coefficients: Tensor) -> Tensor:
        return self._head.template + self.basis @ shape_coefficients.float()

    def get_identity_coefficients(self, shape_coefficients: Tensor) -> Tensor:
        return shape_coefficients[: self._head.identity_basis.shape[2]].float()
