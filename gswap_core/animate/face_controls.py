"""Face measurements, rest pose estimation, and mouth and eye edits for any head model."""

from __future__ import annotations

from dataclasses import replace

import roma
import torch
from torch import Tensor

from gswap_core.geometry import landmarks
from gswap_core.head.deformation_basis import compute_lip_gaps
from gswap_core.head.model import JAW, NECK, ROOT, HeadModel, Performance
from gswap_core.image.ramps import smoothstep

# Landmark indices of the upper and lower eyelid centers, left eye first.
_UPPER_LID_INDICES, _LOWER_LID_INDICES = ([landmarks.LEFT_EYE[index], landmarks.RIGHT_EYE[index]] for index in (4, 12))
_LIP_CENTER_SLICE = slice(3, 6)
_JAW_STEP_ANGLE = 0.1
# Frames whose lip gap is at or below this quantile are averaged to estimate the mouth's rest pose.
_REST_GAP_QUANTILE = 0.15
# The largest tracked lip gap, in meters relative to the neutral face, at which the lips still appear closed.
_MAX_CLOSED_GAP = 0.0015


class FaceControls:
    """Linearized mouth and eye controls for one person's face.

    A `mouth` argument has shape [T, 3 + E]: the jaw's rotation vector, then the expression coefficients.
    """

    def __init__(self, head: HeadModel, neutral_vertices: Tensor) -> None:
        self.head = head
        self.neutral_vertices = neutral_vertices
        neutral_landmarks = head.interpolate_landmarks(neutral_vertices)
        landmark_basis = head.interpolate_landmarks(head.expression_basis)
        self._neutral_apertures = (neutral_landmarks[_UPPER_LID_INDICES] - neutral_landmarks[_LOWER_LID_INDICES])[:, 1]
        self._aperture_jacobian = (landmark_basis[_UPPER_LID_INDICES] - landmark_basis[_LOWER_LID_INDICES])[:, 1]
        self._blink_expressions = head.control_weights[
            [head.control_names.index(f"blink_{side}") for side in ("left", "right")]
        ]

        perturbed_pose = head.create_rest_performance()
        perturbed_pose.pose[0, JAW, 0] = _JAW_STEP_ANGLE
        jaw_offsets = head.pose_vertices(neutral_vertices, perturbed_pose)[0] - neutral_vertices
        jaw_gradient = compute_lip_gaps(head, jaw_offsets)[_LIP_CENTER_SLICE, 1].mean() / _JAW_STEP_ANGLE
        expression_gradient = compute_lip_gaps(head, head.expression_basis)[_LIP_CENTER_SLICE, 1].mean(0)
        self._lip_gap_gradient = torch.cat([jaw_gradient[None], torch.zeros(2), expression_gradient])
        self._lower_face_projection = _compute_lower_face_projection(head, landmark_basis)

    def compute_lip_gap(self, mouth: Tensor) -> Tensor:
        """Return the first-order lip gap relative to the neutral face, in meters, shape [T]."""
        return mouth @ self._lip_gap_gradient

    def resolve_lip_intersection(self, mouth: Tensor) -> Tensor:
        """Return `mouth` with the jaw lowered in the frames where the lips would intersect."""
        penetration = self.compute_lip_gap(mouth).clamp(max=0)
        return torch.cat([mouth[:, :1] - penetration[:, None] / self._lip_gap_gradient[0], mouth[:, 1:]], 1)

    def compute_eye_apertures(self, expression: Tensor) -> Tensor:
        """Return the left and right eyelid apertures in meters, shape [T, 2]."""
        return self._neutral_apertures + expression @ self._aperture_jacobian.T

    def apply_eye_apertures(self, expression: Tensor, apertures: Tensor) -> Tensor:
        """Return `expression` with its blink components adjusted to produce `apertures` [T, 2], in meters."""
        blink_jacobian = self._blink_expressions @ self._aperture_jacobian.T
        residuals = apertures - self.compute_eye_apertures(expression)
        return expression + residuals @ blink_jacobian.inverse() @ self._blink_expressions

    def replace_mouth(self, performance: Performance, mouth: Tensor) -> Performance:
        """Return `performance` with only the jaw pose and the lower-face expression replaced by `mouth`."""
        pose = performance.pose.clone()
        pose[:, JAW] = mouth[:, :3]
        expression_delta = (mouth[:, 3:] - performance.expression) @ self._lower_face_projection
        return replace(performance, pose=pose, expression=performance.expression + expression_delta)

    def estimate_rest_pose(self, performance: Performance) -> Performance:
        """Return a one-frame performance with the median pose and expression of `performance` and a closed mouth.

        Trackers cannot fully separate identity shape from a constant expression. The rest pose captures that bias.
        """
        rotations = compute_skull_rotations(performance)
        central_frame_index = int((rotations - rotations.mean(0)).square().sum((1, 2)).argmin())
        pose = performance.pose.median(0).values
        pose[[ROOT, NECK]] = performance.pose[central_frame_index, [ROOT, NECK]]
        rest_pose = Performance(
            performance.expression.median(0).values[None], pose[None], performance.translation[[central_frame_index]]
        )

        mouth_parameters = get_mouth_parameters(performance)
        gaps = self.compute_lip_gap(mouth_parameters)
        closed_mouth = mouth_parameters[gaps <= gaps.quantile(_REST_GAP_QUANTILE)].mean(0, keepdim=True)
        # If the lips never close in `performance`, scale the estimate toward the neutral face's mouth.
        return self.replace_mouth(
            rest_pose, closed_mouth * _MAX_CLOSED_GAP / self.compute_lip_gap(closed_mouth).clamp(min=_MAX_CLOSED_GAP)
        )


def get_mouth_parameters(performance: Performance) -> Tensor:
    """Return the jaw's rotation vector concatenated with the expression coefficients, shape [T, 3 + E]."""
    return torch.cat([performance.pose[:, JAW], performance.expression], 1)


def compute_skull_rotations(performance: Performance) -> Tensor:
    """Return the skull's world-space rotation matrices, shape [T, 3, 3]."""
    root_rotations, neck_rotations = roma.rotvec_to_rotmat(performance.pose[:, [ROOT, NECK]]).unbind(1)
    return root_rotations @ neck_rotations


def _compute_lower_face_projection(head: HeadModel, landmark_basis: Tensor) -> Tensor:
    """Return the [E, E] matrix that maps expression coefficients to their component below the nose.

    It is needed because each FLAME expression component deforms the whole face.
    """
    heights = head.interpolate_landmarks(head.template)[:, 1]
    lower_face_weights = smoothstep(
        heights, float(heights[_LOWER_LID_INDICES].mean()) - 0.01, float(heights[landmarks.NOSE_TIP])
    )
    full_basis = landmark_basis.flatten(0, 1).double()
    lower_basis = (landmark_basis * lower_face_weights[:, None, None]).flatten(0, 1).double()
    gram = full_basis.T @ full_basis
    # Where the landmarks underdetermine the solution, regularize toward keeping or dropping each component entirely. A
    # component that moves no landmark is inside the mouth, so it is kept.
    lower_fraction = ((full_basis * lower_basis).sum(0) + 1e-12) / (gram.diagonal() + 1e-12)
    regularization = 1e-3 * gram.diagonal().mean() * torch.eye(len(gram))
    return torch.linalg.solve(
        gram + regularization, full_basis.T @ lower_basis + regularization * lower_fraction.round()
    ).T.float()
