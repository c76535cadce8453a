"""Selection and preprocessing of a shot's frames as training views."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gswap_core import progress
from gswap_core.avatar.drawing import PosedMesh, pose_mesh
from gswap_core.geometry import landmarks
from gswap_core.geometry.cameras import Cameras
from gswap_core.geometry.mesh_rasterizer import rasterize_mesh
from gswap_core.geometry.surface import SurfacePoints, compute_vertex_normals
from gswap_core.head.model import HeadModel
from gswap_core.image.alpha import estimate_foreground
from gswap_core.image.filters import make_pixel_grid, sample_image
from gswap_core.image.ramps import smoothstep
from gswap_core.track.tracks import HeadCrops, HeadTrack
from gswap_core.utils.parallel import map_ordered


@dataclass(frozen=True)
class TrainingView:
    mesh: PosedMesh
    camera: Cameras
    target: Tensor
    """The target image of the head and neck, as premultiplied linear RGBA, float16, shape [S, S, 4]."""
    weights: Tensor
    """Per-pixel loss weights, float16, shape [S, S]. They are 0 where the head is held out or outside the plate."""


def select_keyframes(head: HeadModel, track: HeadTrack, frame_indices: Tensor, max_frame_count: int) -> Tensor:
    """Select up to `max_frame_count` of `frame_indices` by farthest-point sampling of expression and pose.

    The first selected frame is the one nearest to the median.
    """
    performance = track.performance[frame_indices]
    # Each feature is scaled to the approximate displacement of the face that it causes, in meters.
    expression_scales = head.interpolate_landmarks(head.expression_basis).norm(dim=1).amax(0)
    features = torch.cat([performance.expression * expression_scales, performance.pose.flatten(1) * 0.06], 1)
    selected_indices = [int((features - features.median(0).values).norm(dim=1).argmin())]
    min_distances = torch.full((len(frame_indices),), torch.inf)
    while len(selected_indices) < min(max_frame_count, len(frame_indices)):
        min_distances = min_distances.minimum((features - features[selected_indices[-1]]).norm(dim=1))
        min_distances[selected_indices[-1]] = -1
        selected_indices.append(int(min_distances.argmax()))
    return frame_indices[selected_indices]


def make_views(
    shaped_head: HeadModel,
    head_crops: HeadCrops,
    track: HeadTrack,
    frame_indices: Sequence[int],
    task: str,
    extra_vertex_weights: Tensor | None = None,
) -> list[TrainingView]:
    views = map_ordered(
        lambda frame_index: make_view(shaped_head, head_crops, track, frame_index, extra_vertex_weights), frame_indices
    )
    return list(progress.report_progress(views, task, len(frame_indices)))


def make_view(
    shaped_head: HeadModel,
    head_crops: HeadCrops,
    track: HeadTrack,
    frame_index: int,
    extra_vertex_weights: Tensor | None = None,
) -> TrainingView:
    """Build the training view of the frame at `frame_index`.

    `extra_vertex_weights` [V] is interpolated over the rasterized mesh, and the loss weights are multiplied by 1 plus
    the result.
    """
    mesh = pose_mesh(shaped_head, track.performance[[frame_index]])
    camera = head_crops.get_crop_camera(track.camera, frame_index)
    color, matte = head_crops.get_crop(frame_index).split([3, 1], 2)
    head_mask = compute_head_mask(shaped_head, mesh, camera)
    target = estimate_foreground(color.clamp(min=0), matte) * head_mask[..., None]
    # The faded part of the neck keeps its loss weight outside the plate, so it is trained to be transparent there too.
    faded_outside_plate = (head_mask < 0.5) & ~head_crops.compute_in_frame_mask(frame_index, head_crops.size)
    valid_mask = head_crops.compute_valid_mask(frame_index, head_crops.size)
    weights = (valid_mask | (head_mask == 0) | faded_outside_plate).float()
    if extra_vertex_weights is not None:
        fragments = rasterize_mesh(mesh.vertices, shaped_head.faces, camera)
        extra_pixel_weights = fragments.interpolate_attributes(shaped_head.faces, extra_vertex_weights[:, None])
        weights *= 1 + torch.from_numpy(extra_pixel_weights[0])
    return TrainingView(mesh, camera, target.half(), weights.half())


def compute_head_mask(shaped_head: HeadModel, mesh: PosedMesh, camera: Cameras) -> Tensor:
    """Return a soft mask [S, S] that is 1 over the head, hair and neck, and falls to 0 over the body.

    The body is excluded because it does not move with the head.
    """
    heights = shaped_head.template[:, 1]
    head_top, neck_base = (
        camera.project_points(mesh.vertices[vertex_mask].mean(0))
        for vertex_mask in (heights > heights.max() - 0.03, heights < heights.min() + 0.03)
    )
    chin = camera.project_points(shaped_head.interpolate_landmarks(mesh.vertices)[landmarks.CHIN])
    down_direction = normalize(neck_base[:2] - head_top[:2], dim=0)
    meters_per_pixel = neck_base[2] / float(camera.focal_px)
    offsets = (make_pixel_grid(camera.height, camera.width) - neck_base[:2]) * meters_per_pixel
    vertical_offsets = offsets @ down_direction
    lateral_distances = (offsets @ torch.stack([down_direction[1], -down_direction[0]])).abs()
    chin_level = float((chin[:2] - neck_base[:2]) @ down_direction * meters_per_pixel)
    fade_end = max(0.01, chin_level + 0.045)
    below_chin_mask = smoothstep(vertical_offsets, chin_level - 0.01, chin_level + 0.02)
    shoulder_mask = below_chin_mask * smoothstep(lateral_distances, 0.085, 0.125)
    return smoothstep(vertical_offsets, fade_end, fade_end - 0.02) * (1 - shoulder_mask)


def project_surface_points(
    faces: Tensor, vertices: Tensor, camera: Cameras, points: SurfacePoints
) -> tuple[Tensor, Tensor]:
    """Return the pixel x, pixel y and depth of `points` [P, 3], and the cosine of each viewing angle [P].

    The cosine is 0 for occluded and back-facing points.
    """
    positions = points.interpolate_attributes(faces, vertices)
    normals = normalize(points.interpolate_attributes(faces, compute_vertex_normals(vertices, faces)), dim=1)
    view_cosines = (normals * normalize(camera.position - positions, dim=1)).sum(1).clamp(min=0)
    projected = camera.project_points(positions)
    # The depth tolerance allows for a sloped surface, since the z-buffer is sampled up to one pixel from each point.
    meters_per_pixel = float(projected[:, 2].mean()) / float(camera.focal_px)
    visible = rasterize_mesh(vertices, faces, camera).compute_visibility(projected, 0.0005 + 2 * meters_per_pixel)
    return projected, view_cosines * visible


def gather_colors(faces: Tensor, views: Sequence[TrainingView], points: SurfacePoints) -> tuple[Tensor, Tensor]:
    """Return the weighted mean linear color [P, 3] of `points` over `views`, and its confidence [P] from 0 to 1."""
    weighted_sums = torch.zeros(len(points), 4)
    for view in views:
        projected, view_cosines = project_surface_points(faces, view.mesh.vertices, view.camera, points)
        samples = sample_image(torch.cat([view.target, view.weights[..., None].clamp(max=1)], 2).float(), projected)
        weighted_sums += samples[:, :4] * samples[:, 4:] * view_cosines[:, None].square()
    return weighted_sums[:, :3] / weighted_sums[:, 3:].clamp(min=1e-6), weighted_sums[:, 3] / len(views)
