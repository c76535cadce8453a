"""A procedural roll-neck sweater mesh with shoulders, lofted around the neck of a head model."""

from __future__ import annotations

import math
from dataclasses import dataclass

import scipy.interpolate
import torch
from torch import Tensor

from gswap_core.head.model import NECK, ROOT, HeadModel, HeadPart
from gswap_core.image.ramps import smoothstep

_RADIAL_SEGMENT_COUNT, _RING_COUNT = 96, 56
# Height of the collar's rim at the neck joint's z coordinate, and its downward slope toward the front.
_COLLAR_HEIGHT, _COLLAR_SLOPE = -0.04, 0.33
# Control rings from the rim downward: the distance below the rim, and the half-width and half-depth offsets from the
# neck, in meters.
_PROFILE_CONTROL_POINTS = (
    (0.0, -0.008, -0.008),
    (-0.002, 0.002, 0.002),
    (0.004, 0.007, 0.007),
    (0.02, 0.009, 0.009),
    (0.034, 0.013, 0.012),
    (0.038, 0.012, 0.01),
    (0.045, 0.03, 0.018),
    (0.066, 0.085, 0.034),
    (0.088, 0.135, 0.046),
    (0.125, 0.168, 0.058),
    (0.2, 0.185, 0.07),
    (0.33, 0.195, 0.076),
)


@dataclass(frozen=True)
class Sweater:
    vertices: Tensor
    faces: Tensor
    skin_weights: Tensor
    """Skinning weights for the head's joints, shape [V, 5]."""
    rib_attributes: Tensor
    """Cosine and sine of the azimuth around the body, and the amplitude of the rib pattern, shape [V, 3]."""


def compute_depth_below_collar(points: Tensor) -> Tensor:
    """Return the vertical distance of `points` below the collar's rim in meters, negative above it."""
    return _COLLAR_HEIGHT - _COLLAR_SLOPE * points[..., 2] - points[..., 1]


def generate_sweater(head: HeadModel, neutral_vertices: Tensor) -> Sweater:
    """Generate a skinned sweater mesh fitted to the neck of `neutral_vertices`."""
    rim_mask = (compute_depth_below_collar(neutral_vertices).abs() < 0.006) & (head.parts == HeadPart.SKIN)
    rim_min, rim_max = neutral_vertices[rim_mask].aminmax(dim=0)
    spline = scipy.interpolate.PchipInterpolator(range(len(_PROFILE_CONTROL_POINTS)), _PROFILE_CONTROL_POINTS)
    vertical_offset, width_offset, depth_offset = (
        torch.tensor(spline(torch.linspace(0, len(_PROFILE_CONTROL_POINTS) - 1, _RING_COUNT))).float().T[..., None]
    )
    angle = torch.arange(_RADIAL_SEGMENT_COUNT) * math.tau / _RADIAL_SEGMENT_COUNT
    fold_displacement = (
        0.003
        * smoothstep(vertical_offset, 0.04, 0.16)
        * ((9 * angle + 25 * vertical_offset).sin() + (14 * angle - 40 * vertical_offset).sin() / 2)
    )
    x = ((rim_max[0] - rim_min[0]) / 2 + width_offset + fold_displacement) * angle.sin()
    z = (rim_max[2] + rim_min[2]) / 2 + ((rim_max[2] - rim_min[2]) / 2 + depth_offset + fold_displacement) * angle.cos()
    # Offset the chest backward, so that it is below the back of the neck instead of the throat.
    z = z - 0.02 * smoothstep(vertical_offset, 0.04, 0.1)
    y = _COLLAR_HEIGHT - _COLLAR_SLOPE * z - vertical_offset

    index_grid = torch.arange(_RING_COUNT * _RADIAL_SEGMENT_COUNT).view(_RING_COUNT, _RADIAL_SEGMENT_COUNT)
    quads = torch.stack(
        [index_grid[:-1], index_grid[1:], index_grid[1:].roll(-1, 1), index_grid[:-1].roll(-1, 1)], 2
    ).flatten(0, 1)
    skin_weights = torch.zeros(_RING_COUNT, _RADIAL_SEGMENT_COUNT, 5)
    skin_weights[..., NECK] = (1 - head.skin_weights[rim_mask, ROOT].mean()) * smoothstep(vertical_offset, 0.06, 0.0)
    skin_weights[..., ROOT] = 1 - skin_weights[..., NECK]
    rib_attributes = torch.broadcast_tensors(
        angle.cos(), angle.sin(), 0.06 + 0.2 * smoothstep(vertical_offset, 0.04, 0.036)
    )
    return Sweater(
        torch.stack([x, y, z], 2).flatten(0, 1),
        torch.cat([quads[:, [0, 1, 2]], quads[:, [0, 2, 3]]]),
        skin_weights.flatten(0, 1),
        torch.stack(rib_attributes, 2).flatten(0, 1),
    )


def compute_rib_brightness(rib_attributes: Tensor) -> Tensor:
    """Return the brightness factor [P, 1] of the rib pattern at interpolated values of `Sweater.rib_attributes`."""
    return 1 + rib_attributes[:, 2:] * (70 * torch.atan2(rib_attributes[:, 1:2], rib_attributes[:, :1])).sin()
