"""A model of the unoccluded head's appearance: robust color statistics over the shot, in UV space."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np
import torch

from gswap_core.image.morphology import dilate_mask
from gswap_core.image.ramps import linearstep
from gswap_core.occlusion.analysis_image import blur_image, compute_local_mean
from gswap_core.occlusion.gbuffer import UV_MAP_SIZE, GBuffer
from gswap_core.occlusion.weighted_median import compute_weighted_median

_MIN_VIEW_COSINE = 0.15
# Log-opponent colors farther than this from the face's median are unlikely to be bare skin.
_SKIN_COLOR_TOLERANCE = np.array([0.5, 0.08, 0.1], np.float32)


class AppearanceModel(NamedTuple):
    """Per-texel color statistics of the unoccluded head, each of shape [UV_MAP_SIZE, UV_MAP_SIZE, ...]."""

    median: np.ndarray
    """Median log-opponent color of each texel, and its confidence in [0, 1] as a fourth channel."""
    std: np.ndarray
    """Robust standard deviation of each texel's log-opponent color."""


def fit_appearance_model(uv_maps: Iterable[np.ndarray]) -> AppearanceModel:
    """Estimate the appearance model from `uv_maps`, the per-frame outputs of `unwrap_to_uv`."""
    statistics = _compute_texel_statistics(np.stack(list(uv_maps)))
    return AppearanceModel(statistics.take([0, 1, 2, 6], 2), statistics[..., 3:6].copy())


def _compute_texel_statistics(uv_maps: np.ndarray) -> np.ndarray:
    """Return each texel's median color, standard deviation and confidence, shape [UV_MAP_SIZE, UV_MAP_SIZE, 7]."""
    statistics = np.zeros((UV_MAP_SIZE, UV_MAP_SIZE, 7), np.float32)
    # torch converts float16 many times faster than NumPy.
    observed_mask = (torch.from_numpy(uv_maps[:, 3]).amax(0).float() > _MIN_VIEW_COSINE).numpy()
    if not observed_mask.any():
        return statistics
    samples = (
        torch.from_numpy(uv_maps.reshape(*uv_maps.shape[:2], -1).compress(observed_mask.ravel(), 2)).float().numpy()
    )
    colors, view_cosine, skin_mask = samples[:, :3].transpose(0, 2, 1), samples[:, 3], samples[:, 4]
    weights = np.square(view_cosine) * (view_cosine > _MIN_VIEW_COSINE)
    is_skin_sample = (weights * skin_mask > 0.3) | (weights >= weights.max(1, keepdims=True))

    def compute_frame_medians(values: np.ndarray) -> np.ndarray:
        return np.stack([np.median(frame[mask], 0) for frame, mask in zip(values, is_skin_sample, strict=True)])

    # Down-weight samples that are not skin-colored, so that an occluder present in most frames does not determine the
    # median.
    skin_color = np.median(compute_frame_medians(colors), 0)
    squared_skin_distance = np.square((colors - skin_color) / _SKIN_COLOR_TOLERANCE).sum(2)
    sample_weights = weights * (1 - 0.9 * skin_mask.max(0) * linearstep(squared_skin_distance, 1, 4))
    exposures = compute_frame_medians(colors - compute_weighted_median(colors, sample_weights))
    colors = colors - (exposures - np.median(exposures, 0))[:, None]
    median = compute_weighted_median(colors, sample_weights)
    std = 1.5 * compute_weighted_median(np.abs(colors - median), sample_weights)
    statistics[observed_mask] = np.column_stack([median, std, linearstep(weights.sum(0), 0.05, 0.5)])
    statistics[~observed_mask, :6] = compute_local_mean(statistics[..., :6], observed_mask, 2)[~observed_mask]
    return statistics


def unwrap_to_uv(gbuffer: GBuffer, occluded_mask: np.ndarray) -> np.ndarray:
    """Return the color, `view_cosine` and `skin_mask` of `gbuffer`, resampled to UV space.

    The result is float16 [5, UV_MAP_SIZE, UV_MAP_SIZE], and is 0 at unobserved texels. `occluded_mask` marks the pixels
    that are already classified as occluded.
    """
    visible_mask = gbuffer.valid_mask & ~dilate_mask(occluded_mask, 4) & (gbuffer.view_cosine > _MIN_VIEW_COSINE)
    x, y = (axis[visible_mask].astype(int).clip(0, UV_MAP_SIZE - 1) for axis in cv2.split(gbuffer.texel_coordinates))
    planes, texel_indices = [], y * UV_MAP_SIZE + x
    for plane in (*cv2.split(gbuffer.log_opponent_color), gbuffer.view_cosine, gbuffer.skin_mask, visible_mask):
        sums = np.bincount(texel_indices, plane[visible_mask], UV_MAP_SIZE**2)
        sums = sums.astype(np.float32).reshape(UV_MAP_SIZE, UV_MAP_SIZE)
        # The wider blur fills the gaps between scattered pixels where the UV mapping is stretched.
        planes.append(blur_image(sums, 0.5) + 0.05 * blur_image(sums, 1.2))
    return torch.from_numpy(np.stack(planes[:5]) / planes[5].clip(min=1e-3)).half().numpy()
