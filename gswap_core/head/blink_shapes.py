"""Blink blendshapes for a head model whose expression basis cannot close the eyes."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from gswap_core.geometry import landmarks
from gswap_core.head.model import LEFT_EYE, RIGHT_EYE, HeadModel, HeadPart
from gswap_core.image.ramps import smoothstep

# Fraction of the eye aperture that each eyelid closes. The sum exceeds 1, so that the closed eyelids leave no gap.
_UPPER_LID_FRACTION, _LOWER_LID_FRACTION = 0.9, 0.18
# Falloff of an eyelid's influence on the skin: angle from its edge in radians, and radial distance in meters.
_FALLOFF_ANGLE, _FALLOFF_DISTANCE = 0.9, 0.011


def compute_blink_basis(head: HeadModel) -> Tensor:
    """Return the left and right blink blendshapes [V, 3, 2], which rotate the eyelids about the eyeball center."""
    left_offsets = _compute_blink_offsets(head, LEFT_EYE, landmarks.LEFT_EYE)
    right_offsets = _compute_blink_offsets(head, RIGHT_EYE, landmarks.RIGHT_EYE)
    return torch.stack([left_offsets, right_offsets], 2)


def _compute_blink_offsets(head: HeadModel, joint: int, contour: list[int]) -> Tensor:
    eye_center = head.joint_regressor[joint] @ head.template
    x, y, z = (head.template - eye_center).unbind(1)
    contour_points = head.interpolate_landmarks(head.template)[contour + contour[:1]] - eye_center

    def interpolate_eyelid(eyelid_points: Tensor) -> tuple[Tensor, Tensor]:
        """Interpolate the eyelid edge's elevation angle and radius at the x coordinate of each vertex."""
        eyelid_points = eyelid_points[eyelid_points[:, 0].argsort()]
        elevation = torch.atan2(eyelid_points[:, 1], eyelid_points[:, 2])
        radius = torch.hypot(eyelid_points[:, 1], eyelid_points[:, 2])
        interpolated = torch.tensor(
            np.array([np.interp(x, eyelid_points[:, 0], values) for values in (elevation, radius)])
        )
        return interpolated[0].float(), interpolated[1].float()

    upper_elevation, upper_radius = interpolate_eyelid(contour_points[:9])
    lower_elevation, _ = interpolate_eyelid(contour_points[8:])
    elevation, radius = torch.atan2(y, z), torch.hypot(y, z)
    aperture_angle = (upper_elevation - lower_elevation).clamp(min=0)
    upper_weight = _UPPER_LID_FRACTION * smoothstep(elevation - upper_elevation, _FALLOFF_ANGLE, 0)
    lower_weight = _LOWER_LID_FRACTION * smoothstep(lower_elevation - elevation, _FALLOFF_ANGLE / 2, 0)
    rotation_angle = aperture_angle * torch.where(
        elevation > (upper_elevation + lower_elevation) / 2, -upper_weight, lower_weight
    )
    rotation_angle *= smoothstep(radius - upper_radius, _FALLOFF_DISTANCE, 0.003) * (head.parts != HeadPart.EYEBALL)
    closed_elevation = elevation + rotation_angle
    offsets = [torch.zeros_like(x), radius * closed_elevation.sin() - y, radius * closed_elevation.cos() - z]
    return torch.stack(offsets, 1) * (rotation_angle != 0)[:, None]
