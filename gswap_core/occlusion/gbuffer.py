"""G-buffers: the color of each head crop, with per-pixel attributes rasterized from the tracked mesh."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch.nn.functional import normalize

from gswap_core.geometry import landmarks
from gswap_core.geometry.mesh_rasterizer import rasterize_mesh
from gswap_core.geometry.surface import compute_vertex_normals
from gswap_core.head.model import HeadModel
from gswap_core.head.parameterization import compute_signed_distance, project_to_uv
from gswap_core.head.regions import compute_face_regions
from gswap_core.image.color import LUMINANCE_WEIGHTS
from gswap_core.image.pixel_kernels import linear_to_srgb
from gswap_core.image.ramps import smoothstep
from gswap_core.occlusion.analysis_image import ANALYSIS_SIZE
from gswap_core.occlusion.log_opponent import srgb_to_log_opponent
from gswap_core.track.tracks import HeadCrops, HeadTrack
from gswap_core.utils.frame_range import sample_indices

# Side of the head's UV map in texels, which gives about one texel per face pixel.
UV_MAP_SIZE = 352
# The exposure of the crops is normalized so that the face has this luminance.
_TARGET_FACE_LUMINANCE = 0.25


@dataclass(frozen=True)
class GBuffer:
    """The color and mesh attributes of one crop, as images [ANALYSIS_SIZE, ANALYSIS_SIZE, ...]."""

    log_opponent_color: np.ndarray
    valid_mask: np.ndarray
    texel_coordinates: np.ndarray
    """Position of each pixel in the UV map, in texels."""
    normals: np.ndarray
    view_cosine: np.ndarray
    """Cosine between the surface normal and the view direction; 0 outside the head."""
    face_sdf: np.ndarray
    """Signed distance to the face outline in meters, positive inside; -1 outside the head."""
    stable_mask: np.ndarray
    """1 on the skin and the scalp; 0 toward the collar, and in the eyes and the mouth, whose appearance varies."""
    skin_mask: np.ndarray
    """1 on facial skin, excluding the eyes, brows, lips and beard region."""


class GBufferSequence:
    """The G-buffers of a shot, computed on demand by frame index."""

    def __init__(self, head: HeadModel, head_crops: HeadCrops, track: HeadTrack) -> None:
        self._head, self._head_crops, self._track = head, head_crops, track
        regions, face_landmarks = compute_face_regions(head), head.interpolate_landmarks(head.template)
        contours = landmarks.LEFT_EYE, landmarks.RIGHT_EYE, landmarks.INNER_LIPS
        aperture_sdf = torch.stack(
            [compute_signed_distance(head, contour, head.template) for contour in contours]
        ).amax(0)
        above_neck = smoothstep(regions.face_sdf, -0.012, -0.004).maximum(
            smoothstep(head.template[:, 1] - face_landmarks[landmarks.LEFT_BROW, 1].mean(), -0.01, 0.01)
        )
        stable_mask = smoothstep(aperture_sdf, -0.003, -0.006) * regions.skin * above_neck
        skin_mask = regions.featureless_skin * (1 - regions.beard) * (regions.face_sdf > 0)
        region_attributes = torch.stack([regions.face_sdf, stable_mask, skin_mask], 1)
        self._vertex_attributes = torch.cat([project_to_uv(head, head.template) * UV_MAP_SIZE, region_attributes], 1)
        luminance = np.median(
            [self._measure_face_luminance(frame_index) for frame_index in self.sample_frame_indices(8)]
        )
        self._exposure = _TARGET_FACE_LUMINANCE / max(float(luminance), 1e-3)

    def sample_frame_indices(self, max_count: int) -> list[int]:
        """Return at most `max_count` evenly spaced frame indices."""
        return sample_indices(len(self._head_crops), max_count)

    def __getitem__(self, frame_index: int) -> GBuffer:
        head, camera = self._head, self._head_crops.get_crop_camera(self._track.camera, frame_index, ANALYSIS_SIZE)
        vertices = head.pose_vertices(self._track.neutral_vertices, self._track.performance[[frame_index]])[0]
        normals = compute_vertex_normals(vertices, head.faces)
        view_cosine = (normals * normalize(camera.position - vertices, dim=1)).sum(1, keepdim=True).clamp(min=0)
        fragments = rasterize_mesh(vertices, head.faces, camera)
        planes = list(
            fragments.interpolate_attributes(head.faces, torch.cat([self._vertex_attributes, view_cosine, normals], 1))
        )
        color = cv2.cvtColor(
            self._head_crops.get_crop(frame_index, ANALYSIS_SIZE).contiguous().numpy(), cv2.COLOR_RGBA2RGB
        )
        return GBuffer(
            log_opponent_color=srgb_to_log_opponent(linear_to_srgb(color * self._exposure)),
            valid_mask=self._head_crops.compute_valid_mask(frame_index, ANALYSIS_SIZE).numpy(),
            texel_coordinates=cv2.merge(planes[:2]),
            face_sdf=np.where(fragments.coverage_mask.numpy(), planes[2], -1),
            stable_mask=planes[3],
            skin_mask=planes[4],
            view_cosine=planes[5],
            normals=cv2.merge(planes[6:]),
        )

    def _measure_face_luminance(self, frame_index: int) -> float:
        landmark_track = self._head_crops.landmark_track
        crop_box, face_landmarks = landmark_track.crop_boxes[frame_index], landmark_track.landmarks[frame_index]
        crop_landmarks = (face_landmarks[:, :2] - crop_box[:2]) * ANALYSIS_SIZE / crop_box[2]
        x, y = crop_landmarks.long().clamp(0, ANALYSIS_SIZE - 1).T
        colors = self._head_crops.get_crop(frame_index, ANALYSIS_SIZE)[y, x, :3]
        return float((colors @ torch.tensor(LUMINANCE_WEIGHTS)).quantile(0.7))
