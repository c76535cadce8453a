from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import roma
import torch

from gswap_core.animate.arkit import arkit_to_performance
from gswap_core.animate.face_controls import FaceControls, compute_skull_rotations
from gswap_core.animate.livelink import read_livelink_csv
from gswap_core.animate.reenact import Driver, Transfer, retarget_performance
from gswap_core.animate.timeline import make_ping_pong_animation, make_plate_animation
from gswap_core.errors import UserError
from gswap_core.head.builtin import load_builtin_head
from gswap_core.head.model import JAW, LEFT_EYE, NECK, RIGHT_EYE, Performance
from gswap_core.head.performance import apply_rigid_transform, interpolate_performance

from .synthetic_data import CAMERA, compute_face_landmarks, make_static_base_animation, make_track, measure_lip_gaps


def make_performance(face, times):
    """Return a performance with jaw motion, a blink, gaze changes, neck rotation and translation."""
    curves = {"jawOpen": 0.4 * (9 * times).sin().relu(), "eyeBlink": (-((times - 0.6) / 0.08).square()).exp()}
    performance = arkit_to_performance(face.head, curves | {"eyeLookUpLeft": (3 * times).sin().relu()})
    performance.pose[:, NECK, 1] = 0.3 * (times - 1)
    performance.translation[:, 0] = 0.02 * (times - 1)
    return performance


def make_driver(face, frame_rate=30):
    times = torch.arange(2 * frame_rate + 1).double() / frame_rate
    return Driver(times, make_performance(face, times.float()), face.neutral_vertices, CAMERA)


def test_retargeting_resamples_performance_and_excludes_driver_shape(face):
    driver, base = make_driver(face), make_static_base_animation(face, 2, frame_rate=25)
    constant_offset = arkit_to_performance(
        face.head, {name: torch.tensor([0.5]) for name in ("cheekPuff", "noseSneer", "mouthLeft")}
    )
    biased_performance = replace(
        driver.performance, expression=driver.performance.expression + constant_offset.expression
    )
    driver_vertices = face.head.compute_neutral_vertices(torch.linspace(-1, 1, face.head.identity_basis.shape[2]))
    result = retarget_performance(
        face, base, replace(driver, performance=biased_performance, neutral_vertices=driver_vertices), Transfer()
    ).performance
    assert len(result) == 50
    errors = (
        compute_face_landmarks(face, result) - compute_face_landmarks(face, make_performance(face, base.times.float()))
    ).norm(dim=2)
    assert errors.mean() < 1e-4
    assert errors.max() < 2e-3


def test_retargeting_closes_eyes_fully_when_driver_aperture_is_smaller(face):
    driver = make_driver(face, frame_rate=25)
    narrowed_expression = face.apply_eye_apertures(
        driver.performance.expression, 0.6 * face.compute_eye_apertures(driver.performance.expression)
    )
    driver = replace(driver, performance=replace(driver.performance, expression=narrowed_expression))
    apertures = face.compute_eye_apertures(
        retarget_performance(face, make_static_base_animation(face, 2), driver, Transfer()).performance.expression
    )
    assert apertures[15].max() < 0.001
    assert torch.allclose(
        apertures[40], face.compute_eye_apertures(face.head.create_rest_performance().expression), atol=1e-4
    )


@pytest.mark.parametrize("disabled_channel", ["expression", "jaw", "gaze", "head", "camera"])
def test_retargeting_keeps_disabled_channel_constant(disabled_channel):
    face = FaceControls(load_builtin_head(), load_builtin_head().template)
    animation = retarget_performance(
        face, make_static_base_animation(face, 2), make_driver(face), Transfer(**{disabled_channel: False})
    )
    pose = animation.performance.pose
    channels = {"expression": animation.performance.expression, "jaw": pose[:, JAW], "gaze": pose[:, LEFT_EYE]}
    channels |= {"head": pose[:, NECK], "camera": animation.cameras.camera_from_world}
    assert [name for name, values in channels.items() if values.std(0).max() < 1e-6] == [disabled_channel]


def test_retargeted_head_and_camera_motion_match_driver(face):
    driver = make_driver(face, frame_rate=25)
    animation = retarget_performance(face, make_static_base_animation(face, 2), driver, Transfer())
    assert torch.allclose(
        compute_skull_rotations(animation.performance), compute_skull_rotations(driver.performance[:50]), atol=1e-4
    )
    for frame_index in (0, 49):
        actual = animation.cameras[frame_index].project_points(
            face.head.pose_vertices(face.neutral_vertices, animation.performance[[frame_index]])
        )
        expected = CAMERA.project_points(
            face.head.pose_vertices(face.neutral_vertices, driver.performance[[frame_index]])
        )
        assert (actual - expected)[..., :2].norm(dim=2).median() < 1


def test_retargeting_returns_to_rest_pose_after_driver_ends(face):
    plate_performance = make_performance(face, torch.arange(100) / 25)
    base = make_plate_animation(make_track(face, plate_performance), range(10, 100), Fraction(25))
    result = retarget_performance(face, base, make_driver(face), Transfer(head=False, camera=False))
    assert result.frame_numbers.tolist() == list(range(10, 100))
    assert torch.equal(result.performance.pose[:, :JAW], plate_performance.pose[10:, :JAW])
    gaps = measure_lip_gaps(face, result.performance)
    assert gaps[:50].max() > 8 and np.abs(gaps[60:]).max() < 0.3


def test_ping_pong_animation_loops_first_contiguous_frames(face):
    performance = face.head.create_rest_performance(4)
    performance.translation[:, 0] = torch.arange(4)
    track = replace(make_track(face, performance), frame_numbers=torch.tensor([5, 6, 7, 20]))
    animation = make_ping_pong_animation(track, range(5, 21), Fraction(10), 0.7).animation
    assert animation.frame_numbers.tolist() == list(range(5, 12))
    assert animation.performance.translation[:, 0].tolist() == [0, 1, 2, 1, 0, 1, 2]


def test_rotation_interpolation_uses_shortest_arc():
    pose = torch.zeros(2, 5, 3)
    pose[:, 0, 1] = torch.tensor([3.0, -3.0])
    midpoint = interpolate_performance(Performance(torch.zeros(2, 1), pose, torch.zeros(2, 3)), torch.tensor([0.5]))
    assert midpoint.pose[0, 0, 1].abs() == pytest.approx(np.pi, abs=1e-4)


def test_rigid_transform_of_performance_matches_transformed_vertices(face):
    performance = make_performance(face, torch.tensor([0.2, 0.6]))
    transform = roma.Rigid(roma.rotvec_to_rotmat(torch.tensor([[1.0, 2, 0], [0, 0.1, 0]])), torch.ones(2, 3))
    transformed_vertices = face.head.pose_vertices(
        face.neutral_vertices,
        apply_rigid_transform(face.head, face.neutral_vertices, performance, transform.to_homogeneous()),
    )
    assert torch.allclose(
        transformed_vertices,
        transform[:, None].apply(face.head.pose_vertices(face.neutral_vertices, performance)),
        atol=1e-5,
    )


LIVELINK_CSV = """\
Timecode,BlendShapeCount,EyeBlinkLeft,EyeLookOutLeft,EyeLookInRight,JawOpen,MouthSmileLeft,HeadYaw,HeadPitch
23:59:59:58.000,61,0,0,0,0,0,0,0
23:59:59:59.000,61,1,0,0,0,0,0,0
23:59:59:59.000,61,1,0,0,0,0,0,0
00:00:00:00.000,0
00:00:00:01.500,61,0,0.5,0.5,0.5,1,0,0.2
"""


@pytest.mark.parametrize(
    "file_contents", [LIVELINK_CSV.encode(), LIVELINK_CSV.lower().replace("\n", "\r\n").encode("utf-8-sig") + b"\r\n"]
)
def test_livelink_reader_parses_timecodes_and_curves(tmp_path, face, file_contents):
    (tmp_path / "take.csv").write_bytes(file_contents)
    driver = read_livelink_csv(tmp_path / "take.csv", face.head, None)
    assert (driver.times * 60).tolist() == pytest.approx([0, 1, 3.5])
    left_aperture, right_aperture = face.compute_eye_apertures(driver.performance.expression)[1]
    assert left_aperture < 0.001 and right_aperture > 0.006
    last_frame = driver.performance[[2]]
    assert measure_lip_gaps(face, last_frame) > 10
    assert last_frame.pose[0, LEFT_EYE, 1] == last_frame.pose[0, RIGHT_EYE, 1] > 0
    assert last_frame.pose[0, NECK].tolist() == pytest.approx([-0.2, 0, 0])
    vertex_offsets = face.head.expression_basis @ last_frame.expression[0]
    mouth_corner_offsets = face.head.interpolate_landmarks(vertex_offsets)[[291, 61], 1]
    assert mouth_corner_offsets[0] > mouth_corner_offsets[1] + 0.002
    assert read_livelink_csv(tmp_path / "take.csv", face.head, 10).times.tolist() == [0, 0.1, 0.2, 0.4]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "truncated"),
        (LIVELINK_CSV.replace(",", "|"), "no JawOpen column"),
        (LIVELINK_CSV.splitlines()[0], "no row"),
        (LIVELINK_CSV.replace("0.2", "nan"), "finite"),
        (LIVELINK_CSV.replace("0.2", "up"), "'up'"),
        (LIVELINK_CSV.replace("0.5", "50"), "from 0 to 1"),
        (LIVELINK_CSV.replace("23:59:59:58", "noon"), "not a timecode.*`driver_rate`"),
        (LIVELINK_CSV.replace("00:00:00:01", "23:59:58:01"), "line 6: the timecode decreases.*`driver_rate`"),
    ],
)
def test_livelink_reader_rejects_invalid_csv(tmp_path, text, expected_message):
    (tmp_path / "take.csv").write_text(text)
    with pytest.raises(UserError, match=expected_message):
        read_livelink_csv(tmp_path / "take.csv", load_builtin_head(), None)
