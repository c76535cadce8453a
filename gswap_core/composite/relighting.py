"""Estimation of per-frame lighting, wrinkles and motion blur by comparing the plate with the performer's avatar."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from gswap_core.avatar.data import Avatar
from gswap_core.avatar.drawing import PosedMesh, pose_mesh, transform_gaussians
from gswap_core.composite.camera_effects import apply_motion_blur
from gswap_core.geometry import landmarks
from gswap_core.head.model import HeadModel
from gswap_core.head.regions import FaceRegions
from gswap_core.image.pixel_kernels import linear_to_srgb
from gswap_core.image.planar import PlacedImage, blur_planes, compute_planar_luminance, inpaint_planes, to_planar
from gswap_core.image.ramps import smoothstep
from gswap_core.image.roi import Roi
from gswap_core.splat import rasterize_splats
from gswap_core.track.tracks import HeadCrops, HeadTrack, LandmarkTrack
from gswap_core.utils.frame_range import sample_indices

# Blur sigma of the lighting gain, in crop widths (about 1 cm). A smaller one would transfer the performer's features.
_LIGHTING_SIGMA = 0.028
# Blur sigma of expression wrinkles, in crop widths, and the limit of their log gain. They are estimated only where the
# performer's skin has little static texture.
_WRINKLE_SIGMA, _MAX_WRINKLE_LOG_GAIN = 0.005, 0.35
_SHUTTER_CANDIDATES = (0.0, 0.25, 0.5, 0.75, 1.0)
# Margin around the landmarks, in crop widths, that covers the forehead and the lighting blur.
_FACE_MARGIN = 0.08


class _ImagePair(NamedTuple):
    """The same region of the plate and of a render of the performer's avatar."""

    roi: Roi
    """Region of the crop that the images cover."""
    plate: np.ndarray
    """Plate RGB, shape [3, h, w]."""
    render: np.ndarray
    """Rendered RGB of the performer's avatar, shape [3, h, w]."""
    skin_weights: np.ndarray
    """Weights that are 1 where both images contain featureless skin, shape [h, w]."""


class Relighter:
    """Estimates each frame's lighting gain and motion vector."""

    def __init__(
        self,
        head: HeadModel,
        regions: FaceRegions,
        head_crops: HeadCrops,
        track: HeadTrack,
        performer_avatar: Avatar,
        whole_head: bool = False,
    ) -> None:
        self._head_crops = head_crops
        self._track = track
        self._gaussians = performer_avatar.gaussians
        self._shaped_head = performer_avatar.rig(head)
        self._skin_weights = (
            performer_avatar.face_weights
            * regions.featureless_skin[head.faces].mean(1)[performer_avatar.gaussians.triangles]
        )[:, None]
        self._bounds = np.array([[0, 0], [1, 1]]) if whole_head else _compute_face_bounds(head_crops.landmark_track)
        # The swapped face has the shot's mean lighting baked in, so the performer's view-dependent color is evaluated
        # from the mean camera position in head coordinates.
        frame_indices = sample_indices(len(head_crops), 32)
        rotations, origins = head.compute_world_from_head(
            track.neutral_vertices, track.performance[frame_indices]
        ).split([3, 1], 2)
        self._mean_camera_position = (rotations.mT @ (track.camera.position[:, None] - origins)).mean(0)[:, 0]

        centers = head_crops.landmark_track.landmarks[..., :2].mean(1)
        segment_ids = head_crops.landmark_track.segment_ids
        displacements = np.pad((centers.diff(dim=0) * (segment_ids.diff() == 0)[:, None]).numpy(), [(1, 1), (0, 0)])
        self._velocities = (displacements[:-1] + displacements[1:]) / 2
        self._shutter = self._estimate_shutter()

    def get_motion_vector(self, frame_index: int) -> np.ndarray:
        """Return the face's displacement during the exposure, in plate pixels, shape [2]."""
        return self._velocities[frame_index] * self._shutter

    def compute_gain(self, frame_index: int, mesh: PosedMesh, crop: np.ndarray, wrinkle_weight: float) -> PlacedImage:
        """Compute the RGBA gain that matches the rendered face to the lighting of track frame `frame_index`.

        `crop` [S, S, 4] is that frame's head crop, and `mesh` is the performer's posed mesh. `wrinkle_weight`, from 0
        to 1, scales the wrinkle term.
        """
        size, (left, top, side) = len(crop), self._head_crops.landmark_track.crop_boxes[frame_index].tolist()
        roi, plate, render, skin_weights = self._render_image_pair(frame_index, mesh, crop)
        render = np.stack(
            [apply_motion_blur(plane, self.get_motion_vector(frame_index) * size / side) for plane in render]
        )
        low_frequency = (
            inpaint_planes(np.concatenate([plate, render]), skin_weights, _LIGHTING_SIGMA * size).clip(min=0) + 1e-3
        )
        lighting_gain = low_frequency[:3] / low_frequency[3:]

        plate_log_luminance, render_log_luminance = (
            np.log(compute_planar_luminance(x.clip(min=0)) + 1e-3) for x in (plate, render * lighting_gain)
        )
        texture_contrast = blur_planes(
            np.abs(render_log_luminance - blur_planes(render_log_luminance, 2 * _WRINKLE_SIGMA * size)),
            2 * _WRINKLE_SIGMA * size,
        )
        log_residual = (
            (plate_log_luminance - render_log_luminance).clip(-_MAX_WRINKLE_LOG_GAIN, _MAX_WRINKLE_LOG_GAIN)
            * smoothstep(skin_weights, 0.8, 1.0)
            * smoothstep(texture_contrast, 0.09, 0.04)
        )
        gain = lighting_gain * np.exp(wrinkle_weight * blur_planes(log_residual, _WRINKLE_SIGMA * size))
        pixel_size = side / size
        planes = np.concatenate([gain, np.ones_like(gain[:1])])
        return PlacedImage(planes, left + pixel_size * roi.left, top + pixel_size * roi.top, pixel_size)

    def _render_image_pair(self, frame_index: int, mesh: PosedMesh, crop: np.ndarray) -> _ImagePair:
        roi = Roi.from_corners(*(self._bounds * len(crop)).round().astype(int).ravel().tolist())
        camera = self._head_crops.get_crop_camera(self._track.camera, frame_index, len(crop)).crop_viewport(
            *roi.origin, 1, *roi.size
        )
        splats = transform_gaussians(self._gaussians, mesh, camera, self._mean_camera_position)
        render = rasterize_splats(
            *splats._replace(colors=torch.cat([splats.colors, self._skin_weights], 1)), camera
        ).numpy()
        plate, render = to_planar(crop[roi]), to_planar(render[..., :4])
        skin_weights = render[3] * plate[3] * self._head_crops.compute_valid_mask(frame_index, len(crop)).numpy()[roi]
        return _ImagePair(roi, plate[:3], render[:3], skin_weights)

    def _estimate_shutter(self) -> float:
        """Return the exposure, as a fraction of the frame interval, that best matches the fastest frames' blur."""
        errors, size = np.zeros(len(_SHUTTER_CANDIDATES)), self._head_crops.size
        crop_velocities = self._velocities * size / self._head_crops.landmark_track.crop_boxes[:, 2:].numpy()
        for frame_index in np.argsort(-np.hypot(*crop_velocities.T), kind="stable")[:4].tolist():
            mesh = pose_mesh(self._shaped_head, self._track.performance[[frame_index]])
            _, plate, render, skin_weights = self._render_image_pair(
                frame_index, mesh, self._head_crops.get_crop(frame_index).numpy()
            )
            skin_mask = blur_planes(skin_weights, 0.02 * size) > 0.5
            # Total contrast is compared instead of pixels, so that a small misalignment is not measured as blur.
            plate_contrast = _measure_contrast(compute_planar_luminance(plate), skin_mask, 0.005 * size)
            luminance = compute_planar_luminance(render)
            for candidate_index, shutter in enumerate(_SHUTTER_CANDIDATES):
                errors[candidate_index] += abs(
                    plate_contrast
                    - _measure_contrast(
                        apply_motion_blur(luminance, crop_velocities[frame_index] * shutter), skin_mask, 0.005 * size
                    )
                )
        return _SHUTTER_CANDIDATES[int(errors.argmin())]


def _compute_face_bounds(landmark_track: LandmarkTrack) -> np.ndarray:
    """Return the minimum and maximum x and y of the padded face over all frames, in crop widths, shape [2, 2]."""
    oval_points = (
        landmark_track.landmarks[:, landmarks.OVAL, :2] - landmark_track.crop_boxes[:, None, :2]
    ) / landmark_track.crop_boxes[:, None, 2:]
    low, high = oval_points.flatten(0, 1).aminmax(dim=0)
    return torch.stack([low.clamp(max=0.5) - _FACE_MARGIN, high.clamp(min=0.5) + _FACE_MARGIN]).clamp(0, 1).numpy()


def _measure_contrast(luminance: np.ndarray, mask: np.ndarray, sigma: float) -> float:
    encoded = linear_to_srgb(luminance)
    return float((np.abs(encoded - blur_planes(encoded, sigma)) * mask).sum())
