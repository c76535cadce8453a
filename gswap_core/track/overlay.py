"""A wireframe overlay of the tracked head on the head crops."""

from __future__ import annotations

from collections.abc import Iterator

import cv2
import numpy as np
import torch

from gswap_core import progress
from gswap_core.geometry.mesh_rasterizer import rasterize_mesh
from gswap_core.head.model import HeadModel
from gswap_core.image.color import linear_to_srgb8
from gswap_core.track.tracks import HeadCrops, HeadTrack

OVERLAY_SIZE = 720
_SUBPIXEL_BITS = 4


def render_wireframe_frames(head: HeadModel, head_crops: HeadCrops, track: HeadTrack) -> Iterator[np.ndarray]:
    """Yield the crop of each tracked frame with the wireframe blended over it, as display RGB uint8."""
    edges = torch.stack([head.faces, head.faces.roll(-1, 1)], 2)
    # Omitting each triangle's longest edge recovers the quads from which the mesh was triangulated.
    short_edge_indices = head.template[edges].diff(dim=2).norm(dim=3)[..., 0].argsort(1)[:, :2]
    edges = edges[torch.arange(len(edges))[:, None], short_edge_indices].flatten(0, 1).sort(1).values.unique(dim=0)
    for frame_index in progress.report_progress(range(len(head_crops)), "Drawing the wireframe"):
        camera = head_crops.get_crop_camera(track.camera, frame_index, OVERLAY_SIZE)
        vertices = head.pose_vertices(track.neutral_vertices, track.performance[[frame_index]])[0]
        projected = camera.project_points(vertices)
        visible_edges = rasterize_mesh(vertices, head.faces, camera).compute_visibility(projected, 0.002)[edges].all(1)
        lines = ((projected[edges[visible_edges], :2] - 0.5) * 2**_SUBPIXEL_BITS).round().int().numpy()
        image = np.ascontiguousarray(linear_to_srgb8(head_crops.get_crop(frame_index, OVERLAY_SIZE)[..., :3].numpy()))
        wireframe_image = cv2.polylines(
            image.copy(), list(lines), False, (90, 255, 200), 1, cv2.LINE_AA, _SUBPIXEL_BITS
        )
        yield cv2.addWeighted(image, 0.65, wireframe_image, 0.35, 0)
