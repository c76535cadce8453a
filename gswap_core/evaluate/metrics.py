"""The paper's four per-frame metrics: identity similarity, pose error, expression error and video identity distance."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Annotated

import roma
import torch
from torch import Tensor

from gswap_core.utils.stored_keys import Key

WORST_FRAME_COUNT = 3


@dataclass(frozen=True)
class ClipFeatures:
    """The face features extracted from each of T frames of a clip."""

    embeddings: Tensor
    """Unit-length identity embeddings, shape [T, D]."""
    rotations: Tensor
    """Head rotation matrices, shape [T, 3, 3]. The unrotated head faces +Z with +Y up."""
    expressions: Tensor
    """Expression coefficients, shape [T, E]."""


@dataclass(frozen=True)
class Metric:
    mean: Annotated[float | None, Key("mean")]
    worst_frames: Annotated[list[int], Key("worst_frames")]
    curve: Annotated[list[float | None], Key("curve")]
    """The value of each frame, or None where it is undefined."""

    @classmethod
    def from_values(cls, frame_numbers: Tensor, values: Tensor, higher_is_better: bool = False) -> Metric:
        """Summarize the per-frame `values` of `frame_numbers`. NaN marks a frame without a value."""
        finite_mask = values.isfinite()
        worst_first = values[finite_mask].argsort(descending=not higher_is_better, stable=True)
        worst_frames = frame_numbers[finite_mask][worst_first[:WORST_FRAME_COUNT]]
        curve = [round(value, 4) if math.isfinite(value) else None for value in values.tolist()]
        return cls(round(float(values.nanmean()), 4) if finite_mask.any() else None, worst_frames.tolist(), curve)


def compute_metrics(
    frame_numbers: Tensor,
    segment_ids: Tensor,
    plate_features: ClipFeatures,
    result_features: ClipFeatures,
    source_embedding: Tensor,
) -> dict[str, Metric]:
    """Compute the metrics of `result_features` against `plate_features` and `source_embedding` [D], by report key.

    `frame_numbers` and `segment_ids` have shape [T]. The segment ID changes at each cut.
    """
    result_angles = roma.rotmat_to_euler("YXZ", result_features.rotations)
    angle_errors = result_angles - roma.rotmat_to_euler("YXZ", plate_features.rotations)
    is_consecutive = (frame_numbers.diff() == 1) & (segment_ids.diff() == 0)

    def compute_temporal_distance(features: ClipFeatures) -> Metric:
        distances = features.embeddings.diff(dim=0).norm(dim=1).where(is_consecutive, torch.nan)
        return Metric.from_values(frame_numbers, torch.cat([torch.tensor([torch.nan]), distances]))

    return {
        "identity": Metric.from_values(
            frame_numbers, 100 * result_features.embeddings @ source_embedding, higher_is_better=True
        ),
        "plate_identity": Metric.from_values(frame_numbers, 100 * plate_features.embeddings @ source_embedding),
        "performer_left": Metric.from_values(
            frame_numbers, 100 * (result_features.embeddings * plate_features.embeddings).sum(1)
        ),
        "pose_degrees": Metric.from_values(frame_numbers, ((angle_errors.rad2deg() + 180) % 360 - 180).norm(dim=1)),
        "expression": Metric.from_values(
            frame_numbers, (result_features.expressions - plate_features.expressions).norm(dim=1)
        ),
        "video_identity_distance": compute_temporal_distance(result_features),
        "plate_video_identity_distance": compute_temporal_distance(plate_features),
    }
