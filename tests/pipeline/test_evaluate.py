import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from gswap_core import demo
from gswap_core.evaluate.metrics import ClipFeatures, compute_metrics
from gswap_core.jobs.evaluate import select_face_recognizer


@pytest.fixture
def run_evaluation(shot_copy, run_gswap):
    def generate_report(*options):
        result = run_gswap("evaluate", shot_copy.directory, *options)
        return json.loads((shot_copy.directory / "evaluation.json").read_bytes()) | {
            "notes": result.get_messages("note")
        }

    return generate_report


def write_onnx_network(path, first_operator):
    """Write an ONNX network that applies `first_operator` with a zero operand and outputs each channel's mean."""
    text = f"""<ir_version: 8, opset_import: ["": 13]>
        means (float[1, 3, 112, 112] chip) => (float[1, 3, 1, 1] vector) <float zero = {{0}}> {{
            same = {first_operator}(chip, zero)
            vector = GlobalAveragePool(same)
        }}"""
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def test_metrics_match_their_definitions():
    frame_numbers, segment_ids = torch.tensor([10, 11, 12, 14]), torch.tensor([0, 0, 1, 1])

    def make_clip(embeddings, angles, expression):
        rotations = torch.tensor(Rotation.from_euler("YXZ", angles, degrees=True).as_matrix()).float()
        return ClipFeatures(torch.tensor(embeddings), rotations, torch.tensor(expression).expand(4, 2))

    plate = make_clip([[0.0, 1]] * 4, [[179, 10, 0]] * 4, [0.0, 0.0])
    result = make_clip([[1.0, 0], [0.6, 0.8], [0.8, 0.6], [1, 0]], [[179, 10, 0]] * 3 + [[-178, 14, 0]], [0.3, 0.4])
    metrics = compute_metrics(frame_numbers, segment_ids, plate, result, torch.tensor([1.0, 0]))
    assert (metrics["identity"].mean, metrics["identity"].worst_frames) == (85, [11, 12, 10])
    assert metrics["performer_left"].curve == [0, 80, 60, 0]
    assert metrics["pose_degrees"].curve == pytest.approx([0, 0, 0, 5], abs=1e-3)
    assert metrics["pose_degrees"].worst_frames[0] == 14
    assert metrics["expression"].mean == 0.5
    assert metrics["video_identity_distance"].curve == [None, round(0.8**0.5, 4), None, None]


def test_evaluate_defaults_to_last_comp_and_flags_training_network(shot_copy, run_evaluation):
    report = run_evaluation()
    assert report["networks"]["identity"] == {"name": "dlib", "used_in_training": True}
    assert "dlib (used in training" in report["notes"][0]
    assert report["frames"] == list(range(8))
    assert report["measures"]["identity"]["mean"] > report["measures"]["plate_identity"]["mean"] + 5
    assert report["reconstruction"]["face_psnr"] > 22
    assert "ConsentID" in Image.open(shot_copy.directory / "evaluation.png").text


def test_plate_compared_with_itself_has_zero_error(shot_copy, run_evaluation):
    means = {
        name: metric["mean"]
        for name, metric in run_evaluation("--result", shot_copy.plate, "--frames", "0-2")["measures"].items()
    }
    assert (means["pose_degrees"], means["expression"], means["performer_left"]) == (0, 0, pytest.approx(100))


def test_evaluate_reports_rotated_frame_and_missing_face_in_partial_video(shot_copy, run_evaluation, run_gswap):
    frames = shot_copy.ground_truth.frames[2:].copy()
    frames[2], frames[5] = np.asarray(Image.fromarray(frames[2]).rotate(12, Image.Resampling.BICUBIC)), 0
    video = demo.write_plate(shot_copy.root / "spoilt.mp4", replace(shot_copy.ground_truth, frames=frames))
    run_gswap("evaluate", shot_copy.directory, "--result", video, check=False).assert_error("spoilt.mp4", "--frames")
    report = run_evaluation("--result", video, "--frames", "2-7")
    assert report["faces_lost"] == [7]
    assert report["measures"]["pose_degrees"]["worst_frames"][0] == 4
    assert report["measures"]["pose_degrees"]["curve"][2] == pytest.approx(12, abs=3)


def test_recognizer_input_range_matches_network(tmp_path):
    def get_input_level(recognizer):
        return recognizer.encoder(torch.ones(1, 3, 112, 112))[0, 0].item()

    model_directory = Path(os.environ["GSWAP_MODELS"])
    write_onnx_network(model_directory / "sface.onnx", "Add")
    write_onnx_network(model_directory / "arcface.onnx", "Add")
    default_recognizer = select_face_recognizer(None)
    assert (
        default_recognizer.encoder.name,
        default_recognizer.used_in_training,
        get_input_level(default_recognizer),
    ) == ("SFace", False, 255)
    custom_recognizer = select_face_recognizer(write_onnx_network(tmp_path / "own.onnx", "Sub"))
    assert (custom_recognizer.used_in_training, get_input_level(custom_recognizer)) == (False, 255)
    arcface_copy = select_face_recognizer(write_onnx_network(tmp_path / "copy.onnx", "Add"))
    assert (arcface_copy.used_in_training, get_input_level(arcface_copy)) == (True, 1)


@pytest.mark.parametrize("option", ["--encoder", "--landmarker", "--result"])
def test_evaluate_rejects_invalid_file(shot_copy, run_gswap, option):
    (shot_copy.root / "bad.bin").write_bytes(b"nothing useful")
    run_gswap("evaluate", shot_copy.directory, option, shot_copy.root / "bad.bin", check=False).assert_error("bad.bin")


def test_evaluate_rejects_modified_source_photo(shot_copy, run_gswap):
    manifest_path = shot_copy.directory / "shot.json"
    manifest_path.write_text(manifest_path.read_text("utf-8").replace("source.png", "plate/0000.png"), "utf-8")
    run_gswap("evaluate", shot_copy.directory, check=False).assert_error("0000.png", "changed", "--source")
