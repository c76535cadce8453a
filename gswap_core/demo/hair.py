"""Procedural hair: guide curves over the scalp, each with a clump of strands rendered as thin Gaussians."""

from __future__ import annotations

from dataclasses import dataclass

import scipy.spatial
import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, normalize, pad

from gswap_core import splat
from gswap_core.demo.subjects import Hairstyle
from gswap_core.geometry.cameras import Cameras
from gswap_core.geometry.mesh_rasterizer import Fragments
from gswap_core.geometry.surface import compute_area_vectors, sample_triangle_points
from gswap_core.head.model import HeadModel
from gswap_core.head.procedural_texture import compute_scalp_mask
from gswap_core.image.ramps import smoothstep

_GUIDE_CURVE_COUNT, _STRANDS_PER_GUIDE = 700, 7
_SEGMENT_LENGTH, _CLUMP_RADIUS, _STRAND_RADIUS = 0.011, 0.003, 0.00028


@dataclass(frozen=True)
class Hair:
    """L guide curves of S points each, and their strands, in the head's rest space."""

    guide_curves: Tensor
    """Points of the guide curves, shape [L, S, 3]."""
    normals: Tensor
    """Normals that point away from the head, shape [L, S, 3]."""
    strands: Tensor
    """Points of the strands, shape [L, strands, S, 3]."""
    tints: Tensor
    """Brightness factor of each strand, shape [L, strands, 1, 1]."""

    def build_shadow_ribbons(self) -> tuple[Tensor, Tensor]:
        """Return the vertices and faces of a triangle strip along each guide curve, for shadow casting."""
        lateral_offsets = (
            _CLUMP_RADIUS / 2 * normalize(torch.linalg.cross(self.normals, _compute_tangents(self.guide_curves)), dim=2)
        )
        vertices = torch.stack([self.guide_curves - lateral_offsets, self.guide_curves + lateral_offsets], 2)
        corners = torch.arange(vertices[..., 0].numel()).view(vertices.shape[:3])[:, :-1, 0].flatten()[:, None]
        return vertices.flatten(0, 2), (corners + torch.tensor([0, 1, 2, 1, 3, 2])).view(-1, 3)


def generate_hair(head: HeadModel, neutral_vertices: Tensor, style: Hairstyle, seed: int) -> Hair:
    """Generate guide curves and strands in `style` on the scalp of `neutral_vertices`."""
    generator = torch.Generator().manual_seed(seed)
    is_scalp = compute_scalp_mask(head)[head.faces].mean(1) > 0.5
    scalp_areas = compute_area_vectors(neutral_vertices, head.faces).norm(dim=1) * is_scalp
    dither = torch.rand(len(scalp_areas), generator=generator)
    root_counts = (scalp_areas * _GUIDE_CURVE_COUNT / scalp_areas.sum() + dither).long()
    root_points = sample_triangle_points(neutral_vertices, head.faces, root_counts)
    roots = root_points.interpolate_attributes(head.faces, neutral_vertices)
    guide_curves, normals = _generate_guide_curves(roots, style, generator)

    curve_parameter = torch.linspace(0, 1, guide_curves.shape[1])[:, None]
    root_offsets, tip_offsets = _CLUMP_RADIUS * torch.randn(
        2, len(guide_curves), _STRANDS_PER_GUIDE, 1, 3, generator=generator
    )
    offsets = root_offsets * (1 - 0.7 * curve_parameter) + 0.5 * tip_offsets * curve_parameter**2
    # Reduce the normal component of the offsets, so that strands are displaced mainly tangentially to the scalp.
    offsets -= 0.8 * normals[:, None] * (offsets * normals[:, None]).sum(3, keepdim=True)
    clump_tints, strand_tints = (
        torch.randn(len(guide_curves), count, 1, 1, generator=generator) for count in (1, _STRANDS_PER_GUIDE)
    )
    return Hair(guide_curves, normals, guide_curves[:, None] + offsets, (0.2 * clump_tints + 0.3 * strand_tints).exp())


def _generate_guide_curves(roots: Tensor, style: Hairstyle, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return the points and normals of guide curves integrated from `roots` along the comb direction.

    Each curve converges to a random target height above the convex hull of `roots`.
    """
    hull_planes = torch.tensor(scipy.spatial.ConvexHull(roots).equations).float()

    def query_hull(points: Tensor) -> tuple[Tensor, Tensor]:
        heights, nearest_plane_indices = (pad(points, (0, 1), value=1) @ hull_planes.T).topk(12)
        return normalize(hull_planes[nearest_plane_indices, :3].mean(1), dim=1), heights[:, :1]

    crown_weight = smoothstep(roots[:, 1:2] - roots[:, 1].max(), -0.085, -0.035)
    length, target_height = torch.rand(2, len(roots), 1, generator=generator)
    length = (style.side_length + (style.top_length - style.side_length) * crown_weight) * (0.8 + 0.2 * length)
    target_height = style.volume * (0.3 + 0.7 * crown_weight) * (0.45 + 0.55 * target_height)
    parting_sign = (roots[:, 0] - style.parting_offset).sign()
    comb_direction = torch.stack(
        [
            parting_sign * (1 - style.backward_fraction),
            crown_weight[:, 0] - 1,
            torch.full_like(parting_sign, -style.backward_fraction),
        ],
        1,
    )
    # Add an upward component to the direction of the curves at the front hairline.
    comb_direction[:, 1] += 0.8 * crown_weight[:, 0] * smoothstep(roots[:, 2] - roots[:, 2].max(), -0.05, 0.0)
    comb_direction += 0.08 * torch.randn(comb_direction.shape, generator=generator)

    step_count = max(6, round(style.top_length / _SEGMENT_LENGTH))
    points, normals = [roots], [query_hull(roots)[0]]
    for step in range(1, step_count + 1):
        arc_length = length * step / step_count
        gravity_fraction = style.gravity_weight * smoothstep(arc_length, 0.02, 0.14)
        direction = comb_direction * (1 - gravity_fraction) + gravity_fraction * torch.tensor([0.0, -3.0, 0.0])
        direction -= normals[-1] * (direction * normals[-1]).sum(1, keepdim=True).clamp(max=0)
        point = points[-1] + normalize(direction, dim=1) * length / step_count
        normal, height = query_hull(point)
        height_correction = target_height * (1 - (-arc_length / 0.015).exp()) - height
        # Follow the hull where its normal points upward. Elsewhere, correct only outward, so that gravity determines
        # the shape below the crown.
        points.append(point + normal * torch.where(normal[:, 1:2] > 0.1, height_correction, height_correction.relu()))
        normals.append(normal)
    return torch.stack(points, 1), torch.stack(normals, 1)


def _compute_tangents(curves: Tensor) -> Tensor:
    return normalize(torch.gradient(curves, dim=-2)[0], dim=-1)


def render_hair(
    hair: Hair, color: Tensor, irradiance: Tensor, key_direction: Tensor, camera: Cameras, body_fragments: Fragments
) -> tuple[Tensor, Tensor]:
    """Return premultiplied RGBA images [H, W, 4] of all the hair and of the hair in front of the body.

    `body_fragments` is rasterized at twice the resolution. `camera` and `key_direction` are in head space. `irradiance`
    has shape [L, S, 3].
    """
    centers, segments = (hair.strands[:, :, 1:] + hair.strands[:, :, :-1]) / 2, hair.strands.diff(dim=2)
    tangents = normalize(segments, dim=3)
    # Kajiya-Kay shading: the specular term peaks where the tangent is perpendicular to the half vector.
    half_vectors = normalize(normalize(camera.position - centers, dim=3) + key_direction, dim=3)
    specular = (-40 * (tangents * half_vectors).sum(3, keepdim=True).square()).exp()
    colors = irradiance[:, None, 1:] * hair.tints * (color + specular * (0.035 + 0.7 * color))

    centers, segments, tangents, colors = (values.flatten(0, 2) for values in (centers, segments, tangents, colors))
    projected = camera.project_points(centers)
    visibility = body_fragments.compute_visibility(projected * torch.tensor([2, 2, 1]), 0.002)
    x, y, z = tangents.unbind(1)
    quats = torch.stack([1 + x, torch.zeros_like(x), -z, y], 1)
    scales = pad(0.55 * segments.norm(dim=1, keepdim=True), (0, 2), value=_STRAND_RADIUS)
    values = torch.cat([colors, projected[:, 2:]], 1)
    visible_render = splat.rasterize_splats(centers, quats, scales, 0.8 * visibility, values, camera)
    # Apply a per-pixel depth test, since a segment with a visible center can still extend behind the head.
    body_depth = -max_pool2d(-body_fragments.depth.clamp(max=1e3)[None], 2)[0]
    in_front = visible_render[..., 3] < (body_depth + 0.02) * visible_render[..., 4]
    full_render = splat.rasterize_splats(centers, quats, scales, torch.full_like(x, 0.8), colors, camera)
    return full_render, visible_render[..., [0, 1, 2, 4]] * in_front[..., None]
