"""Residuals between a frame and the predicted appearance of the unoccluded head."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from gswap_core.image.filters import sample_image
from gswap_core.image.morphology import dilate_image, erode_image
from gswap_core.image.ramps import linearstep
from gswap_core.occlusion.analysis_image import (
    blur_image,
    compute_local_mean,
    compute_squared_norm,
    repeat_channels,
    repeat_columns,
)
from gswap_core.occlusion.appearance_model import AppearanceModel
from gswap_core.occlusion.gbuffer import GBuffer
from gswap_core.occlusion.log_opponent import MIN_COLOR_STD
from gswap_core.occlusion.optical_flow import compute_optical_flow, warp_by_flow
from gswap_core.occlusion.weighted_median import compute_weighted_median

# Tracking error in pixels that remains after optical flow alignment.
ALIGNMENT_TOLERANCE = 1
_MAX_FLOW = 5
# Range of log brightness changes that shadows and highlights can cause, and the tolerance of each color channel per
# unit of that change.
_SHADING_RANGE, _SHADING_CHANNEL_WEIGHTS = (-0.6, 0.35), np.array([0.8, 0.1, 0.08], np.float32)


@dataclass(frozen=True)
class AppearanceResiduals:
    """Per-pixel comparison of a frame with the appearance model, as images [ANALYSIS_SIZE, ANALYSIS_SIZE, ...]."""

    gbuffer: GBuffer
    expected_color: np.ndarray
    """Predicted log-opponent color under this frame's lighting."""
    std: np.ndarray
    """Standard deviation of `expected_color` over the shot."""
    confidence: np.ndarray
    """Confidence of `expected_color`, in [0, 1]."""
    z_score: np.ndarray
    """Distance between the observed and the expected color, in standard deviations."""
    shading_compensated_z_score: np.ndarray
    """The `z_score` that remains after subtracting the difference that a shadow or a highlight can cause."""
    local_ncc: np.ndarray
    """Local normalized cross-correlation of the observed and expected detail; near 0 where either is flat."""
    detail_strength: np.ndarray
    """Strength of the expected high-frequency detail, in [0, 1]."""
    missing_detail: np.ndarray
    """Score in [0, 1] that is high where detail is expected but the observed image is smooth."""


def compute_appearance_residuals(
    gbuffer: GBuffer, appearance_model: AppearanceModel, occluded_mask: np.ndarray
) -> AppearanceResiduals:
    """Align and relight `appearance_model` to the frame in `gbuffer`, and return the residuals between them.

    `occluded_mask` marks the pixels that are already classified as occluded.
    """
    median, model_std = (
        sample_image(texture, gbuffer.texel_coordinates, backend="opencv") for texture in appearance_model
    )
    median[..., 3] *= linearstep(gbuffer.view_cosine, 0.1, 0.35)
    pixel_weights = (
        median[..., 3]
        * gbuffer.valid_mask
        * ~occluded_mask
        * gbuffer.stable_mask
        * linearstep(gbuffer.face_sdf, -0.01, 0.005)
    )
    flow = _estimate_misalignment(median, gbuffer, pixel_weights)
    median, model_std = warp_by_flow(median, flow), warp_by_flow(model_std, flow)
    confidence = median[..., 3] * gbuffer.valid_mask * (gbuffer.view_cosine > 0)

    observed_detail, expected_detail = (
        blur_image(colors[..., 0], 1) - blur_image(colors[..., 0], 3) for colors in (gbuffer.log_opponent_color, median)
    )
    observed_power = blur_image(np.square(observed_detail), 1.5)
    expected_power = blur_image(np.square(expected_detail), 1.5)
    local_ncc = blur_image(observed_detail * expected_detail, 3.5) / np.sqrt(
        (blur_image(observed_power, 3.2) + 3e-5) * (blur_image(expected_power, 3.2) + 3e-5)
    )
    detail_strength = linearstep(np.sqrt(expected_power), 0.005, 0.025)
    missing_detail = linearstep(np.sqrt(expected_power) / (np.sqrt(observed_power) + 0.006), 2, 4)

    # Pixels with a high `local_ncc` are unoccluded regardless of the occluder's size, so they dominate the fit.
    expected_color, residual_std = _fit_lighting(
        cv2.cvtColor(median, cv2.COLOR_RGBA2RGB), gbuffer, pixel_weights, 0.03 + linearstep(local_ncc, 0.5, 0.8)
    )
    std = np.sqrt(np.square(model_std) + repeat_columns(np.square(np.maximum(residual_std, MIN_COLOR_STD))))
    colors = blur_image(gbuffer.log_opponent_color, 0.7)
    errors = colors - np.minimum(
        np.maximum(colors, erode_image(expected_color, ALIGNMENT_TOLERANCE)),
        dilate_image(expected_color, ALIGNMENT_TOLERANCE),
    )
    shading_change = np.abs(errors[..., 0].clip(*_SHADING_RANGE))
    shading_tolerance = repeat_channels(shading_change) * repeat_columns(_SHADING_CHANNEL_WEIGHTS)
    compensated_errors = (np.abs(errors) - shading_tolerance).clip(min=0)
    z_score, shading_compensated_z_score = (
        np.sqrt(compute_squared_norm(residual / std)) for residual in (errors, compensated_errors)
    )
    return AppearanceResiduals(
        gbuffer,
        expected_color,
        std,
        confidence,
        z_score,
        shading_compensated_z_score,
        local_ncc,
        detail_strength,
        missing_detail,
    )


def _estimate_misalignment(median: np.ndarray, gbuffer: GBuffer, pixel_weights: np.ndarray) -> np.ndarray:
    """Return the tracking error as an optical flow field.

    The flow is clamped and smoothed, so that it cannot warp the face into the shape of an occluder.
    """
    flow = compute_optical_flow(
        gbuffer.log_opponent_color[..., 0],
        np.where(median[..., 3] > 0.3, median[..., 0], gbuffer.log_opponent_color[..., 0]),
    )
    return compute_local_mean(flow.clip(-_MAX_FLOW, _MAX_FLOW), pixel_weights, 4, epsilon=0.05)


def _fit_lighting(
    expected_color: np.ndarray, gbuffer: GBuffer, pixel_weights: np.ndarray, match_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit the frame's exposure, contrast and light direction, and then the remaining low-frequency shading.

    Return the relit `expected_color` and the standard deviation [3] of the fit's residuals, which is large if the
    lighting clips or crushes a channel.
    """
    sample_indices = np.flatnonzero(pixel_weights > 0.3)[::3]
    if len(sample_indices) < 30:
        return expected_color, MIN_COLOR_STD
    centered_brightness = expected_color[..., 0] - expected_color.reshape(-1, 3)[sample_indices, 0].mean()
    regressors = cv2.merge(
        [np.ones_like(centered_brightness), centered_brightness.clip(-1, 1), *cv2.split(gbuffer.normals)[:2]]
    ).reshape(-1, 4)
    errors = gbuffer.log_opponent_color - expected_color
    x, y = (values.take(sample_indices, 0).T.copy() for values in (regressors, errors.reshape(-1, 3)))
    weights = (pixel_weights * match_weights).ravel()[sample_indices]
    fitted = compute_weighted_median(y.T[:, None], weights[:, None]).T
    for tolerance in (4, 3, 2, 2):
        weighted_x = x * (
            weights / np.square(1 + np.square((y - fitted) / (tolerance * MIN_COLOR_STD[:, None])).sum(0))
        )
        lighting_coefficients = np.linalg.solve(
            weighted_x @ x.T + np.diag([1e-6, 0.003, 0.01, 0.01]) * weighted_x[0].sum(), weighted_x @ y.T
        )
        fitted = lighting_coefficients.T @ x
    correction = cv2.transform(regressors.reshape(*centered_brightness.shape, 4), lighting_coefficients.T.copy())
    errors -= correction
    inlier_weights = pixel_weights * np.exp(-0.5 * compute_squared_norm(errors / repeat_columns(2.5 * MIN_COLOR_STD)))
    residual_std = 1.5 * compute_weighted_median(np.abs(y - fitted).T[:, None], weights[:, None])[0].astype(np.float32)
    return expected_color + correction + compute_local_mean(errors, inlier_weights, 12, epsilon=0.1), residual_std
