"""Mouth curves from recognized letters, coarticulated with dominance functions (Cohen and Massaro, 1993)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.ndimage
import torch
from torch import Tensor

from gswap_core.animate.grapheme_rules import graphemes_to_visemes
from gswap_core.animate.speech_encoder import FEATURE_FRAME_RATE, SpeechFeatures
from gswap_core.image.ramps import smoothstep


@dataclass(frozen=True)
class _Viseme:
    jaw_dominance: float
    """Peak dominance of the jaw target over neighboring visemes. It is low for sounds articulated with the tongue."""
    lip_dominance: float
    blendshape_weights: dict[str, float]


# The keys are the Oculus Lipsync viseme names.
_VISEMES = {
    "aa": _Viseme(1.0, 0.6, {"jawOpen": 0.40, "mouthLowerDown": 0.2, "mouthUpperUp": 0.15}),
    "E": _Viseme(1.0, 0.6, {"jawOpen": 0.26, "mouthLowerDown": 0.2, "mouthUpperUp": 0.15, "mouthStretch": 0.12}),
    "ih": _Viseme(1.0, 0.8, {"jawOpen": 0.15, "mouthLowerDown": 0.3, "mouthUpperUp": 0.2, "mouthStretch": 0.25}),
    "oh": _Viseme(1.0, 1.5, {"jawOpen": 0.24, "mouthFunnel": 0.35, "mouthPucker": 0.25}),
    "ou": _Viseme(1.5, 2.5, {"jawOpen": 0.10, "mouthFunnel": 0.2, "mouthPucker": 0.7}),
    "PP": _Viseme(1.5, 0.3, {"jawOpen": 0.02}),
    "FF": _Viseme(3.0, 3.0, {"jawOpen": 0.05, "mouthRollLower": 0.4, "mouthUpperUp": 0.2}),
    "TH": _Viseme(1.0, 0.3, {"jawOpen": 0.16, "mouthLowerDown": 0.15, "mouthUpperUp": 0.15}),
    "SS": _Viseme(2.0, 0.5, {"jawOpen": 0.05, "mouthLowerDown": 0.3, "mouthUpperUp": 0.2, "mouthStretch": 0.15}),
    "CH": _Viseme(2.0, 1.5, {"jawOpen": 0.06, "mouthLowerDown": 0.25, "mouthUpperUp": 0.25, "mouthFunnel": 0.45}),
    "RR": _Viseme(0.6, 0.7, {"jawOpen": 0.13, "mouthFunnel": 0.15, "mouthPucker": 0.25}),
    "DD": _Viseme(0.6, 0.15, {"jawOpen": 0.12, "mouthLowerDown": 0.2, "mouthUpperUp": 0.15}),
    "kk": _Viseme(0.25, 0.1, {"jawOpen": 0.2, "mouthLowerDown": 0.15, "mouthUpperUp": 0.1}),
}
_BLENDSHAPE_NAMES = (
    "jawOpen",
    *sorted({name for viseme in _VISEMES.values() for name in viseme.blendshape_weights} - {"jawOpen"}),
)
# The mouth reaches a viseme this many seconds before the speech encoder's timestamp for its letter.
_VISEME_LEAD_TIME = 0.02
# Exponential decay constants of the dominance before and after a viseme, and its cutoff radius, in seconds. The lips
# anticipate a viseme earlier than the jaw does.
_JAW_TIME_CONSTANTS, _LIP_TIME_CONSTANTS, _DOMINANCE_RADIUS = (0.035, 0.045), (0.06, 0.045), 0.5
# Constant dominance of a slightly open mouth, which is the only term far from any letter.
_BASELINE_DOMINANCE = 0.01
# Audio is speech if its level is within a margin of the level at the letters. The larger margin applies within
# `_NEAR_LETTER_RADIUS` seconds of a letter, and the smaller one applies everywhere.
_NEAR_LETTER_MARGIN_DB, _GLOBAL_MARGIN_DB, _NEAR_LETTER_RADIUS = 30.0, 12.0, 0.25
# Speech must also exceed the recording's noise floor by a margin, and exceed an absolute silence threshold.
_NOISE_MARGIN_DB, _SILENCE_DB = 5.0, -65.0
# In seconds. The mouth opens for inhalation well before speech and closes soon after it. Gaps shorter than
# `_MIN_PAUSE_DURATION` count as speech.
_ATTACK_DURATION, _RELEASE_DURATION, _MIN_PAUSE_DURATION = 0.45, 0.2, 0.2
_CLOSURE_RADIUS, _CLOSURE_RAMP_DURATION = 0.012, 0.045


def detect_voice_activity(loudness_db: Tensor, letter_times: list[float] | None) -> Tensor:
    """Return the voice activity for each element of `loudness_db` [N]: 1 during speech, easing to 0 in silence.

    If `letter_times` is None, every feature frame is a candidate for speech.
    """
    feature_indices = torch.arange(len(loudness_db))
    if letter_times is not None:
        feature_indices = (torch.tensor(letter_times) * FEATURE_FRAME_RATE).long().clamp(max=len(loudness_db) - 1)
    if not len(feature_indices):
        return torch.zeros(len(loudness_db))
    is_letter = torch.zeros(len(loudness_db), dtype=torch.bool).index_fill(0, feature_indices, True)
    is_near_letter = _compute_distance_transform(is_letter) < _NEAR_LETTER_RADIUS
    reference_db = loudness_db[feature_indices].quantile(0.75)
    near_threshold_db = (loudness_db.quantile(0.05) + _NOISE_MARGIN_DB).clamp(
        reference_db - _NEAR_LETTER_MARGIN_DB, reference_db - _GLOBAL_MARGIN_DB
    )
    threshold_db = torch.where(is_near_letter, near_threshold_db, reference_db - _GLOBAL_MARGIN_DB)
    is_voiced = loudness_db > threshold_db.clamp(min=_SILENCE_DB)
    # Discard loud segments with no letter in or near them, which are music or noise.
    is_near_voiced = _compute_distance_transform(is_voiced) < _MIN_PAUSE_DURATION / 2
    segment_labels = torch.from_numpy(scipy.ndimage.label(is_near_voiced.numpy())[0])
    is_speech_segment = (segment_labels > 0) & torch.isin(segment_labels, segment_labels[feature_indices])
    is_segment_interior = _compute_distance_transform(~is_speech_segment) > _MIN_PAUSE_DURATION / 2
    is_voiced = (is_voiced & is_speech_segment) | is_segment_interior

    feature_indices = torch.arange(len(is_voiced))
    previous_voiced_indices = torch.where(is_voiced, feature_indices, -np.inf).cummax(0).values
    next_voiced_indices = torch.where(is_voiced, feature_indices, np.inf).flip(0).cummin(0).values.flip(0)
    release = smoothstep((feature_indices - previous_voiced_indices) / FEATURE_FRAME_RATE, _RELEASE_DURATION, 0)
    attack = smoothstep((next_voiced_indices - feature_indices) / FEATURE_FRAME_RATE, _ATTACK_DURATION, 0)
    return release.maximum(attack)


def compute_mouth_curves(speech_features: SpeechFeatures) -> dict[str, Tensor]:
    """Return ARKit blendshape curves with one value for each frame of `speech_features`."""
    times = speech_features.times
    time_constants = torch.tensor([_JAW_TIME_CONSTANTS] + [_LIP_TIME_CONSTANTS] * (len(_BLENDSHAPE_NAMES) - 1))
    dominance_sums = torch.full((len(times), len(_BLENDSHAPE_NAMES)), _BASELINE_DOMINANCE)
    weighted_sums = dominance_sums * _get_target_weights(_VISEMES["kk"])
    for viseme_name, start_time in graphemes_to_visemes(speech_features.letters):
        viseme = _VISEMES[viseme_name]
        window = slice(
            *(max(round((start_time + sign * _DOMINANCE_RADIUS) * FEATURE_FRAME_RATE), 0) for sign in (-1, 1))
        )
        time_offsets = times[window, None] - (start_time - _VISEME_LEAD_TIME)
        dominance = torch.tensor([viseme.jaw_dominance] + [viseme.lip_dominance] * (len(_BLENDSHAPE_NAMES) - 1))
        dominance = dominance * torch.exp(
            -time_offsets.abs() / torch.where(time_offsets < 0, time_constants[:, 0], time_constants[:, 1])
        )
        dominance_sums[window] += dominance
        weighted_sums[window] += dominance * _get_target_weights(viseme)
    curves = weighted_sums / dominance_sums

    # Scale the jaw opening with loudness, so that stressed syllables have a larger opening.
    reference_db = speech_features.loudness.quantile(0.9)
    smoothed_db = torch.from_numpy(scipy.ndimage.gaussian_filter1d(speech_features.loudness, 1.5))
    stress = smoothstep(smoothed_db - reference_db, -25, 0)
    curves[:, 0] *= 0.7 + 0.4 * stress
    return dict(zip(_BLENDSHAPE_NAMES, curves.T, strict=True))


def compute_bilabial_closures(speech_features: SpeechFeatures, times: Tensor) -> Tensor:
    """Return the lip closure weights at `times`, shape [T]: 1 at the bilabial consonants p, b and m.

    The frame nearest to each bilabial is fully closed, regardless of the consonant's duration.
    """
    closure = torch.zeros(len(times))
    for viseme_name, start_time in graphemes_to_visemes(speech_features.letters):
        if viseme_name == "PP" and times[0] - _CLOSURE_RAMP_DURATION < start_time < times[-1] + _CLOSURE_RAMP_DURATION:
            time_distances = (times - (start_time - _VISEME_LEAD_TIME)).abs().float()
            closure = closure.maximum(
                smoothstep(time_distances, _CLOSURE_RADIUS + _CLOSURE_RAMP_DURATION, _CLOSURE_RADIUS)
            )
            closure[time_distances.argmin()] = 1
    return closure


def compute_nearest_letter_distance(speech_features: SpeechFeatures, times: Tensor) -> Tensor:
    """Return the distance in seconds from each of `times` to the nearest recognized letter."""
    letter_times = np.array([-np.inf, *speech_features.letter_times, np.inf])
    next_indices = np.searchsorted(letter_times, times)
    return torch.from_numpy(
        np.minimum(letter_times[next_indices] - times.numpy(), times.numpy() - letter_times[next_indices - 1])
    )


def _get_target_weights(viseme: _Viseme) -> Tensor:
    return torch.tensor([viseme.blendshape_weights.get(blendshape_name, 0.0) for blendshape_name in _BLENDSHAPE_NAMES])


def _compute_distance_transform(mask: Tensor) -> Tensor:
    """Return the distance in seconds from each feature frame to the nearest true element of `mask`."""
    if not mask.any():
        return torch.full((len(mask),), np.inf)
    return torch.from_numpy(scipy.ndimage.distance_transform_edt(~mask.numpy())).float() / FEATURE_FRAME_RATE
