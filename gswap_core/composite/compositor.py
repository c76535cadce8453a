"""The default compositor, which replaces the face and keeps the plate's head, hair and lighting."""

from __future__ import annotations

import math
from threading import Lock
from typing import NamedTuple

import numpy as np
import torch

from gswap_core.avatar.data import Avatar
from gswap_core.avatar.dataset import compute_head_mask
from gswap_core.avatar.drawing import PosedMesh, PosedMeshCache, pose_mesh
from gswap_core.composite import camera_effects
from gswap_core.composite.eyes import PlateEyeBlender
from gswap_core.composite.face_renderer import FaceRender, FaceRenderer
from gswap_core.composite.patch import Patch
from gswap_core.composite.relighting import Relighter
from gswap_core.composite.warp import PlateWarp, make_grid_camera
from gswap_core.composite.warped_plate import MIN_DISPLACEMENT, WarpedPlate
from gswap_core.geometry import landmarks
from gswap_core.geometry.cameras import Cameras
from gswap_core.head.model import HeadModel, Performance
from gswap_core.head.regions import compute_face_regions
from gswap_core.image.alpha import composite_over
from gswap_core.image.morphology import erode_image
from gswap_core.image.planar import PlacedImage, blur_planes, to_planar
from gswap_core.image.ramps import smoothstep
from gswap_core.image.roi import Roi
from gswap_core.plate import Frame
from gswap_core.plate.raster import downscale_image
from gswap_core.presets import CompositeSettings
from gswap_core.track.tracks import HeadCrops, HeadTrack
from gswap_core.utils.frame_range import sample_indices

# Lip or eye displacement from the tracked position, in meters, over which the avatar's weight ramps from 0 to 1.
_DISPLACEMENT_RAMP = (0.0008, 0.0025)
_HAIR_MARGIN = 0.05
# The next four lengths are in crop widths.
_FUSED_MASK_EROSION = 0.006
_DETAIL_SIGMA = 0.002
_FACE_MARGIN = 0.02
_EYE_MARGIN = 0.08
_SOFTNESS_CANDIDATES = (-0.7, -0.35, 0.0, 0.5, 0.75, 1.0, 1.4, 2.0)
_SOFTNESS_FRAME_COUNT = 4
_MIN_ROI_SIZE = 4
# Resolution of the crop from which the lighting and the person matte are read, in pixels.
_CROP_SIZE = 256


class _FrameState(NamedTuple):
    """The head's meshes, blend weights and crop in one frame."""

    frame_number: int
    frame_index: int
    """Index of the frame in the track."""
    tracked_mesh: PosedMesh
    swapped_mesh: PosedMesh
    mouth_weight: float
    """Weight of the avatar's mouth interior, from 0, where the plate's mouth matches the animation, to 1."""
    eye_weight: float
    crop: np.ndarray
    """Head crop at `_CROP_SIZE`, shape [S, S, 4]."""
    crop_box: list[float]
    """Left, top and side length of the crop, in plate pixels."""


class Compositor:
    """Renders the patch that replaces the performer's face in each frame."""

    def __init__(
        self,
        head: HeadModel,
        head_crops: HeadCrops,
        track: HeadTrack,
        performer_avatar: Avatar,
        swapped_avatar: Avatar,
        settings: CompositeSettings,
    ) -> None:
        self._head_crops, self._settings, self._track = head_crops, settings, track
        regions = compute_face_regions(head)
        self._warp = PlateWarp(head, regions)
        self._renderer = FaceRenderer(head, regions, swapped_avatar, track.camera, settings.whole_head)
        self._eye_blender = PlateEyeBlender(head_crops.landmark_track)
        self._tracked_meshes, self._swapped_meshes = (
            PosedMeshCache(shaped_head, track.performance, torch.device("cpu"))
            for shaped_head in (performer_avatar.rig(head), self._renderer.shaped_head)
        )
        self._mesh_cache_lock = Lock()
        if settings.match_plate:
            self._relighter = Relighter(head, regions, head_crops, track, performer_avatar, settings.whole_head)
            self._softness = self._estimate_softness()

    def render_patch(self, frame: Frame, frame_index: int, performance: Performance, camera: Cameras) -> Patch | None:
        """Render the patch for track frame `frame_index`, with the head posed by `performance` and seen by `camera`.

        Return None if the head is outside the frame. This method is thread-safe.
        """
        state = self._build_frame_state(frame.frame_number, frame_index, performance)
        rois = self._compute_rois(state, camera)
        if rois is None:
            return None
        roi, face_roi = rois
        tracked_view_camera, view_camera = _crop_camera(self._track.camera, roi), _crop_camera(camera, roi)
        grid_camera = make_grid_camera(view_camera)
        person_matte = _extract_person_matte(state.crop, state.crop_box).downsample_roi(
            roi, grid_camera.height, grid_camera.width
        )
        displacement_field = self._warp.compute_coarse_field(
            state.tracked_mesh.vertices, tracked_view_camera, state.swapped_mesh.vertices, view_camera, person_matte
        )
        warped_plate = WarpedPlate(frame, roi, displacement_field, face_roi)
        face = self._render_face(state, camera, face_roi, warped_plate) if min(face_roi.size) > _MIN_ROI_SIZE else None
        return Patch.from_render(roi, warped_plate, face)

    def _build_frame_state(self, frame_number: int, frame_index: int, performance: Performance) -> _FrameState:
        tracked_performance = self._track.performance[[frame_index]]
        is_animated = not all(
            values.equal(getattr(performance, name)) for name, values in vars(tracked_performance).items()
        )
        with self._mesh_cache_lock:
            tracked_mesh = self._tracked_meshes[frame_index]
            cached_mesh = None if is_animated else self._swapped_meshes[frame_index]
        swapped_mesh = cached_mesh or pose_mesh(self._renderer.shaped_head, performance)
        blend_weights = self._compute_blend_weights(tracked_performance, performance) if is_animated else (0.0, 0.0)
        crop = downscale_image(self._head_crops.get_crop(frame_index).numpy(), _CROP_SIZE, _CROP_SIZE)
        return _FrameState(
            frame_number,
            frame_index,
            tracked_mesh,
            swapped_mesh,
            *blend_weights,
            crop,
            self._head_crops.landmark_track.crop_boxes[frame_index].tolist(),
        )

    def _compute_rois(self, state: _FrameState, camera: Cameras) -> tuple[Roi, Roi] | None:
        """Return the ROI of all pixels that may change and the smaller ROI of the face, or None if out of view."""
        tracked_points = self._track.camera.project_points(state.tracked_mesh.vertices)
        swapped_points = camera.project_points(state.swapped_mesh.vertices)
        if swapped_points[:, 2].min() < 0.02:
            return None
        pixels_per_meter = float(camera.focal_px) / float(swapped_points[:, 2].mean())
        margin = 1.3 * self._warp.compute_falloff_radius((tracked_points - swapped_points)[:, :2], pixels_per_meter)
        if self._settings.whole_head:
            margin += _HAIR_MARGIN * pixels_per_meter
        tracked_xy, swapped_xy = (points.numpy().T[:2].copy() for points in (tracked_points, swapped_points))
        is_affected = (self._warp.anchor_weights.numpy() > 0) & (
            np.square(tracked_xy - swapped_xy).sum(0) > MIN_DISPLACEMENT**2
        )
        is_affected[rendered_vertices := self._renderer.vertex_indices.numpy()] = True
        frame_roi = Roi.from_size(0, 0, camera.width, camera.height)
        roi = _compute_bounding_roi(
            np.hstack([tracked_xy.compress(is_affected, 1), swapped_xy.compress(is_affected, 1)]), margin, frame_roi
        )
        if min(roi.size) <= _MIN_ROI_SIZE:
            return None
        if self._settings.whole_head:
            return roi, roi
        return roi, _compute_bounding_roi(
            swapped_xy.take(rendered_vertices, 1),
            3 + _FACE_MARGIN * state.crop_box[2] + self._get_motion_blur_radius(state.frame_index),
            roi,
        )

    def _get_motion_blur_radius(self, frame_index: int) -> float:
        """Return the distance by which motion blur extends the face, in pixels."""
        return math.hypot(*self._relighter.get_motion_vector(frame_index)) / 2 if self._settings.match_plate else 0

    def _render_face(
        self, state: _FrameState, camera: Cameras, roi: Roi, warped_plate: WarpedPlate
    ) -> FaceRender | None:
        """Render the face within `roi` and match it to the plate. The result's ROI is in frame coordinates."""
        detail_sigma = max(0.6, _DETAIL_SIGMA * state.crop_box[2])
        blur_radius = camera_effects.get_blur_radius(self._softness, detail_sigma) if self._settings.match_plate else 0
        render = self._renderer.render_face(
            state.swapped_mesh,
            _crop_camera(camera, roi),
            blur_radius + int(self._get_motion_blur_radius(state.frame_index)) + 2,
        )
        if render is None:
            return None
        face, render_roi = render.image, render.roi.to_global(roi)
        if self._settings.whole_head:
            face = self._apply_fused_mask(face, state, _crop_camera(camera, render_roi), warped_plate, render_roi)
        elif state.mouth_weight:
            mouth_roi, mouth_image = self._renderer.render_mouth(state.swapped_mesh, _crop_camera(camera, render_roi))
            face[mouth_roi] = composite_over(
                torch.from_numpy(face[mouth_roi]), torch.from_numpy(state.mouth_weight * mouth_image)
            ).numpy()
        if self._settings.match_plate:
            wrinkle_weight = 1 - max(state.mouth_weight, state.eye_weight)
            face *= warped_plate.warp_overlay(
                self._relighter.compute_gain(state.frame_index, state.tracked_mesh, state.crop, wrinkle_weight),
                render_roi,
            )
            face = camera_effects.adjust_sharpness(face, self._softness, detail_sigma)
            self._eye_blender.blend_eyes(
                state.frame_index, FaceRender(render_roi, face, render.labels), warped_plate, 1 - state.eye_weight
            )
            face = camera_effects.apply_motion_blur(face, self._relighter.get_motion_vector(state.frame_index))
            camera_effects.add_grain(
                face, warped_plate.get_unwarped_region(render_roi), render.get_cheek_mask(), state.frame_number
            )
        return FaceRender(render_roi, face, render.labels)

    def _apply_fused_mask(
        self, head_image: np.ndarray, state: _FrameState, camera: Cameras, warped_plate: WarpedPlate, render_roi: Roi
    ) -> np.ndarray:
        """Mask `head_image` by the eroded and blurred product of its alpha and the person matte (equation 8)."""
        person_matte = warped_plate.warp_overlay(
            _extract_person_matte(self._head_crops.get_crop(state.frame_index).numpy(), state.crop_box), render_roi
        )[..., 0]
        # An avatar that was trained on a white background renders white where its shoulders should be transparent.
        person_matte *= (compute_head_mask(self._renderer.shaped_head, state.swapped_mesh, camera) ** 8).numpy()
        alpha, radius = head_image[..., 3], max(1, round(_FUSED_MASK_EROSION * state.crop_box[2]))
        eroded = erode_image(alpha * person_matte, radius)
        return head_image * (np.minimum(blur_planes(eroded, radius / 2), alpha) / alpha.clip(min=1e-3))[..., None]

    def _compute_blend_weights(
        self, tracked_performance: Performance, animated_performance: Performance
    ) -> tuple[float, float]:
        """Compute `mouth_weight` and `eye_weight` from the landmark displacement between the two performances."""
        shaped_head = self._renderer.shaped_head
        tracked_landmarks, animated_landmarks = (
            shaped_head.interpolate_landmarks(
                shaped_head.pose_vertices(shaped_head.template, performance.remove_head_motion())[0]
            )
            for performance in (tracked_performance, animated_performance)
        )
        landmark_weights = smoothstep((animated_landmarks - tracked_landmarks).norm(dim=1), *_DISPLACEMENT_RAMP)
        mouth_weight = float(landmark_weights[landmarks.INNER_LIPS].max())
        eye_weight = float(landmark_weights[landmarks.EYES + landmarks.IRISES].max())
        return mouth_weight, eye_weight

    def _estimate_softness(self) -> float:
        """Return the softness at which the rendered eyes best match the plate's sharpness in low-motion frames."""
        size, errors = self._head_crops.size, np.zeros(len(_SOFTNESS_CANDIDATES))
        frame_indices = sample_indices(len(self._head_crops), 3 * _SOFTNESS_FRAME_COUNT)
        for frame_index in sorted(
            frame_indices, key=lambda index: math.hypot(*self._relighter.get_motion_vector(index))
        )[:_SOFTNESS_FRAME_COUNT]:
            camera = self._head_crops.get_crop_camera(self._track.camera, frame_index)
            performance = self._track.performance[[frame_index]]
            sigma = max(
                0.6 * size / float(self._head_crops.landmark_track.crop_boxes[frame_index, 2]), _DETAIL_SIGMA * size
            )
            eye_landmarks = self._head_crops.get_crop_landmarks(frame_index)[landmarks.EYES].numpy().T
            roi = _compute_bounding_roi(eye_landmarks, _EYE_MARGIN * size + 15 * sigma, Roi.from_size(0, 0, size, size))
            render = self._renderer.render_face(
                pose_mesh(self._renderer.shaped_head, performance), _crop_camera(camera, roi), margin=size
            )
            if render is None:
                continue
            face = render.image
            eye_weights = blur_planes(render.get_eye_mask(), 0.015 * size) * np.square(np.square(face[..., 3]))
            target_sharpness = camera_effects.measure_sharpness(
                self._head_crops.get_crop(frame_index).numpy()[roi], eye_weights, sigma
            )
            for candidate_index, softness in enumerate(_SOFTNESS_CANDIDATES):
                errors[candidate_index] += abs(
                    camera_effects.measure_sharpness(
                        camera_effects.adjust_sharpness(face, softness, sigma), eye_weights, sigma
                    )
                    - target_sharpness
                )
        return _SOFTNESS_CANDIDATES[int(errors.argmin())]


def _extract_person_matte(crop: np.ndarray, crop_box: list[float]) -> PlacedImage:
    """Return the alpha channel of `crop`, positioned in the plate at `crop_box`."""
    left, top, side = crop_box
    return PlacedImage(to_planar(crop[..., 3:]), left, top, side / len(crop))


def _compute_bounding_roi(points: np.ndarray, margin: float, bounds: Roi) -> Roi:
    """Return the bounding ROI of `points` [2, P], padded by `margin` and clipped to `bounds`. It may be empty."""
    corners = np.concatenate([np.floor(points.min(1) - margin), np.ceil(points.max(1) + margin)])
    return Roi.from_corners(*corners.astype(int).tolist()).clip(bounds)


def _crop_camera(camera: Cameras, roi: Roi) -> Cameras:
    return camera.crop_viewport(*roi.origin, 1, *roi.size)
