import numpy as np
import pytest
import torch

from gswap_core import demo
from gswap_core.geometry import landmarks
from gswap_core.head.builtin import load_builtin_head
from gswap_core.head.model import JAW, NECK
from gswap_core.image.color import linear_to_srgb8
from gswap_core.networks.landmarker import Landmarker
from gswap_core.networks.matting import load_matting_model
from gswap_core.plate import open_plate, read_photo


@pytest.fixture(scope="module", params=[demo.PERFORMER, demo.SOURCE], ids=["performer", "source"])
def synthetic_shot(request):
    return demo.render_shot(3, (320, 256), request.param, speed=12)


def test_detected_landmarks_match_ground_truth(synthetic_shot):
    head = load_builtin_head()
    for frame, vertices in zip(
        synthetic_shot.frames,
        head.pose_vertices(synthetic_shot.neutral_vertices, synthetic_shot.performance),
        strict=True,
    ):
        with Landmarker() as landmarker:
            predicted = landmarker.refine_landmarks(np.ascontiguousarray(frame[:, 32:-32]))
        expected = synthetic_shot.camera.project_points(head.interpolate_landmarks(vertices))[:, :2].numpy() - (32, 0)
        face_height = np.linalg.norm(expected[landmarks.FOREHEAD] - expected[landmarks.CHIN])
        assert np.linalg.norm(predicted[:, :2] - expected, axis=1).mean() < 0.03 * face_height


def test_builtin_matting_matches_ground_truth_matte(synthetic_shot):
    with load_matting_model(None) as matting_model:
        predicted = matting_model(synthetic_shot.frames[0][:, 32:-32]) > 0.5
    expected = synthetic_shot.mattes[0][:, 32:-32] > 127
    assert (predicted & expected).sum() / (predicted | expected).sum() > 0.9


def test_render_shot_is_deterministic():
    first, second = (demo.render_shot(1, 64).frames for _ in range(2))
    assert np.array_equal(first, second)


def test_procedural_performance_animates_jaw_eyelids_and_neck():
    performance = demo.render_shot(24, 8, speed=2).performance
    blink = performance.expression[:, load_builtin_head().expression_names.index("eyeBlinkLeft")]
    assert blink.min() < 0.01 and blink.max() > 0.7
    assert performance.pose[0, JAW, 0] == 0 and performance.pose[:, JAW, 0].max() > 0.08
    assert performance.pose[:, NECK, 1].min() < -0.3 and performance.pose[:, NECK, 1].max() > 0.3


def test_subjects_differ_in_shape():
    head = load_builtin_head()
    first, second = (
        head.interpolate_landmarks(subject.compute_neutral_vertices(head)) for subject in (demo.PERFORMER, demo.SOURCE)
    )
    assert torch.linalg.norm((first - first.mean(0)) - (second - second.mean(0)), dim=1).mean() > 0.003


@pytest.mark.parametrize(("file_name", "tolerance"), [("frames", 0), ("plate.mp4", 4)])
def test_write_plate_round_trips(tmp_path, file_name, tolerance):
    shot = demo.render_shot(2, (96, 64))
    plate = open_plate(demo.write_plate(tmp_path / file_name, shot))
    assert list(plate.frame_numbers) == [0, 1]
    decoded_frames = np.stack([frame.make_proxy(96) for frame in plate.read_frames()])
    assert np.abs(decoded_frames.astype(int) - shot.frames).mean() <= tolerance


def test_write_portrait_round_trips(tmp_path):
    photo = read_photo(demo.write_portrait(tmp_path / "portrait.png", 64))
    assert np.array_equal(linear_to_srgb8(photo), demo.render_portrait(64).frames[0])
