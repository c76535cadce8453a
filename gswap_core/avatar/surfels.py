"""Construction of triangle-bound Gaussians from world-space positions, scales and colors."""

from __future__ import annotations

import math

import roma
import torch
from torch import Tensor

from gswap_core.avatar.data import Gaussians
from gswap_core.geometry.surface import SurfacePoints, compute_area_vectors, sample_triangle_points
from gswap_core.image.color import linear_to_srgb
from gswap_core.splat import compute_triangle_frames
from gswap_core.splat.constants import SH_C0

# A surfel's standard deviation relative to the point spacing, and its thickness relative to its width.
_SURFEL_WIDTH, _SURFEL_THICKNESS = 0.62, 0.15


def linear_rgb_to_sh(linear_rgb: Tensor) -> Tensor:
    """Convert `linear_rgb` [N, 3] to view-independent spherical harmonic coefficients, shape [N, 4, 3]."""
    return torch.nn.functional.pad(((linear_to_srgb(linear_rgb) - 0.5) / SH_C0)[:, None], (0, 0, 0, 3))


def bind_world_gaussians(
    local_frames: Tensor, triangles: Tensor, means: Tensor, scales: Tensor, colors: Tensor, opacity: float
) -> Gaussians:
    """Create Gaussians bound to `triangles` at the world positions `means` [N, 3].

    `scales` [N, 3] are in meters along the axes of each triangle's frame in `local_frames`.
    """
    origins, quats, triangle_sizes = local_frames[triangles].split([3, 4, 1], 1)
    local_offsets = roma.quat_action(roma.quat_conjugation(quats.roll(-1, 1)), means - origins, is_normalized=True)
    identity_quats = torch.eye(1, 4).repeat(len(triangles), 1)
    logits = torch.full((len(triangles),), math.log(opacity / (1 - opacity)))
    return Gaussians(
        triangles,
        local_offsets / triangle_sizes,
        identity_quats,
        (scales / triangle_sizes).log(),
        logits,
        linear_rgb_to_sh(colors),
    )


def sample_surface(vertices: Tensor, faces: Tensor, density: Tensor, point_count: int) -> SurfacePoints:
    """Sample about `point_count` surface points, distributed in proportion to triangle area times `density` [F].

    Every triangle with a positive `density` gets at least one point.
    """
    weighted_areas = compute_area_vectors(vertices, faces).norm(dim=1) * density
    triangle_point_counts = (weighted_areas * point_count / weighted_areas.sum()).round().clamp(min=1).long()
    return sample_triangle_points(vertices, faces, triangle_point_counts * (density > 0))


def create_surfels(vertices: Tensor, faces: Tensor, points: SurfacePoints, colors: Tensor, opacity: float) -> Gaussians:
    """Create flat Gaussians at `points`, sized and oriented so that those on each triangle cover it."""
    local_frames = compute_triangle_frames(vertices, faces)
    _, quats, _ = local_frames.split([3, 4, 1], 1)
    corners = (vertices[faces] - local_frames[:, None, :3]) @ roma.unitquat_to_rotmat(quats.roll(-1, 1))
    # The covariance of a uniform distribution over a triangle is 1/12 of the summed second moments of its corners.
    variances, axes = torch.linalg.eigh(corners[..., :2].mT @ corners[..., :2] / 12)
    minor_std, major_std = variances.clamp(min=1e-12).sqrt().unbind(1)
    triangle_point_counts = torch.bincount(points.triangles, minlength=len(faces)).clamp(min=1)
    spacing = (compute_area_vectors(vertices, faces).norm(dim=1).clamp(min=1e-12) / triangle_point_counts).sqrt()
    # Many points are spaced isotropically in any triangle, but with few points the surfels must match its elongation.
    anisotropy = (major_std / minor_std / triangle_point_counts).clamp(min=1).sqrt()
    scales = (
        _SURFEL_WIDTH * spacing[:, None] * torch.stack([anisotropy, 1 / anisotropy, _SURFEL_THICKNESS / anisotropy], 1)
    )
    half_angles = torch.atan2(axes[:, 1, 1], axes[:, 0, 1])[points.triangles] / 2
    means = points.interpolate_attributes(faces, vertices)
    gaussians = bind_world_gaussians(local_frames, points.triangles, means, scales[points.triangles], colors, opacity)
    gaussians.quats[:, 0], gaussians.quats[:, 3] = half_angles.cos(), half_angles.sin()
    return gaussians
