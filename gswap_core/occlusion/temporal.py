"""Propagation of masks between frames by optical flow, which keeps mattes stable in static image regions."""

from __future__ import annotations

import numpy as np

from gswap_core.occlusion.analysis_image import ANALYSIS_SIZE, blur_image, compute_squared_norm, repeat_columns
from gswap_core.occlusion.gbuffer import GBuffer
from gswap_core.occlusion.log_opponent import MIN_COLOR_STD
from gswap_core.occlusion.optical_flow import compute_optical_flow, warp_by_flow


class TemporalFlow:
    """The optical flow from a frame to the previous one, computed on first use."""

    def __init__(self, current: GBuffer, previous: GBuffer | None) -> None:
        """Store the G-buffers of two consecutive frames. `previous` is None at the start of a segment."""
        self._current, self._previous = current, previous
        self._cached_flow: tuple[np.ndarray, np.ndarray] | None = None

    def compute_flow(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the flow to the previous frame and its per-pixel confidence in [0, 1]. The result is cached."""
        if self._previous is None:
            shape = ANALYSIS_SIZE, ANALYSIS_SIZE
            return np.zeros((*shape, 2), np.float32), np.zeros(shape, np.float32)
        if self._cached_flow is None:
            current_color, previous_color = self._current.log_opponent_color, self._previous.log_opponent_color
            flow = compute_optical_flow(current_color[..., 0], previous_color[..., 0])
            color_residual = (current_color - warp_by_flow(previous_color, flow)) / repeat_columns(MIN_COLOR_STD)
            self._cached_flow = flow, np.exp(-0.5 * blur_image(compute_squared_norm(color_residual), 1.5))
        return self._cached_flow

    def warp_previous(self, previous_image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `previous_image` warped into the current frame, and the per-pixel confidence of the warp."""
        flow, confidence = self.compute_flow()
        return warp_by_flow(previous_image.astype(np.float32), flow), confidence

    def compute_temporal_prior(self, previous_mask: np.ndarray) -> np.ndarray:
        """Return log odds that bias each unchanged pixel toward its label in `previous_mask`."""
        if not previous_mask.any():
            return np.zeros((ANALYSIS_SIZE, ANALYSIS_SIZE), np.float32)
        warped_mask, confidence = self.warp_previous(previous_mask)
        return (0.6 * warped_mask - 0.25) * confidence
