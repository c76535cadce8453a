"""Speaker adaptation: a performer's offsets from the generic visemes, learned from the shot's audio.

The model is a kernel ridge regression from the speech encoder's hidden features to the tracked mouth parameters.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from gswap_core.utils.frame_range import sample_indices

_MAX_FRAME_COUNT, _MIN_FRAME_COUNT, _FOLD_COUNT = 2000, 30, 5
_RIDGE_PENALTY = 0.1
# Regression shrinks predictions toward the mean, so the motion around the mean is amplified by this factor.
_MOTION_GAIN = 1.4
# A lower correlation with the tracked lip gap indicates audio from another speaker, or audio that is out of sync.
_MIN_CORRELATION = 0.25


@dataclass(frozen=True)
class AudioFeatures:
    """Regression inputs for T frames, derived from audio only."""

    features: Tensor
    """Standardized speech encoder features, shape [T, D]."""
    lip_gaps: Tensor
    """Lip gaps of the generic visemes in meters, shape [T]."""

    def __getitem__(self, frame_indices: Tensor) -> AudioFeatures:
        return AudioFeatures(self.features[frame_indices], self.lip_gaps[frame_indices])


@dataclass(frozen=True)
class LipRegressor:
    """A kernel ridge regressor from audio features to one performer's mouth parameters."""

    training_features: AudioFeatures
    weights: Tensor
    mean_mouth: Tensor
    """Mean mouth parameters over the speech frames, shape [M]."""
    correlation: float
    """Correlation between predicted and tracked lip gaps under 5-fold cross-validation."""

    def predict_mouth(self, audio_features: AudioFeatures, generic_mouth: Tensor) -> Tensor:
        """Return the performer-specific mouth parameters [T, M] that replace `generic_mouth`."""
        chunks = torch.arange(len(audio_features.lip_gaps)).split(_MAX_FRAME_COUNT)
        kernels = (_compute_kernel_matrix(audio_features[chunk], self.training_features) for chunk in chunks)
        offsets = torch.cat([(kernel @ self.weights).float() for kernel in kernels])
        return self.mean_mouth.lerp(generic_mouth + offsets, _MOTION_GAIN)


def fit_lip_regressor(
    audio_features: AudioFeatures, generic_mouth: Tensor, tracked_mouth: Tensor, tracked_gaps: Tensor
) -> LipRegressor | None:
    """Fit a regressor to the offsets from `generic_mouth` to `tracked_mouth`, both [T, M] over speech frames.

    Return None if there are too few frames or the cross-validated correlation is below `_MIN_CORRELATION`.
    """
    offsets = tracked_mouth - generic_mouth
    if len(offsets) < _MIN_FRAME_COUNT:
        return None
    frame_indices = torch.tensor(sample_indices(len(offsets), _MAX_FRAME_COUNT))
    audio_features = audio_features[frame_indices]
    offsets = offsets[frame_indices].double()
    tracked_gaps = tracked_gaps[frame_indices].double()
    inverse = torch.linalg.inv(
        _compute_kernel_matrix(audio_features, audio_features) + _RIDGE_PENALTY * torch.eye(len(frame_indices))
    )
    # The held-out residuals of every fold follow in closed form from the one inverse matrix.
    weights = inverse @ (tracked_gaps - audio_features.lip_gaps)
    folds = torch.arange(len(frame_indices)).chunk(_FOLD_COUNT)
    residuals = torch.cat([torch.linalg.solve(inverse[fold][:, fold], weights[fold]) for fold in folds])
    correlation = float(torch.corrcoef(torch.stack([tracked_gaps - residuals, tracked_gaps]))[0, 1])
    return (
        LipRegressor(audio_features, inverse @ offsets, tracked_mouth.mean(0), correlation)
        if correlation >= _MIN_CORRELATION
        else None
    )


def _compute_kernel_matrix(queries: AudioFeatures, references: AudioFeatures) -> Tensor:
    """Return the kernel matrix: an RBF kernel on the features plus an affine kernel on the generic lip gap.

    For audio far from the training data, only the affine term contributes.
    """
    squared_bandwidth = 2 * references.features.var(0).sum() + 1e-9
    squared_distances = torch.cdist(queries.features, references.features).square() / squared_bandwidth
    query_gaps, reference_gaps = (
        (gaps - references.lip_gaps.mean()) / (references.lip_gaps.std() + 1e-9)
        for gaps in (queries.lip_gaps, references.lip_gaps)
    )
    return (torch.exp(-squared_distances) + 1 + query_gaps[:, None] * reference_gaps).double()
