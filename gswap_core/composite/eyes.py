"""Blending of closed eyelids and glints from the plate, which the avatar reproduces less accurately."""

from __future__ import annotations

import math

import numpy as np
import torch

from gswap_core.composite.face_renderer import FaceRender
from gswap_core.composite.warped_plate import WarpedPlate
from gswap_core.geometry import landmarks
from gswap_core.image.planar import compute_planar_luminance, inpaint_planes, to_interleaved, to_planar
from gswap_core.image.ramps import smoothstep
from gswap_core.image.roi import Roi
from gswap_core.track.tracks import LandmarkTrack

_EYE_LANDMARKS = ((landmarks.LEFT_EYE, landmarks.LEFT_IRIS), (landmarks.RIGHT_EYE, landmarks.RIGHT_IRIS))
# The plate's eyelids are blended in as the eye aspect ratio falls from the first to the second of these fractions of
# its open value (the 70th percentile over the track).
_CLOSURE_RAMP = (0.55, 0.35)
# The glint weight is 0 outside the first of these fractions of the iris radius, and 1 inside the second.
_GLINT_RADIUS_RAMP = (0.8, 0.6)


class PlateEyeBlender:
    """Blends the plate's glints and closed eyelids into the rendered face."""

    def __init__(self, landmark_track: LandmarkTrack) -> None:
        self._landmarks = landmark_track.landmarks
        contours = torch.stack([self._landmarks[:, contour] for contour, _ in _EYE_LANDMARKS], 1)
        aspect_ratios = (contours[:, :, 4] - contours[:, :, 12]).norm(dim=2) / (
            contours[:, :, 0] - contours[:, :, 8]
        ).norm(dim=2)
        self._closure_weights = smoothstep(
            (aspect_ratios / aspect_ratios.quantile(0.7, dim=0).clamp(min=0.2)).amax(1), *_CLOSURE_RAMP
        )

    def blend_eyes(self, frame_index: int, render: FaceRender, warped_plate: WarpedPlate, weight: float) -> None:
        """Blend the warped plate's glints and closed eyelids into `render` in place, scaled by `weight`.

        `render.roi` must be in frame coordinates.
        """
        points = self._landmarks[frame_index, :, :2].numpy()
        for contour, iris in _EYE_LANDMARKS:
            center = points[iris[0]]
            radius = float(np.linalg.norm(points[iris[1:]] - center, axis=1).mean())
            if glint_roi := _find_warped_roi(center, _GLINT_RADIUS_RAMP[0] * radius, warped_plate, render.roi):
                glint = _extract_glint(points[contour], center, radius, warped_plate, glint_roi)
                local_roi = glint_roi.to_local(render.roi)
                render.image[local_roi][..., :3] += weight * render.get_eyeball_mask(local_roi)[..., None] * glint
        if (closure := weight * float(self._closure_weights[frame_index])) and (
            eye_mask := render.get_eye_mask()
        ).any():
            # The eyelids use the plate's luminance and the rendered face's chromaticity. Otherwise the performer's
            # makeup would appear during each blink.
            sigma = math.sqrt(eye_mask.sum()) / 4 + 1
            local_roi = Roi.from_mask(eye_mask > 0, int(3 * sigma))
            face = to_planar(render.image[local_roi])
            plate = warped_plate.warp_region(local_roi.to_global(render.roi), eye_mask[local_roi] > 0)
            tint = inpaint_planes(face[:3], 1 - render.get_eyeball_mask(local_roi), sigma)
            eyelid_color = tint * (
                compute_planar_luminance(to_planar(plate)) * face[3] / compute_planar_luminance(tint).clip(min=1e-6)
            )
            face[:3] += closure * eye_mask[local_roi] * (eyelid_color - face[:3])
            render.image[local_roi] = to_interleaved(face)


def _find_warped_roi(point: np.ndarray, radius: float, warped_plate: WarpedPlate, search_roi: Roi) -> Roi | None:
    """Return the ROI of the warped pixels whose source is within `radius` of `point`, or None if there are none."""
    step = max(radius / 2, 1)
    source_coordinates = warped_plate.get_source_coordinates(search_roi, step)
    is_within_radius = np.square(source_coordinates - point[:, None, None]).sum(0) < (radius + step) ** 2
    if not is_within_radius.any():
        return None
    rows, columns = (
        slice(cells.start * side // cell_count, -(-cells.stop * side // cell_count))
        for cells, side, cell_count in zip(
            Roi.from_mask(is_within_radius), search_roi.shape, is_within_radius.shape, strict=True
        )
    )
    return Roi(rows, columns).to_global(search_roi)


def _extract_glint(
    eye_contour: np.ndarray, center: np.ndarray, radius: float, warped_plate: WarpedPlate, roi: Roi
) -> np.ndarray:
    """Return the iris color in excess of 3 times the median iris luminance, shape [h, w, 3]."""
    source_coordinates = warped_plate.get_source_coordinates(roi)
    iris_weights = smoothstep(
        np.hypot(*(source_coordinates - center[:, None, None])) / max(radius, 1e-6), *_GLINT_RADIUS_RAMP
    )
    in_iris = iris_weights > 0
    iris_weights[in_iris] *= smoothstep(
        _compute_polygon_signed_distance(eye_contour, source_coordinates[0][in_iris], source_coordinates[1][in_iris]),
        0.1 * radius,
        0.25 * radius,
    )
    colors, is_interior = warped_plate.warp_region(roi, in_iris), iris_weights > 0.5
    if is_interior.sum() <= 8:
        return np.zeros_like(colors)
    threshold = 3 * np.median(compute_planar_luminance(to_planar(colors))[is_interior])
    return (colors - threshold).clip(min=0) * iris_weights[..., None]


def _compute_polygon_signed_distance(polygon: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Compute the distance of each point to the boundary of `polygon` [N, 2], shape [P]. It is negative outside."""
    x, y = x - polygon[:, :1], y - polygon[:, 1:]
    edge_x, edge_y = (np.roll(polygon, -1, 0) - polygon).T[..., None]
    edge_fraction = ((x * edge_x + y * edge_y) / (edge_x * edge_x + edge_y * edge_y).clip(min=1e-12)).clip(0, 1)
    distance = np.sqrt((np.square(x - edge_fraction * edge_x) + np.square(y - edge_fraction * edge_y)).min(0))
    # Even-odd rule: a ray in the +x direction from an interior point crosses the boundary an odd number of times.
    crossings = ((y < 0) != (np.roll(y, -1, 0) < 0)) & ((x * edge_y < y * edge_x) == (edge_y > 0))
    return np.where(crossings.sum(0) % 2, distance, -distance)
