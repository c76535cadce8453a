"""Procedural Gaussians for the teeth, tongue and mouth cavity.

These remain valid for any keyframed pose, unlike Gaussians trained on one view angle and a few jaw openings.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gswap_core.avatar.data import Gaussians
from gswap_core.avatar.surfels import create_surfels, sample_surface
from gswap_core.head.model import JAW, HeadModel, HeadPart
from gswap_core.head.shading import compute_irradiance, sample_sphere_directions

_GAUSSIAN_COUNT, _OPEN_JAW_RADIANS = 12_000, 0.22
# The horizontal distances from the midline to the gaps between the upper and between the lower teeth, in meters.
_TOOTH_GAP_OFFSETS = ((0.0, 0.0085, 0.0145, 0.0195, 0.0228, 0.0255), (0.0, 0.0053, 0.0108, 0.016, 0.02, 0.0235))
_TOOTH_GAP_WIDTH = 0.0005
# Linear RGB colors relative to the white point.
_PART_COLORS = {
    HeadPart.TEETH: (1.0, 0.94, 0.8),
    HeadPart.TONGUE: (0.42, 0.11, 0.11),
    HeadPart.MOUTH_CAVITY: (0.25, 0.055, 0.055),
}


def create_mouth_gaussians(rig: HeadModel, sclera_color: Tensor, skin_color: Tensor) -> Gaussians:
    """Create Gaussians on the mouth interior of `rig`, shaded by the light that enters between open lips.

    `sclera_color` and `skin_color` are in linear RGB, shape [3].
    """
    # The eyes are shadowed, so make the teeth brighter than both the sclera and the skin.
    brightness = torch.maximum(1.5 * sclera_color.max(), 1.15 * skin_color.max()).clamp(max=0.85)
    white_point = brightness * (skin_color / skin_color.max().clamp(min=1e-6)) ** 0.25
    performance = rig.create_rest_performance()
    performance.pose[0, JAW, 0] = _OPEN_JAW_RADIANS
    light_directions = normalize(torch.tensor([0.0, -0.1, 1.0]) + 0.6 * sample_sphere_directions(12), dim=1)
    irradiance = compute_irradiance(rig.pose_vertices(rig.template, performance)[0], rig.faces, light_directions).mean(
        1
    )
    is_tooth, is_mouth_interior = rig.parts == HeadPart.TEETH, rig.parts >= HeadPart.TEETH
    # Teeth that the lips occlude in this pose are visible in a smile, so the front teeth get a minimum irradiance.
    front_weights = ((rig.template[:, 2] - rig.template[is_tooth, 2].max()) / 0.018).exp().clamp(max=1)
    irradiance = (
        0.3 * (irradiance / irradiance[is_mouth_interior].quantile(0.95).clamp(min=1e-3)).clamp(max=1)
        + 0.75 * front_weights
        + 0.03
    )

    colors = torch.zeros_like(rig.template)
    for part, color in _PART_COLORS.items():
        colors[rig.parts == part] = white_point * torch.tensor(color)
    points = sample_surface(
        rig.template,
        rig.faces,
        (is_mouth_interior * (0.2 + 3 * front_weights**2 * is_tooth))[rig.faces].amin(1),
        _GAUSSIAN_COUNT,
    )
    midline_offsets = rig.template[:, 0] - rig.template[is_tooth, 0].mean()
    vertex_attributes = torch.cat(
        [colors * irradiance[:, None], torch.stack([midline_offsets, is_tooth, rig.skin_weights[:, JAW]], 1)], 1
    )
    colors, midline_offsets, tooth_weights, jaw_weights = points.interpolate_attributes(
        rig.faces, vertex_attributes
    ).split([3, 1, 1, 1], 1)
    gap_distances = (
        (midline_offsets.abs() - torch.tensor(_TOOTH_GAP_OFFSETS)[(jaw_weights[:, 0] > 0.5).long()])
        .abs()
        .amin(1, keepdim=True)
    )
    return create_surfels(
        rig.template,
        rig.faces,
        points,
        colors * (1 - 0.7 * tooth_weights * (-gap_distances / _TOOTH_GAP_WIDTH).exp()),
        0.95,
    )
