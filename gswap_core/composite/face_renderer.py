"""Rendering of the part of the swapped avatar that is composited into the plate, at the plate's resolution."""

from __future__ import annotations

import math
from typing import NamedTuple

import cv2
import numpy as np
import torch

from gswap_core.avatar.data import Avatar
from gswap_core.avatar.drawing import PosedMesh, draw, pose_mesh, transform_gaussians
from gswap_core.geometry import landmarks
from gswap_core.geometry.cameras import Cameras
from gswap_core.head.model import HeadModel, HeadPart
from gswap_core.head.parameterization import compute_signed_distance
from gswap_core.head.regions import FaceRegions
from gswap_core.image.ramps import smoothstep
from gswap_core.image.roi import Roi
from gswap_core.simd.jit import inline_function, jit_kernel
from gswap_core.simd.math import dot, normalize_vector, rotate_vector
from gswap_core.simd.vector import (
    LANE_COUNT,
    Vector,
    broadcast_row,
    concat_components,
    gather_rows,
    make_row_indices,
    maximum,
    minimum,
    scatter_rows,
    slice_components,
)
from gswap_core.splat import rasterize_splats

# The face is rendered at the resolution where the median Gaussian scale is this many pixels, then resized to the plate.
_GAUSSIAN_SCALE_PX = 0.95
_SUPERSAMPLING_FACTOR = 2
_MIN_ALPHA = 1e-4
_MAX_RGBA = np.array([np.inf, np.inf, np.inf, 1])


class FaceRender(NamedTuple):
    """A rendered face and its region labels."""

    roi: Roi
    """Region of the camera's image that contains the face."""
    image: np.ndarray
    """Premultiplied RGBA, shape [h, w, 4]."""
    labels: np.ndarray
    """Region labels, shape [h, w]: 2 on the eyeballs, 1 on the eyelids and -1 on the cheeks.

    The regions are packed into one channel because each rendered channel adds time.
    """

    def get_eye_mask(self) -> np.ndarray:
        """Return the mask of the eyeballs and eyelids, shape [h, w]."""
        return self.labels.clip(0, 1)

    def get_eyeball_mask(self, roi: Roi) -> np.ndarray:
        return (self.labels[roi] - 1).clip(0, 1)

    def get_cheek_mask(self) -> np.ndarray:
        """Return the boolean mask of featureless skin outside the beard region, shape [h, w]."""
        return self.labels < -0.9


class FaceRenderer:
    """Renders the swapped avatar's face, or its whole head, and its mouth interior."""

    def __init__(
        self, head: HeadModel, regions: FaceRegions, swapped_avatar: Avatar, camera: Cameras, whole_head: bool
    ) -> None:
        self.shaped_head, self._whole_head = swapped_avatar.rig(head), whole_head
        face_weights = torch.ones_like(swapped_avatar.face_weights) if whole_head else swapped_avatar.face_weights
        self._face_gaussians = swapped_avatar.gaussians[face_weights > 0]
        self._face_weights = face_weights[face_weights > 0]
        self._mouth_gaussians = swapped_avatar.gaussians[
            (head.parts[head.faces[swapped_avatar.gaussians.triangles]] >= HeadPart.TEETH).all(1)
        ]
        self.vertex_indices = head.faces[self._face_gaussians.triangles.unique()].unique()
        """Indices of the vertices of the triangles to which the rendered Gaussians are bound."""
        rest_splats = transform_gaussians(
            self._face_gaussians, pose_mesh(self.shaped_head, head.create_rest_performance()), camera
        )
        self._pixels_per_meter = _GAUSSIAN_SCALE_PX / float(rest_splats.scales.amax(1).median())

        is_eyeball = (head.parts == HeadPart.EYEBALL).float()
        eye_sdf = torch.maximum(
            *(
                compute_signed_distance(head, contour, head.template)
                for contour in (landmarks.LEFT_EYE, landmarks.RIGHT_EYE)
            )
        )
        eye_weights = smoothstep(eye_sdf, -0.009, -0.003).maximum(is_eyeball)
        cheek_weights = regions.featureless_skin * (1 - regions.beard) * (regions.face_sdf > 0.01)
        eye_weights, cheek_weights = (
            values[head.faces].mean(1) for values in (eye_weights + is_eyeball, cheek_weights)
        )
        labels = torch.where(eye_weights > 0, eye_weights, -cheek_weights)[self._face_gaussians.triangles]
        self._extra_channels = torch.stack([labels, self._face_gaussians.opacity_logits.sigmoid()], 1)

    def render_face(self, mesh: PosedMesh, camera: Cameras, margin: int) -> FaceRender | None:
        """Render the face, with its ROI padded by `margin` pixels. Return None if no pixel is visible."""
        splats = transform_gaussians(self._face_gaussians, mesh, camera)
        opacities = splats.opacities * self._face_weights
        if not self._whole_head:
            # Back faces are faded out, since the inside of the chin would occlude the plate's teeth.
            facing_weights = _compute_facing_weights_kernel(mesh.triangle_frames.numpy(), camera.position.numpy()[None])
            opacities *= torch.from_numpy(facing_weights).index_select(0, self._face_gaussians.triangles)

        depth = float(camera.project_points(mesh.vertices.index_select(0, self.vertex_indices).mean(0))[2])
        zoom = self._pixels_per_meter * depth / float(camera.focal_px)
        render_camera = camera.crop_viewport(
            0, 0, zoom, *(math.ceil((side + 1) * zoom) for side in (camera.width, camera.height))
        )
        colors = torch.cat([splats.colors, self._extra_channels], 1)
        image = rasterize_splats(*splats._replace(opacities=opacities, colors=colors), render_camera).numpy()
        face, labels = _split_layers_kernel(image, not self._whole_head)
        if not self._whole_head:
            # Gaussians extend past the lips and would narrow the mouth opening, so it is masked out.
            mouth_roi, opening_mask = self._rasterize_contour(landmarks.INNER_LIPS, mesh, render_camera)
            face[mouth_roi] *= 1 - opening_mask[..., None]
        label_interpolation, face_interpolation = (
            (cv2.INTER_AREA,) * 2 if zoom > 1 else (cv2.INTER_LINEAR, cv2.INTER_CUBIC)
        )
        face, labels = (
            cv2.resize(layer, None, fx=1 / zoom, fy=1 / zoom, interpolation=method)[: camera.height, : camera.width]
            for layer, method in ((face, face_interpolation), (labels, label_interpolation))
        )
        if not (is_visible := face[..., 3] > _MIN_ALPHA).any():
            return None
        roi = Roi.from_mask(is_visible, margin)
        # Cubic interpolation overshoots, so clamp all channels to at least 0 and alpha to at most 1.
        _, face = cv2.threshold(face[roi], 0, 0, cv2.THRESH_TOZERO)
        return FaceRender(roi, cv2.min(face, _MAX_RGBA, dst=face), labels[roi])

    def render_mouth(self, mesh: PosedMesh, camera: Cameras) -> tuple[Roi, np.ndarray]:
        """Render the teeth and tongue over black within the outer lip contour. Return the ROI and RGBA [h, w, 4]."""
        roi, lip_mask = self._rasterize_contour(landmarks.OUTER_LIPS, mesh, camera)
        layer = draw(self._mouth_gaussians, mesh, camera.crop_viewport(*roi.origin, 1, *roi.size)).numpy()
        layer[..., 3] = 1
        return roi, layer * lip_mask[..., None]

    def _rasterize_contour(self, contour: list[int], mesh: PosedMesh, camera: Cameras) -> tuple[Roi, np.ndarray]:
        """Rasterize the landmark polygon `contour`. Return its ROI, clipped to the image, and the pixel coverage."""
        polygon = camera.project_points(
            self.shaped_head.landmarks[torch.tensor(contour)].interpolate_attributes(
                self.shaped_head.faces, mesh.vertices
            )
        ).numpy()[:, :2]
        min_corner, max_corner = np.floor([polygon.min(0), polygon.max(0)]).clip(
            0, (camera.width - 1, camera.height - 1)
        )
        roi = Roi.from_corners(*map(int, (*min_corner, *(max_corner + 1))))
        matte = np.zeros((roi.height * _SUPERSAMPLING_FACTOR, roi.width * _SUPERSAMPLING_FACTOR), np.uint8)
        cv2.fillPoly(matte, [np.floor((polygon - min_corner) * _SUPERSAMPLING_FACTOR).astype(np.int32)], (255,))
        coverage = cv2.resize(matte, roi.size, interpolation=cv2.INTER_AREA)
        return roi, coverage / np.float32(255)


@jit_kernel
def _compute_facing_weights_kernel(triangle_frames: np.ndarray, camera_position: np.ndarray) -> np.ndarray:
    """Compute a weight per triangle, shape [F], that falls from 1 to 0 as it faces away from the camera.

    `camera_position` has shape [1, 3]. Each SIMD lane processes one triangle.
    """
    weights = np.empty(len(triangle_frames), np.float32)
    for start in range(0, len(triangle_frames), LANE_COUNT):
        rows = make_row_indices(start, len(triangle_frames))
        normal = rotate_vector(gather_rows(triangle_frames, rows, 3, 4), concat_components((0.0, 0.0, 1.0)))
        scatter_rows(
            weights,
            rows,
            _smoothstep(
                dot(
                    normal,
                    normalize_vector(broadcast_row(camera_position, 0, 3) - gather_rows(triangle_frames, rows, 0, 3)),
                ),
                -0.35,
                -0.1,
            ),
        )
    return weights


@jit_kernel
def _split_layers_kernel(image: np.ndarray, fill_pinholes: bool) -> tuple[np.ndarray, np.ndarray]:
    """Split `image` [h, w, 6] into the face's RGBA [h, w, 4] and its labels [h, w].

    The input channels are RGB, label, weighted Gaussian opacity and alpha. `fill_pinholes` raises the alpha of gaps
    between opaque Gaussians. Each SIMD lane processes one pixel.
    """
    face, labels = np.empty((*image.shape[:2], 4), np.float32), np.empty(image.shape[:2], np.float32)
    pixels, face_pixels, label_pixels = image.reshape(-1, 6), face.reshape(-1, 4), labels.reshape(-1)
    for start in range(0, len(pixels), LANE_COUNT):
        rows = make_row_indices(start, len(pixels))
        pixel = gather_rows(pixels, rows, 0, 6)
        if fill_pinholes:
            weighted_opacity, alpha = slice_components(pixel, 4, 1), maximum(slice_components(pixel, 5, 1), 1e-4)
            pixel *= 1 + _smoothstep(weighted_opacity / alpha, 0.7, 0.9) * (_smoothstep(alpha, 0.1, 0.9) / alpha - 1)
        scatter_rows(
            face_pixels, rows, concat_components((slice_components(pixel, 0, 3), slice_components(pixel, 5, 1)))
        )
        scatter_rows(label_pixels, rows, slice_components(pixel, 3, 1))
    return face, labels


@inline_function
def _smoothstep(values: Vector, zero_at: float, one_at: float) -> Vector:
    ramp = minimum(maximum((values - zero_at) * (1 / (one_at - zero_at)), 0), 1)
    return ramp * ramp * (3 - 2 * ramp)
