"""Tests of the MediaPipe networks. The expected values are the outputs of mediapipe 0.10.21 on the same images."""

import subprocess
import sys
import zipfile
from dataclasses import astuple

import cv2
import numpy as np
import pytest

from gswap_core import demo
from gswap_core.errors import UserError
from gswap_core.networks.bundled_weights import read_weights
from gswap_core.networks.face_landmarker_task import FaceLandmarkerTask
from gswap_core.networks.hands import FINGERS, WRIST, open_hand_tracker
from gswap_core.networks.landmarker import Landmarker, SquareRoi
from gswap_core.networks.matting import load_matting_model

# Landmark indices of the nose tip, upper lip, chin, both upper eyelids and both irises.
CHECKED_LANDMARKS = [1, 13, 152, 159, 386, 468, 473]
# fmt: off
HAND_JOINTS = np.array([
    (160, 250), (128, 228), (104, 200), (88, 174), (72, 154), (130, 164), (120, 126), (114, 102), (110, 80), (154, 158),
    (152, 114), (151, 88), (150, 64), (176, 162), (182, 122), (186, 98), (189, 76), (196, 174), (210, 144), (219, 126),
    (226, 108),
])
# fmt: on


def make_approx_array(expected, tolerance):
    return pytest.approx(np.array(expected), abs=tolerance)


def draw_hand_image():
    mask = np.zeros((320, 320), np.uint8)
    cv2.polylines(mask, [HAND_JOINTS[[WRIST, *finger]] for finger in FINGERS], False, 1, 24)
    cv2.fillConvexPoly(mask, np.array([(128, 250), (120, 168), (154, 152), (203, 170), (192, 250)]), 1)
    mask[245:, 130:190] = 1
    shading = np.sqrt(cv2.distanceTransform(mask, cv2.DIST_L2, cv2.DIST_MASK_PRECISE).clip(0, 12) / 12)
    return np.where(mask[..., None], (0.4 + 0.6 * shading[..., None]) * (225, 170, 140), 120).astype(np.uint8)


@pytest.fixture(scope="module")
def frames():
    return demo.render_shot(3, (320, 256), speed=12).frames


@pytest.fixture
def crops(frames):
    return frames[:, :, 32:-32]


@pytest.fixture
def landmarker():
    with Landmarker() as instance:
        yield instance


@pytest.mark.parametrize(
    ("rotation_count", "expected_square", "expected_roll"),
    [(0, (160.67, 125.89, 112.32), 0.02), (1, (132.42, 155.67, 96.01), -1.54)],
)
def test_detector_finds_face_in_landscape_and_portrait_images(
    landmarker, frames, rotation_count, expected_square, expected_roll
):
    (face,) = landmarker.detect_faces(np.rot90(frames[0], rotation_count))
    assert astuple(face)[:3] == make_approx_array(expected_square, 0.5)
    assert face.roll == make_approx_array(expected_roll, 0.02)


def test_landmarks_in_rotated_roi_match_mediapipe(landmarker, crops):
    expected = [
        (180.21, 141.78, -21.11),
        (173.91, 159.64, -6.86),
        (164.19, 202.77, 7.97),
        (143.36, 104.67, -10.8),
        (182.16, 104.81, 11.25),
        (146.41, 107.8, -8.77),
        (183.47, 106.17, 12.84),
    ]
    first, second = (landmarker.predict_landmarks(crops[1], SquareRoi(125, 135, 210, 0.3)) for _ in range(2))
    assert (first.shape, first.dtype) == ((478, 3), np.float32)
    assert first[CHECKED_LANDMARKS] == make_approx_array(expected, 0.2)
    assert np.array_equal(first, second)


def test_tracker_redetects_face_after_blank_frame(landmarker, crops):
    expected = [
        (167.75, 122.81, -20.06),
        (163.46, 144.81, -8.81),
        (160.78, 176.26, -1.5),
        (136.6, 94.71, -5.29),
        (176.71, 94.41, 11.69),
        (136.22, 97.19, -3.53),
        (175.28, 96.27, 13.02),
    ]
    predictions = [landmarker.track_landmarks(crop) for crop in crops]
    assert predictions[-1][CHECKED_LANDMARKS] == make_approx_array(expected, 0.2)
    assert landmarker.track_landmarks(np.zeros_like(crops[0])) is None
    assert np.array_equal(landmarker.track_landmarks(crops[0]), predictions[0])


def test_selfie_matte_coverage_matches_mediapipe(frames):
    expected = [(0, 0.373, 0.344, 0), (0, 0.637, 0.629, 0), (0, 0.491, 0.491, 0), (0.441, 0.985, 0.985, 0.431)]
    with load_matting_model(None) as predict_alpha:
        assert predict_alpha(frames[0]).reshape(4, 64, 4, 80).mean((1, 3)) == make_approx_array(expected, 0.005)


def test_hand_tracker_matches_mediapipe_on_consecutive_frames():
    # Expected positions of the wrist, the thumb tip and the little finger tip in each frame.
    expected = [
        [(163.39, 242.9, 0.0), (72.43, 157.22, -82.62), (228.69, 108.19, -82.11)],
        [(163.51, 245.27, 0.0), (71.7, 158.31, -73.25), (228.56, 109.4, -84.4)],
    ]
    with open_hand_tracker() as track_hands:
        for expected_joints in expected:
            (hand,) = track_hands(draw_hand_image())
            assert hand[[WRIST, 4, 20]] == make_approx_array(expected_joints, 0.5)
        assert not track_hands(np.zeros((320, 320, 3), np.uint8))


def test_hand_tracker_tracks_two_hands():
    image = np.pad(
        np.hstack([draw_hand_image(), draw_hand_image()[:, ::-1]]), ((320, 0), (0, 0), (0, 0)), constant_values=120
    )
    with open_hand_tracker() as track_hands:
        for _ in range(2):
            assert sorted(hand[WRIST, 0] for hand in track_hands(image)) == make_approx_array([160, 480], 10)


def test_landmarker_task_predicts_rotation_and_blendshapes(shared_directory, crops):
    task = FaceLandmarkerTask(shared_directory / "judge" / "face_landmarker.task")
    rotation, scores = task.predict_pose_and_blendshapes(crops[2])
    assert rotation.numpy() == make_approx_array(
        [(0.946, -0.043, 0.321), (0.033, 0.999, 0.038), (-0.322, -0.025, 0.946)], 0.005
    )
    assert scores.shape == (52,)
    assert scores.numpy()[[19, 13, 16, 3]] == make_approx_array([0.43, 0.415, 0.409, 0.402], 0.02)
    assert task.predict_pose_and_blendshapes(np.zeros_like(crops[2])) is None


@pytest.mark.parametrize("mesh_name", [None, "", "face_landmark_with_attention"])
def test_landmarker_task_rejects_invalid_archive_without_output(tmp_path, capfd, mesh_name):
    with zipfile.ZipFile(tmp_path / "invalid.task", "w") as archive:
        archive.writestr("face_detector.tflite", read_weights("face_detection_short_range"))
        if mesh_name is not None:
            archive.writestr(
                "face_landmarks_detector.tflite", read_weights(mesh_name) if mesh_name else b"not a network"
            )
    with pytest.raises(UserError, match=r"invalid\.task"):
        FaceLandmarkerTask(tmp_path / "invalid.task")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("member_index", range(4))
def test_landmarker_task_rejects_incompatible_archive_member(shared_directory, tmp_path, member_index):
    with (
        zipfile.ZipFile(shared_directory / "judge" / "face_landmarker.task") as valid_archive,
        zipfile.ZipFile(tmp_path / "invalid.task", "w") as archive,
    ):
        for index, name in enumerate(valid_archive.namelist()):
            archive.writestr(
                name, read_weights("selfie_segmentation") if index == member_index else valid_archive.read(name)
            )
    with pytest.raises(UserError, match=r"invalid\.task"):
        FaceLandmarkerTask(tmp_path / "invalid.task")


def test_networks_import_dependencies_lazily_and_print_nothing():
    script = """
import sys
import numpy as np
from gswap_core.networks import hands, landmarker, matting
print({"ai_edge_litert", "cv2"} & set(sys.modules))
blank = np.zeros((64, 64, 3), np.uint8)
roi = landmarker.SquareRoi(32, 32, 64)
with landmarker.Landmarker() as face_landmarker, hands.open_hand_tracker() as track_hands:
    print(face_landmarker.detect_faces(blank), face_landmarker.predict_landmarks(blank, roi), track_hands(blank))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("set()\n[] None []\n", "")
