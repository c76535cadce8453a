"""Lip sync: mouth animation from speech audio."""

from __future__ import annotations

from dataclasses import dataclass, replace

import scipy.ndimage
import torch
from torch import Tensor

from gswap_core.animate.arkit import arkit_to_performance
from gswap_core.animate.blinks import add_blinks
from gswap_core.animate.face_controls import FaceControls, get_mouth_parameters
from gswap_core.animate.speaker_adaptation import AudioFeatures, LipRegressor, fit_lip_regressor
from gswap_core.animate.speech_encoder import SpeechFeatures, sample_at_times
from gswap_core.animate.timeline import BaseAnimation
from gswap_core.animate.visemes import (
    compute_bilabial_closures,
    compute_mouth_curves,
    compute_nearest_letter_distance,
    detect_voice_activity,
)
from gswap_core.avatar.data import Animation
from gswap_core.head.model import Performance

# Time offsets from a frame at which its audio features are sampled, in seconds, and the standard deviation of their
# temporal smoothing, in feature frames.
_CONTEXT_OFFSETS, _SMOOTHING_SIGMA = (0.0, 0.04), 0.8
# Audio farther than this from every recognized letter, in seconds, is non-speech, such as breathing or laughter.
_MAX_LETTER_DISTANCE = 0.08
_BILABIAL_BLENDSHAPES = {"mouthPress": 0.2, "mouthRollLower": 0.1, "mouthRollUpper": 0.1}


@dataclass(frozen=True)
class MouthAnimation:
    """Mouth parameters and voice activity for T frames of speech."""

    mouth: Tensor
    """Offsets of the mouth parameters from the rest pose, shape [T, 3 + E]."""
    voice_activity: Tensor
    """Voice activity, shape [T]: 1 during speech and 0 in silence."""


def calibrate_speaker(
    face: FaceControls,
    speech_features: SpeechFeatures,
    times: Tensor,
    tracked_performance: Performance,
    rest_pose: Performance,
) -> LipRegressor | None:
    """Fit a speaker-specific lip regressor to `tracked_performance`, or return None if the data is insufficient.

    `times` locates each tracked frame in `speech_features`, in seconds. Pauses are excluded, since audio does not
    predict mouth motion in them.
    """
    generic_mouth, voice_activity = _predict_generic_mouth(face, speech_features, times)
    speech_mask = (voice_activity == 1) & (
        compute_nearest_letter_distance(speech_features, times) < _MAX_LETTER_DISTANCE
    )
    tracked_mouth = (get_mouth_parameters(tracked_performance) - get_mouth_parameters(rest_pose))[speech_mask]
    generic_mouth = generic_mouth[speech_mask]
    return fit_lip_regressor(
        _build_audio_features(face, speech_features, times[speech_mask], generic_mouth),
        generic_mouth,
        tracked_mouth,
        face.compute_lip_gap(tracked_mouth),
    )


def predict_mouth_animation(
    face: FaceControls, speech_features: SpeechFeatures, times: Tensor, regressor: LipRegressor | None
) -> MouthAnimation:
    """Predict the mouth animation at `times` from `speech_features`, adapted to the speaker if `regressor` is set."""
    mouth, voice_activity = _predict_generic_mouth(face, speech_features, times)
    if regressor:
        audio_features = _build_audio_features(face, speech_features, times, mouth)
        mouth = face.resolve_lip_intersection(regressor.predict_mouth(audio_features, mouth))
    bilabial_curves = {name: torch.tensor([weight]) for name, weight in _BILABIAL_BLENDSHAPES.items()}
    bilabial_mouth = get_mouth_parameters(arkit_to_performance(face.head, bilabial_curves))
    closures = compute_bilabial_closures(speech_features, times)
    return MouthAnimation(mouth.lerp(bilabial_mouth, closures[:, None]), voice_activity)


def blendshapes_to_mouth_animation(
    face: FaceControls, curves: dict[str, Tensor], loudness: Tensor, times: Tensor
) -> MouthAnimation:
    """Convert the ARKit `curves` that a blendshape network predicted at `times` to a mouth animation."""
    return MouthAnimation(
        get_mouth_parameters(arkit_to_performance(face.head, curves)),
        sample_at_times(detect_voice_activity(loudness, None), times),
    )


def apply_mouth_animation(
    face: FaceControls, base: BaseAnimation, mouth_animation: MouthAnimation, generate_blinks: bool
) -> Animation:
    """Return the animation of `base` with the performer's mouth replaced by `mouth_animation`.

    The head pose, eyes and brows keep their tracked values, apart from the blinks that `generate_blinks` adds.
    """
    rest_mouth = get_mouth_parameters(face.estimate_rest_pose(base.tracked_performance))
    mouth = rest_mouth + mouth_animation.voice_activity[:, None] * mouth_animation.mouth
    performance = face.replace_mouth(base.animation.performance, mouth)
    if generate_blinks:
        performance = add_blinks(face, performance, base.times, mouth_animation.voice_activity)
    return replace(base.animation, performance=performance)


def _predict_generic_mouth(face: FaceControls, speech_features: SpeechFeatures, times: Tensor) -> tuple[Tensor, Tensor]:
    """Return the speaker-independent mouth parameters and the voice activity at `times`."""
    curves = {name: sample_at_times(curve, times) for name, curve in compute_mouth_curves(speech_features).items()}
    mouth = get_mouth_parameters(arkit_to_performance(face.head, curves))
    closures = compute_bilabial_closures(speech_features, times)
    voice_activity = detect_voice_activity(speech_features.loudness, speech_features.letter_times)
    return mouth * (1 - closures[:, None]), sample_at_times(voice_activity, times)


def _build_audio_features(
    face: FaceControls, speech_features: SpeechFeatures, times: Tensor, generic_mouth: Tensor
) -> AudioFeatures:
    """Build the lip regressor's input features at `times`.

    Standardizing the features per recording removes much of the effect of the microphone and the room acoustics.
    """
    features = speech_features.features.float()
    features = torch.nn.functional.normalize(
        (features - features.mean(0)) / (features.std(0, correction=0) + 1e-5), dim=2
    )
    smoothed = torch.from_numpy(scipy.ndimage.gaussian_filter1d(features.flatten(1).numpy(), _SMOOTHING_SIGMA, axis=0))
    return AudioFeatures(
        torch.cat([sample_at_times(smoothed, times + offset) for offset in _CONTEXT_OFFSETS], 1),
        face.compute_lip_gap(generic_mouth),
    )
