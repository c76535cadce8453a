"""Initialization of the Gaussians before training."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import pad

from gswap_core.avatar.data import Gaussians
from gswap_core.avatar.dataset import TrainingView, compute_head_mask, gather_colors
from gswap_core.avatar.drawing import draw, pose_mesh
from gswap_core.avatar.surfels import bind_world_gaussians, create_surfels, sample_surface
from gswap_core.geometry.mesh_rasterizer import rasterize_mesh
from gswap_core.geometry.surface import SurfacePoints, compute_vertex_normals
from gswap_core.head.model import HeadModel, HeadPart
from gswap_core.head.regions import FaceRegions
from gswap_core.head.shading import create_look_at_camera
from gswap_core.image.color import LUMINANCE_WEIGHTS
from gswap_core.image.filters import sample_image
from gswap_core.image.ramps import smoothstep
from gswap_core.splat import compute_triangle_frames

MIRROR_X = torch.tensor([-1.0, 1.0, 1.0])
_HAIR_FRACTION, _HAIR_VIEW_COUNT, _NEIGHBOR_COUNT = 0.15, 4, 24
_SIDE_VIEW_DIRECTIONS = (
    (1.0, 0.0, 1.2),
    (-1.0, 0.0, 1.2),
    (1.0, 0.3, 0.3),
    (-1.0, 0.3, 0.3),
    (0.0, -0.7, 1.0),
    (0.0, 0.7, 1.0),
)
_SIDE_VIEW_LOSS_WEIGHT = 2.0
# Colors of the head parts that are not visible in any view, relative to the mean luminance of the face.
_UNOBSERVED_PART_COLORS = {
    HeadPart.EYEBALL: (1.2, 1.1, 1.05),
    HeadPart.EYE_SOCKET: (0.6, 0.25, 0.2),
    HeadPart.TEETH: (0.95, 0.85, 0.7),
    HeadPart.TONGUE: (0.3, 0.07, 0.07),
    HeadPart.MOUTH_CAVITY: (0.1, 0.025, 0.025),
}


def initialize_per_triangle(shaped_head: HeadModel) -> Gaussians:
    """Create the paper's initialization: one gray Gaussian of opacity 0.1 per triangle, with its center and size."""
    local_frames = compute_triangle_frames(shaped_head.template, shaped_head.faces)
    gray = torch.full((len(local_frames), 3), 0.214)
    means, scales = local_frames[:, :3], local_frames[:, 7:].expand(-1, 3)
    return bind_world_gaussians(local_frames, torch.arange(len(local_frames)), means, scales, gray, opacity=0.1)


def initialize_from_views(
    shaped_head: HeadModel, regions: FaceRegions, views: Sequence[TrainingView], gaussian_count: int
) -> tuple[Gaussians, list[TrainingView]]:
    """Create about `gaussian_count` skin and hair Gaussians colored from `views`, and return them with side views.

    The side views are renders of these Gaussians, with loss weights on the regions that `views` do not observe.
    Training on them preserves the inpainted skin colors, which fitting the silhouettes in the shot would otherwise
    corrupt.
    """
    face_weights = smoothstep(regions.face_sdf, -0.03, -0.005)
    front_facing_weights = smoothstep(compute_vertex_normals(shaped_head.template, shaped_head.faces)[:, 2], -0.5, 0.0)
    visibility = regions.skin.maximum((shaped_head.parts == HeadPart.EYEBALL) * front_facing_weights)
    density = 0.05 + visibility * (
        0.15 * front_facing_weights + face_weights + 2 * (regions.eyes + regions.lips).clamp(max=1)
    )
    skin_point_count = round(gaussian_count * (1 - _HAIR_FRACTION))
    triangle_density = density[shaped_head.faces].mean(1)
    points = sample_surface(shaped_head.template, shaped_head.faces, triangle_density, skin_point_count)
    # Drop the points below the neck's fade-out. The side views would preserve them while the shot's views remove them.
    mesh, camera = views[0].mesh, views[0].camera
    pixels = camera.project_points(points.interpolate_attributes(shaped_head.faces, mesh.vertices))
    points = points[sample_image(compute_head_mask(shaped_head, mesh, camera)[..., None], pixels)[:, 0] > 0.5]
    colors, confidence = gather_colors(shaped_head.faces, views, points)
    _inpaint_unobserved(shaped_head, points, colors, confidence, face_weights)
    gaussians = create_surfels(shaped_head.template, shaped_head.faces, points, colors, opacity=0.85)

    scalp_triangles = ((regions.skin > 0) & (regions.face_sdf < 0))[shaped_head.faces].all(1).nonzero()[:, 0]
    hair_count_per_view = round(gaussian_count * _HAIR_FRACTION / _HAIR_VIEW_COUNT)
    for view in views[:_HAIR_VIEW_COUNT]:
        gaussians += _initialize_hair(shaped_head, view, scalp_triangles, hair_count_per_view)
    uncertainty = pad(smoothstep(confidence, 0.4, 0.1), (0, len(gaussians) - len(points)))
    return gaussians, [
        _render_side_view(shaped_head, gaussians, uncertainty, views[0], direction)
        for direction in _SIDE_VIEW_DIRECTIONS
    ]


def _inpaint_unobserved(
    shaped_head: HeadModel, points: SurfacePoints, colors: Tensor, confidence: Tensor, face_weights: Tensor
) -> None:
    parts = shaped_head.parts[shaped_head.faces[points.triangles, 0]]
    observed_face_weights = confidence * points.interpolate_attributes(shaped_head.faces, face_weights)
    brightness = (
        observed_face_weights @ colors @ torch.tensor(LUMINANCE_WEIGHTS) / observed_face_weights.sum().clamp(min=1e-6)
    )
    for part, color in _UNOBSERVED_PART_COLORS.items():
        colors[(confidence < 0.01) & (parts == part)] = brightness * torch.tensor(color)

    # Unobserved skin gets the mean color of the nearest observed skin points, including their mirrored positions.
    positions = points.interpolate_attributes(shaped_head.faces, shaped_head.template)
    observed_mask = (parts == HeadPart.SKIN) & (confidence >= 0.06)
    unobserved_mask = (parts == HeadPart.SKIN) & (confidence < 0.06)
    if observed_mask.sum() > _NEIGHBOR_COUNT and unobserved_mask.any():
        tree = KDTree(torch.cat([positions[observed_mask], positions[observed_mask] * MIRROR_X]))
        _, nearest_indices = tree.query(positions[unobserved_mask], _NEIGHBOR_COUNT)
        colors[unobserved_mask] = colors[observed_mask][nearest_indices % int(observed_mask.sum())].mean(1)


def _render_side_view(
    shaped_head: HeadModel,
    gaussians: Gaussians,
    uncertainty: Tensor,
    reference_view: TrainingView,
    direction: tuple[float, ...],
) -> TrainingView:
    mesh, head_center = pose_mesh(shaped_head, shaped_head.create_rest_performance()), shaped_head.template.mean(0)
    camera = create_look_at_camera(head_center, torch.tensor(direction), 1.0, 0.36, reference_view.camera.width // 2)
    color, weights, alpha = draw(gaussians, mesh, camera, uncertainty[:, None]).split([3, 1, 1], 2)
    loss_weights = _SIDE_VIEW_LOSS_WEIGHT * weights[..., 0]
    return TrainingView(mesh, camera, torch.cat([color, alpha], 2).half(), loss_weights.half())


def _initialize_hair(
    shaped_head: HeadModel, view: TrainingView, scalp_triangles: Tensor, gaussian_count: int
) -> Gaussians:
    """Create Gaussians where the matte of `view` extends beyond the mesh, at the nearest scalp triangles' depth."""
    camera, target, local_frames = view.camera, view.target.float(), view.mesh.triangle_frames
    mesh_mask = rasterize_mesh(view.mesh.vertices, shaped_head.faces, camera).coverage_mask
    hair_mask = (target[..., 3] > 0.4) & (view.weights > 0) & ~mesh_mask
    stride = max(2, round(math.sqrt(int(hair_mask.sum()) / gaussian_count)))
    rows, columns = (hair_mask[::stride, ::stride].nonzero() * stride).unbind(1)
    pixels = torch.stack([columns, rows], 1) + 0.5

    projected_centers = camera.project_points(local_frames[scalp_triangles, :3])
    nearest_indices = torch.from_numpy(KDTree(projected_centers[:, :2]).query(pixels, k=8)[1])
    depth = projected_centers[nearest_indices, 2].mean(1, keepdim=True)
    camera_points = torch.cat([(pixels - camera.principal_point.float()) * depth / camera.focal_px, depth], 1)
    means = camera_points @ camera.camera_from_world[:3, :3] + camera.position
    triangles = scalp_triangles[KDTree(local_frames[scalp_triangles, :3]).query(means)[1]]
    scales = (0.6 * stride * depth / camera.focal_px).expand(-1, 3)
    colors = target[rows, columns, :3] / target[rows, columns, 3:]
    return bind_world_gaussians(local_frames, triangles, means, scales, colors, opacity=0.4)
