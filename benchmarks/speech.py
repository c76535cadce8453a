"""Benchmark of the accuracy and speed of lip motion predicted from audio.

    python benchmarks/speech.py SHOT

SHOT is a tracked shot of a video with audio. The lip regressor is fitted on the first 80% of the frames and evaluated
on the last 20%.
"""

from __future__ import annotations

import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from gswap_core.animate import lip_sync
from gswap_core.animate.audio import SAMPLE_RATE, read_audio
from gswap_core.animate.face_controls import FaceControls
from gswap_core.animate.speech_encoder import SpeechEncoder
from gswap_core.animate.timeline import make_plate_animation
from gswap_core.head.model import Performance
from gswap_core.head.performance import compute_posed_landmarks
from gswap_core.networks.store import resolve_speech_model
from gswap_core.shot import open_shot


def main(shot_directory: Path) -> None:
    with open_shot(shot_directory, read_only=True) as shot:
        head, track, plate = shot.head(), shot.track(), shot.plate()

    def compute_lip_gaps(performance: Performance) -> np.ndarray:
        """Return the vertical distance between the upper and lower lip centers in each frame, in millimeters."""
        landmarks = compute_posed_landmarks(head, track.neutral_vertices, performance.remove_head_motion())
        return 1000 * (landmarks[:, 13, 1] - landmarks[:, 14, 1]).numpy()

    face_controls = FaceControls(head, track.neutral_vertices)
    speech_encoder = SpeechEncoder(*resolve_speech_model(None))
    frame_rate = float(plate.frame_rate)
    split_frame_number = plate.frame_numbers[len(plate.frame_numbers) * 4 // 5]
    training_performance = track.performance[track.frame_numbers < split_frame_number]
    timestamps = track.frame_numbers[track.frame_numbers < split_frame_number].double() / frame_rate
    lip_regressor = lip_sync.calibrate_speaker(
        face_controls,
        speech_encoder.encode_audio(read_audio(plate.path, 0, split_frame_number / frame_rate)),
        timestamps,
        training_performance,
        face_controls.estimate_rest_pose(training_performance),
    )
    base_animation = replace(
        make_plate_animation(track, range(split_frame_number, plate.frame_numbers.stop), plate.frame_rate),
        tracked_performance=training_performance,
    )
    tracked_gaps = compute_lip_gaps(base_animation.animation.performance)
    audio = read_audio(plate.path, split_frame_number / frame_rate)

    for name, regressor in (("generic visemes", None), ("adapted to the performer", lip_regressor)):
        start_time = time.process_time()
        mouth_animation = lip_sync.predict_mouth_animation(
            face_controls, speech_encoder.encode_audio(audio), base_animation.times, regressor
        )
        speech_animation = lip_sync.apply_mouth_animation(
            face_controls, base_animation, mouth_animation, generate_blinks=True
        )
        real_time_factor = (time.process_time() - start_time) / (len(audio) / SAMPLE_RATE)
        correlation = np.corrcoef(compute_lip_gaps(speech_animation.performance), tracked_gaps)[0, 1]
        print(f"{name}: lip gap correlation {correlation:.2f}; {real_time_factor:.2f} s of CPU per second of audio")

    silent_features = speech_encoder.encode_audio(0 * audio)
    silent_mouth = lip_sync.predict_mouth_animation(face_controls, silent_features, base_animation.times, lip_regressor)
    silent_animation = lip_sync.apply_mouth_animation(face_controls, base_animation, silent_mouth, generate_blinks=True)
    max_silent_gap = compute_lip_gaps(silent_animation.performance).max()
    neutral_gap = compute_lip_gaps(head.create_rest_performance())[0]
    print(f"silence: maximum lip gap {max_silent_gap:.1f} mm; neutral face {neutral_gap:.1f} mm")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
