"""Face identity embeddings.

They use dlib's network, which every installation includes, so faces are clustered identically on all machines.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from gswap_core.geometry import landmarks
from gswap_core.networks.encoders import load_encoders
from gswap_core.networks.store import ModelPaths
from gswap_core.track.detection import FaceDetection

# Thresholds on the distance between embeddings. dlib's standard threshold for one identity is 0.6; a match that is
# based on the embedding alone uses the stricter value.
STRICT_MATCH_THRESHOLD, MATCH_THRESHOLD = 0.5, 0.6


@dataclass(frozen=True)
class MeanEmbedding:
    """A weighted mean of face embeddings, stored as a sum and a weight so that instances can be added."""

    weighted_sum: np.ndarray
    weight: float
    """Sum of the sample weights. One frontal view has weight 1."""

    def __add__(self, other: MeanEmbedding) -> MeanEmbedding:
        return MeanEmbedding(self.weighted_sum + other.weighted_sum, self.weight + other.weight)

    def compute_distance(self, other: MeanEmbedding) -> float:
        """Return the Euclidean distance between this mean embedding and `other`."""
        return float(np.linalg.norm(self.weighted_sum / self.weight - other.weighted_sum / other.weight))


class FaceEmbedder:
    """A callable that embeds a detected face, with a weight that decreases as the face rotates toward profile."""

    def __init__(self) -> None:
        (self._encoder,) = load_encoders(ModelPaths(), "cpu", torch.float32)

    def __call__(self, detection: FaceDetection) -> MeanEmbedding:
        crop = torch.from_numpy(detection.crop).permute(2, 0, 1)[None] / 255
        embedding = self._encoder.encode_faces(crop, torch.from_numpy(detection.crop_landmarks)[None])[0].numpy()
        interocular_vector = detection.landmarks[landmarks.LEFT_EYE[0]] - detection.landmarks[landmarks.RIGHT_EYE[0]]
        weight = max(float(np.linalg.norm(interocular_vector[:2]) / np.linalg.norm(interocular_vector)) ** 6, 0.01)
        return MeanEmbedding(weight * embedding, weight)
