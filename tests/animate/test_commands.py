import json
import shutil

import av
import numpy as np
import onnx
import pytest
import torch

from gswap_core import demo
from gswap_core.animate.audio import read_audio
from gswap_core.animate.face_controls import FaceControls
from gswap_core.head.builtin import load_builtin_head
from gswap_core.jobs.animation_file import AnimationRecord
from gswap_core.utils.serialization import load_record

from ..exchange.test_commands import get_command_error, run_command
from .synthetic_data import measure_lip_gaps, write_audio

FRAME_COUNT = 6


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory):
    """Yield a directory with a swapped shot, an audio file and an ONNX network that maps amplitude to `jawOpen`.

    The audio is nonzero only from 0.5 s to 1 s.
    """
    directory = tmp_path_factory.mktemp("animate")
    times = np.arange(66150) / 44100
    write_audio(directory / "speech.wav", 0.5 * np.sin(2000 * times) * (abs(times - 0.75) < 0.25), 44100, "pcm_s16le")
    network_definition = """<ir_version: 8, opset_import: ["" : 11]>
    jaw (float[1, N] audio) => (float[1, T, 1] weights) {
        amplitude = Abs(audio)
        channels = Unsqueeze <axes = [1]> (amplitude)
        level = AveragePool <kernel_shape = [533], strides = [533]> (channels)
        weights = Transpose <perm = [0, 2, 1]> (level) }"""
    onnx.save(onnx.parser.parse_model(network_definition), directory / "jaw.onnx")
    (directory / "config.json").write_text(json.dumps({"blendshape_names": ["jawOpen"]}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GSWAP_MODELS", str(directory))
        plate = demo.write_plate(directory / "plate.mp4", demo.render_shot(FRAME_COUNT, 192, speed=3))
        source_arguments = "--source", demo.write_portrait(directory / "photo.png", 320), "--consent", "nobody"
        assert run_command("swap", plate, *source_arguments, "--out", directory / "swap.mp4", "--preset", "smoke") == 0
        yield directory


def load_lip_gaps(path):
    return measure_lip_gaps(
        FaceControls(load_builtin_head(), load_builtin_head().template), load_record(path, AnimationRecord).performance
    )


def count_video_frames(path):
    with av.open(path) as container:
        return sum(1 for _ in container.decode(video=0))


def test_reenact_transfers_lip_motion_from_video(work_directory, tmp_path, record_property):
    ground_truth = demo.render_shot(12, 256, demo.SOURCE, speed=2.5)
    clip_path = demo.write_plate(tmp_path / "driver.mp4", ground_truth)
    output_path = tmp_path / "animation.npz"
    assert run_command("reenact", work_directory / "swap.shot", "--driver", clip_path, "--out", output_path) == 0
    driver_face = FaceControls(load_builtin_head(), ground_truth.neutral_vertices)
    expected = measure_lip_gaps(driver_face, ground_truth.performance)
    correlation = float(np.corrcoef(load_lip_gaps(output_path), expected)[0, 1])
    record_property("correlation", correlation)
    assert correlation > 0.9


def test_reenact_accepts_shot_and_mesh_drivers(work_directory, tmp_path):
    shot_directory, head = work_directory / "swap.shot", load_builtin_head()
    command = "reenact", shot_directory, "--driver"
    assert run_command(*command, shot_directory, "--out", tmp_path / "from_shot.npz", "--over-plate") == 0
    tracked_pose = np.load(shot_directory / "track.npz")["performance.pose"]
    assert np.allclose(
        load_record(tmp_path / "from_shot.npz", AnimationRecord).performance.pose, tracked_pose, atol=1e-5
    )

    performance = head.create_rest_performance(3)
    performance.pose[:, 2, 0] = torch.tensor([0, 0.1, 0.2])
    np.save(tmp_path / "meshes.npy", head.pose_vertices(head.template, performance))
    output_path = tmp_path / "from_meshes.npz"
    assert run_command(*command, tmp_path / "meshes.npy", "--driver-rate", 12, "--out", output_path) == 0
    jaw_angles = load_record(output_path, AnimationRecord).performance.pose[:, 2, 0]
    assert (jaw_angles - jaw_angles[0]).tolist() == pytest.approx([0, 0.05, 0.1, 0.15, 0.2, 0.2], abs=0.02)


def test_reenact_composites_csv_driver_over_plate_with_replacement_audio(work_directory, tmp_path):
    (tmp_path / "take.csv").write_text("JawOpen\n" + "0.5\n" * 60)
    driver_arguments = "--driver", tmp_path / "take.csv", "--over-plate", "--audio", work_directory / "speech.wav"
    output_arguments = "--frames", "1-3", "--out", tmp_path / "dub.mov"
    assert run_command("reenact", work_directory / "swap.shot", *driver_arguments, *output_arguments) == 0
    assert count_video_frames(tmp_path / "dub.mov") == 3
    assert len(read_audio(tmp_path / "dub.mov")) == pytest.approx(2000, abs=400)


def test_speak_with_blendshape_network_animates_lips_and_muxes_audio(work_directory, tmp_path):
    audio_path, video_path = work_directory / "speech.wav", tmp_path / "speech.mp4"
    command = "speak", work_directory / "swap.shot", "--audio", audio_path, "--model", work_directory / "jaw.onnx"
    assert run_command(*command, "--out", tmp_path / "animation.npz") == 0
    assert run_command(*command, "--out", video_path, "--background", "white") == 0
    gaps = load_lip_gaps(tmp_path / "animation.npz")
    assert np.flatnonzero(gaps > gaps[0] + 5).tolist() == pytest.approx(list(range(12, 24)), abs=1)
    assert count_video_frames(video_path) == len(gaps) == 36
    assert np.corrcoef(read_audio(video_path)[:23000], read_audio(audio_path)[:23000])[0, 1] > 0.98


def test_speak_with_wav2vec_keeps_mouth_closed_in_silence(work_directory, tmp_path, speech_encoder):
    silence_path = write_audio(tmp_path / "silence.mp3", np.zeros(24000), 48000, "mp3", "stereo")
    output_path = tmp_path / "animation.npz"
    assert run_command("speak", work_directory / "swap.shot", "--audio", silence_path, "--out", output_path) == 0
    assert load_lip_gaps(output_path).max() < 2


def test_animation_commands_reject_invalid_arguments(work_directory, tmp_path, capsys):
    shot_directory = work_directory / "swap.shot"
    clip_path = shutil.copy(work_directory / "plate.mp4", tmp_path / "driver.mp4")
    assert "would overwrite the input" in get_command_error(
        capsys, "reenact", shot_directory, "--driver", clip_path, "--out", clip_path, "--overwrite"
    )
    assert "contains no audio" in get_command_error(
        capsys, "speak", shot_directory, "--audio", clip_path, "--out", tmp_path / "a.mp4"
    )
    speak_arguments = "speak", shot_directory, "--audio", work_directory / "speech.wav", "--out", tmp_path / "a.mp4"
    assert "outside the clip" in get_command_error(capsys, *speak_arguments, "--frames", "3-99")
    assert "--background cannot be combined" in get_command_error(
        capsys, *speak_arguments, "--over-plate", "--background", "red"
    )
    shutil.copy(work_directory / "config.json", tmp_path)
    (tmp_path / "invalid.onnx").write_text("invalid")
    assert "not a valid ONNX model" in get_command_error(capsys, *speak_arguments, "--model", tmp_path / "invalid.onnx")
