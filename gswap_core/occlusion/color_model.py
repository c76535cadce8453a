"""A color model: a small Gaussian mixture over log-opponent colors."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np
import scipy.cluster.vq

from gswap_core.occlusion.analysis_image import compute_squared_norm
from gswap_core.occlusion.log_opponent import MIN_COLOR_STD

_MAX_SAMPLE_COUNT = 1200
# In units of `MIN_COLOR_STD`. It is below 1 because a uniformly colored object varies less than skin.
_MIN_COMPONENT_STD = 0.4


@dataclass(frozen=True)
class GaussianMixture:
    """A Gaussian mixture whose parameters are in units of `MIN_COLOR_STD`."""

    means: np.ndarray
    whitening: np.ndarray
    log_weights: np.ndarray

    @staticmethod
    def from_samples(colors: np.ndarray, component_count: int) -> GaussianMixture:
        """Fit up to `component_count` components to `colors` [P, 3] by k-means. P must be at least 1."""
        samples = colors[:: len(colors) // _MAX_SAMPLE_COUNT + 1] / MIN_COLOR_STD
        sorted_samples = samples[samples[:, 0].argsort()]
        initial_centroids = sorted_samples[
            ((np.arange(component_count) + 0.5) / component_count * len(samples)).astype(int)
        ]
        labels, _ = scipy.cluster.vq.vq(samples, scipy.cluster.vq.kmeans(samples, initial_centroids, thresh=0.02)[0])
        clusters = [samples[labels == label] for label in np.unique(labels)]
        covariances = np.stack(
            [np.cov(cluster.T, bias=True) + _MIN_COMPONENT_STD**2 * np.eye(3) for cluster in clusters]
        )
        whitening = np.linalg.cholesky(np.linalg.inv(covariances)).astype(np.float32)
        mixture_weights = np.array([len(cluster) / len(samples) for cluster in clusters])
        means = np.stack([cluster.mean(0) for cluster in clusters])
        return GaussianMixture(means, whitening, np.log(mixture_weights * np.linalg.det(whitening)).astype(np.float32))

    def compute_log_density(self, colors: np.ndarray) -> np.ndarray:
        """Return the log density [H, W] of `colors` [H, W, 3], approximated by the maximum over components.

        It is normalized to 0 at the mean of a single Gaussian with unit variance.
        """
        log_densities = []
        for mean, whitening_matrix, log_weight in zip(self.means, self.whitening, self.log_weights, strict=True):
            whitened = cv2.transform(
                colors, np.column_stack([whitening_matrix.T / MIN_COLOR_STD, -mean @ whitening_matrix])
            )
            log_densities.append(log_weight - compute_squared_norm(whitened) / 2)
        return np.maximum.reduce(log_densities)
