from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch

from gswap_core.animate import lip_sync
from gswap_core.animate.arkit import arkit_to_performance
from gswap_core.animate.audio import SAMPLE_RATE, AudioClip, read_audio, split_into_windows
from gswap_core.animate.face_controls import FaceControls
from gswap_core.animate.grapheme_rules import graphemes_to_visemes
from gswap_core.animate.speech_encoder import SpeechFeatures, sample_at_times
from gswap_core.animate.timeline import make_plate_animation
from gswap_core.animate.visemes import compute_mouth_curves
from gswap_core.errors import UserError
from gswap_core.geometry import landmarks
from gswap_core.head.builtin import load_builtin_head

from .synthetic_data import (
    compute_face_landmarks,
    make_static_base_animation,
    make_track,
    measure_lip_gaps,
    write_audio,
)


def make_speech_features(text, letter_duration=0.09, start_time=1.0):
    """Return features for `text` with evenly spaced letters and `start_time` seconds of silence at each end."""
    times = torch.arange(round((2 * start_time + letter_duration * len(text)) * 50)) / 50
    loudness = torch.where(
        (times > start_time - 0.05) & (times < start_time + letter_duration * len(text)), -20.0, -70.0
    )
    features = torch.randn(len(times), 1, 8, generator=torch.Generator().manual_seed(0))
    return SpeechFeatures(
        [(letter, start_time + letter_duration * index) for index, letter in enumerate(text)], features, loudness
    )


def run_lip_sync(face, speech_features, base, regressor=None, generate_blinks=False):
    mouth_animation = lip_sync.predict_mouth_animation(face, speech_features, base.times, regressor)
    return lip_sync.apply_mouth_animation(face, base, mouth_animation, generate_blinks).performance


@pytest.mark.parametrize(
    ("word", "expected_visemes"),
    [
        ("PHONE", "FF oh DD"),
        ("LAMB", "DD aa PP"),
        ("KNIGHT", "DD aa ih DD"),
        ("HAPPY", "kk aa PP ih"),
        ("SHOOT", "CH ou DD"),
        ("THE", "TH E"),
    ],
)
def test_graphemes_map_to_expected_visemes(word, expected_visemes):
    assert [name for name, _ in graphemes_to_visemes(make_speech_features(word).letters)] == expected_visemes.split()


@pytest.mark.parametrize("frame_rate", [12, 24, 60])
def test_lips_close_on_bilabials_and_in_silence(face, frame_rate):
    base = make_static_base_animation(face, 2.7, frame_rate)
    gaps = measure_lip_gaps(face, run_lip_sync(face, make_speech_features("APABAMA", letter_duration=0.12), base))
    times = base.times.numpy()
    for index in range(7):
        nearest_gap = gaps[np.abs(times - (1 + 0.12 * index - 0.02)).argmin()]
        assert nearest_gap < 0.2 if index % 2 else nearest_gap > 5
    assert np.abs(gaps[(times < 0.45) | (times > 2.1)]).max() < 0.01


def test_consonant_is_coarticulated_with_next_vowel():
    pucker = [
        sample_at_times(compute_mouth_curves(make_speech_features(text))["mouthPucker"], torch.tensor([1.0]))
        for text in ("TOO", "TEA")
    ]
    assert pucker[0] > 0.3 and pucker[1] < 0.01


def test_mouth_stays_closed_for_audio_without_letters(face):
    speech_features = replace(make_speech_features("AAAA"), letters=[])
    performance = run_lip_sync(face, speech_features, make_static_base_animation(face, 2))
    assert np.abs(measure_lip_gaps(face, performance)).max() < 0.01


def test_lip_sync_replaces_mouth_and_preserves_brows(face):
    wave = (torch.arange(20) / 2).sin().relu()
    plate_performance = arkit_to_performance(face.head, {"jawOpen": wave / 2, "mouthPucker": wave, "browInnerUp": wave})
    result = run_lip_sync(
        face,
        make_speech_features(""),
        make_plate_animation(make_track(face, plate_performance), range(20), Fraction(25)),
    )
    result_landmarks = compute_face_landmarks(face, result)
    plate_landmarks = compute_face_landmarks(face, plate_performance)
    assert result_landmarks[:, landmarks.OUTER_LIPS].std(0).max() < 2e-4
    assert (result_landmarks - plate_landmarks)[:, landmarks.LEFT_BROW].abs().max() < 2e-4
    assert plate_landmarks[:, 336, 1].std() > 0.001


def test_blinks_are_added_only_to_intervals_without_blinks(face):
    base = make_static_base_animation(face, 20)
    first_result = run_lip_sync(face, make_speech_features(""), base, generate_blinks=True)
    closed_frame_indices = (face.compute_eye_apertures(first_result.expression).amax(1) < 1e-4).nonzero()[:, 0]
    assert 4 <= len(closed_frame_indices) <= 10 and closed_frame_indices.diff().min() > 35
    second_result = run_lip_sync(
        face,
        make_speech_features(""),
        make_plate_animation(make_track(face, first_result), range(500), Fraction(25)),
        generate_blinks=True,
    )
    assert (face.compute_eye_apertures(second_result.expression).amax(1) < 1e-4).sum() <= len(closed_frame_indices) + 2


def test_speaker_calibration_requires_audio_correlated_with_mouth():
    face = FaceControls(load_builtin_head(), load_builtin_head().template)
    speech_features, base = make_speech_features("TAKE" * 40), make_static_base_animation(face, 15)
    speaker_offset = sample_at_times(speech_features.features[:, 0, 0], base.times + 0.02)
    tracked_performance = arkit_to_performance(face.head, {"jawOpen": 0.25 + 0.06 * speaker_offset})
    training_slice = slice(25, 300)

    def fit_regressor(performance):
        return lip_sync.calibrate_speaker(
            face,
            speech_features,
            base.times[training_slice],
            performance[training_slice],
            face.head.create_rest_performance(),
        )

    predicted_gaps = measure_lip_gaps(
        face, run_lip_sync(face, speech_features, base, fit_regressor(tracked_performance))
    )
    assert np.corrcoef(predicted_gaps[300:], measure_lip_gaps(face, tracked_performance)[300:])[0, 1] > 0.55
    assert fit_regressor(tracked_performance[torch.arange(375).flip(0)]) is None


@pytest.mark.parametrize(
    ("file_name", "codec", "sample_rate", "layout"),
    [
        ("a.wav", "pcm_s16le", 16000, "mono"),
        ("a.wav", "pcm_s24le", 48000, "stereo"),
        ("a.wav", "pcm_f32le", 96000, "5.1"),
        ("a.mp3", "mp3", 44100, "stereo"),
        ("a.flac", "flac", 44100, "mono"),
        ("a.mp4", "aac", 48000, "stereo"),
    ],
)
def test_read_audio_preserves_sample_alignment(tmp_path, file_name, codec, sample_rate, layout):
    def generate_chirp(sample_rate):
        times = np.arange(sample_rate) / sample_rate
        return 0.2 * np.sin(2 * np.pi * (100 + 150 * times) * times)

    path = write_audio(
        tmp_path / file_name,
        generate_chirp(sample_rate),
        sample_rate,
        codec,
        layout,
        include_video=file_name == "a.mp4",
    )
    start_time = AudioClip.from_file(path).start
    audio = read_audio(path, float(start_time))
    assert abs(len(audio) - SAMPLE_RATE) < 600
    assert np.corrcoef(audio[:15000], generate_chirp(SAMPLE_RATE)[:15000])[0, 1] > 0.98
    AudioClip(path, start_time + Fraction(1, 2)).write_audio_stream(tmp_path / "trimmed.mov", Fraction(1, 4))
    for segment in (
        read_audio(path, float(start_time) + 0.5, float(start_time) + 0.75),
        read_audio(tmp_path / "trimmed.mov")[:4000],
    ):
        assert np.corrcoef(segment, generate_chirp(SAMPLE_RATE)[8000:12000])[0, 1] > 0.98


def test_read_audio_rejects_non_audio_file(tmp_path):
    (tmp_path / "a.wav").write_text("invalid")
    with pytest.raises(UserError, match=r"a\.wav: not an audio file"):
        read_audio(tmp_path / "a.wav")


@pytest.mark.parametrize("sample_count", [1, 320, 160_000, 160_001, 400_123])
def test_audio_windows_cover_each_feature_frame_once(sample_count):
    audio = np.arange(1, sample_count + 1, dtype=np.float32)
    assert np.array_equal(
        np.concatenate([window[::320][output_slice] for window, output_slice in split_into_windows(audio, 50)]),
        audio[::320],
    )


def test_speech_encoder_transcribes_speech_and_ignores_silence(shared_directory, speech_encoder):
    speech_features = speech_encoder.encode_audio(read_audio(shared_directory / "audio/speech.wav", 0, 3))
    assert "THE NEXT MORNING" in "".join(letter for letter, _ in speech_features.letters)
    assert len(speech_features.features) == len(speech_features.loudness) == 150
    assert not speech_encoder.encode_audio(np.zeros(SAMPLE_RATE, np.float32)).letter_times
