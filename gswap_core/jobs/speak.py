"""Lip sync job: animate a shot's avatar from an audio file."""

from __future__ import annotations

from pathlib import Path

import torch

from gswap_core import progress
from gswap_core.animate import lip_sync
from gswap_core.animate.audio import SAMPLE_RATE, AudioClip, read_audio
from gswap_core.animate.blendshape_network import BlendshapeNetwork
from gswap_core.animate.face_controls import FaceControls
from gswap_core.animate.speaker_adaptation import LipRegressor
from gswap_core.animate.speech_encoder import SpeechEncoder, compute_loudness
from gswap_core.errors import UserError
from gswap_core.jobs.animation_output import (
    OutputOptions,
    build_base_animation,
    validate_output_options,
    write_animation_output,
)
from gswap_core.networks.store import resolve_speech_model
from gswap_core.shot import Shot

_MAX_CALIBRATION_SECONDS = 120


def speak(
    shot: Shot,
    audio: Path,
    output_options: OutputOptions,
    model: str | None = None,
    calibrate: bool = True,
    blinks: bool = True,
) -> list[Path]:
    """Animate the avatar's mouth from the file `audio`, and return the written files.

    `model` is an ONNX network that maps audio to ARKit blendshape curves, or a wav2vec 2.0 model other than the
    default.
    """
    validate_output_options(shot, output_options, [audio])
    audio_clip = AudioClip.from_file(audio)
    samples = read_audio(audio, float(audio_clip.start))
    if not len(samples):
        raise UserError(f"{audio}: contains no audio")
    controls = FaceControls(shot.head(), shot.track().neutral_vertices)
    base_animation = build_base_animation(shot, output_options, len(samples) / SAMPLE_RATE)
    # Keep 1 s of audio after the last frame, because mouth shapes depend on the phonemes that follow.
    samples = samples[: round((float(base_animation.times[-1]) + 1) * SAMPLE_RATE)]
    if model and model.lower().endswith(".onnx"):
        curves = BlendshapeNetwork(Path(model)).predict_curves(samples, base_animation.times)
        mouth_animation = lip_sync.blendshapes_to_mouth_animation(
            controls, curves, compute_loudness(samples), base_animation.times
        )
    else:
        encoder = SpeechEncoder(*resolve_speech_model(model))
        speech_features = encoder.encode_audio(samples)
        if not speech_features.letters:
            progress.log_message(f"No speech was detected in {audio.name}, so the mouth stays closed.")
        mouth_animation = lip_sync.predict_mouth_animation(
            controls,
            speech_features,
            base_animation.times,
            calibrate_lip_regressor(shot, controls, encoder) if calibrate else None,
        )
    return write_animation_output(
        shot,
        output_options,
        lip_sync.apply_mouth_animation(controls, base_animation, mouth_animation, blinks),
        audio_clip,
    )


def calibrate_lip_regressor(shot: Shot, controls: FaceControls, encoder: SpeechEncoder) -> LipRegressor | None:
    """Fit a regressor from the plate's audio to the performer's tracked mouth motion.

    Return None if the plate has no audio, or if the audio is too short or uncorrelated with the mouth.
    """
    plate_entry, track = shot.manifest.plate, shot.track()
    if not plate_entry or not plate_entry.is_movie or not (plate := shot.plate()).audio_tracks:
        return None
    timing = plate.get_timing()
    timestamps = torch.from_numpy(timing.frame_boundaries)[
        track.frame_numbers - plate.frame_numbers[0]
    ].double() * float(timing.time_base)
    in_range = timestamps < _MAX_CALIBRATION_SECONDS
    samples = read_audio(
        plate.path,
        float(timing.start_time),
        float(timing.start_time) + min(float(timestamps[-1]), _MAX_CALIBRATION_SECONDS) + 0.1,
    )
    lip_regressor = None
    if len(samples) and in_range.any():
        rest_pose = controls.estimate_rest_pose(track.performance)
        lip_regressor = lip_sync.calibrate_speaker(
            controls, encoder.encode_audio(samples), timestamps[in_range], track.performance[in_range], rest_pose
        )
    progress.log_message(
        f"The mouth is fitted to the performer's own speech (lip gap correlation {lip_regressor.correlation:.2f})."
        if lip_regressor
        else "The plate's audio is too short or does not match the lip motion, so generic visemes are used."
    )
    return lip_regressor
