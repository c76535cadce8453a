"""Tests of the head fit against the ground-truth performance of a synthetic shot."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import roma
import torch

from gswap_core import demo
from gswap_core.geometry import landmarks
from gswap_core.head.builtin import load_builtin_head
from gswap_core.head.model import JAW, NECK
from gswap_core.head.performance import compute_posed_landmarks
from gswap_core.image.color import srgb_to_linear
from gswap_core.track.fit import create_static_camera, track_head
from gswap_core.track.jacobians import parameters_to_performance
from gswap_core.track.overlay import render_wireframe_frames
from gswap_core.track.preprocess import compute_crop_size, extract_head_crops, track_face
from gswap_core.track.residuals import LandmarkTerm
from gswap_core.track.solver import Solver
from gswap_core.track.source_photos import crop_source_face
from gswap_core.track.tracks import HeadCrops


@pytest.fixture(scope="module")
def head():
    return load_builtin_head()


@pytest.fixture(scope="module")
def make_head_crops(make_plate):
    def preprocess_frames(frames):
        landmark_track = track_face(plate := make_plate(frames))
        assert landmark_track.frame_numbers.tolist() == list(plate.frame_numbers)
        crops = extract_head_crops(plate, landmark_track, compute_crop_size(landmark_track, 384), None)
        return HeadCrops(landmark_track, np.stack(list(crops)))

    return preprocess_frames


@pytest.fixture(scope="module")
def tracked_shot(head, make_head_crops):
    shot = demo.render_shot(32, 384, speed=2)
    head_crops = make_head_crops(shot.frames)
    return shot, head_crops, track_head(head, head_crops)


def compute_head_rotations(head, fit):
    return head.compute_world_from_head(fit.neutral_vertices, fit.performance)[:, :, :3]


def project_landmarks(head, fit):
    return fit.camera.project_points(compute_posed_landmarks(head, fit.neutral_vertices, fit.performance))[..., :2]


def compute_landmark_distance(face_landmarks, upper, lower):
    return (face_landmarks[:, upper] - face_landmarks[:, lower]).norm(dim=1)


def test_mean_rotation_error_is_below_two_degrees(head, tracked_shot, record_property):
    shot, _, track = tracked_shot
    expected, actual = compute_head_rotations(head, shot), compute_head_rotations(head, track)
    errors = roma.rotmat_geodesic_distance(expected, actual).rad2deg()
    record_property("degrees", (float(errors.mean()), float(errors.max())))
    assert errors.mean() < 2 and errors.max() < 4


def test_landmark_reprojection_error_is_below_threshold(head, tracked_shot):
    shot, _, track = tracked_shot
    expected = project_landmarks(head, shot)
    face_heights = compute_landmark_distance(expected, landmarks.FOREHEAD, landmarks.CHIN)
    errors = (project_landmarks(head, track) - expected).norm(dim=2).mean(1) / face_heights
    assert errors.max() < 0.025


@pytest.mark.parametrize(("upper", "lower"), [(159, 145), (13, 14)], ids=["eyelids", "lips"])
def test_eyelid_and_lip_gaps_correlate_with_ground_truth(head, tracked_shot, upper, lower):
    shot, _, track = tracked_shot
    expected, fitted = (compute_landmark_distance(project_landmarks(head, fit), upper, lower) for fit in (shot, track))
    assert np.corrcoef(expected, fitted)[0, 1] > 0.9
    assert fitted[expected.argmin()] < 0.2 * fitted.max()


def test_fitted_jaw_and_expression_have_no_rest_pose_offset(tracked_shot):
    shot, _, track = tracked_shot
    is_jaw_closed = shot.performance.pose[:, JAW, 0] == 0
    assert track.performance.pose[is_jaw_closed, JAW, 0].abs().max() < 0.025
    assert (track.performance.expression - shot.performance.expression).abs().mean() < 0.06


def test_crop_matte_matches_ground_truth(tracked_shot):
    shot, head_crops, _ = tracked_shot
    left, top, side = head_crops.landmark_track.crop_boxes[0].tolist()
    scale = head_crops.size / side
    crop_from_plate = np.array([[scale, 0, -left * scale], [0, scale, -top * scale]])
    expected = (
        cv2.warpAffine(shot.mattes[0], crop_from_plate, (head_crops.size,) * 2, borderMode=cv2.BORDER_REPLICATE) / 255
    )
    assert np.abs(head_crops.crops[0, ..., 3] - expected).mean() < 0.05


def test_track_head_reuses_reference_shape(head, tracked_shot):
    _, head_crops, track = tracked_shot
    reference_track = replace(track, neutral_vertices=track.neutral_vertices * 1.01)
    actual = track_head(head, head_crops, float(track.camera.focal_px), False, reference_track)
    assert torch.equal(actual.neutral_vertices, reference_track.neutral_vertices)


def test_wireframe_covers_face_and_not_background(head, tracked_shot):
    _, head_crops, track = tracked_shot
    without_wireframe = next(
        render_wireframe_frames(head, head_crops, replace(track, neutral_vertices=track.neutral_vertices + 5))
    )
    wireframe_mask = (next(render_wireframe_frames(head, head_crops, track)) != without_wireframe).any(2)
    assert wireframe_mask[300:420, 300:420].mean() > 0.2 and not wireframe_mask[:, :100].any()


def test_static_head_has_low_jitter_under_noise(head, synthetic_shots, make_head_crops):
    noise = np.random.default_rng(0).normal(0, 6, (12, 256, 256, 3))
    head_crops = make_head_crops((synthetic_shots[0].frames[0] + noise).clip(0, 255).astype(np.uint8))
    fitted = project_landmarks(head, track_head(head, head_crops, focal_px=576))
    jitter, raw_jitter = (
        face_landmarks.diff(n=2, dim=0).norm(dim=2).mean()
        for face_landmarks in (fitted, head_crops.landmark_track.landmarks[..., :2])
    )
    assert jitter < 0.15 and jitter < raw_jitter / 2


def test_track_head_recovers_roll_beyond_180_degrees(head, synthetic_shots, make_head_crops):
    degrees = torch.arange(16) * 13.0
    image = synthetic_shots[0].frames[0]
    rotations = (cv2.getRotationMatrix2D((127.5, 127.5), angle, 1) for angle in degrees.tolist())
    head_crops = make_head_crops(
        cv2.warpAffine(image, rotation, (256, 256), borderMode=cv2.BORDER_REPLICATE) for rotation in rotations
    )
    track = track_head(head, head_crops, focal_px=576)
    expected = roma.euler_to_rotmat("z", degrees[:, None], degrees=True)
    assert roma.rotmat_geodesic_distance(expected, compute_head_rotations(head, track)).rad2deg().max() < 4
    assert track.performance.pose[:, NECK].norm(dim=1).max() < 0.3


def test_track_head_accepts_single_frame(head, synthetic_shots, make_head_crops):
    track = track_head(head, make_head_crops(synthetic_shots[1].frames[:1]))
    assert roma.rotmat_geodesic_distance(torch.eye(3), compute_head_rotations(head, track)[0]).rad2deg() < 4


def test_crop_source_face_accepts_tightly_cropped_photo(head, synthetic_shots):
    expected = project_landmarks(head, synthetic_shots[1])[0]
    (left, top), (right, bottom) = expected.amin(0).int(), expected.amax(0).int()
    photo = srgb_to_linear(synthetic_shots[1].frames[0, top:bottom, left:right] / np.float32(255))
    detected = crop_source_face(photo, Path("tight.png"), None).landmarks[:, :2]
    rotation, translation, scale = roma.rigid_points_registration(detected, expected, compute_scaling=True)
    assert (scale * detected @ rotation.T + translation - expected).norm(dim=1).mean() < 0.03 * (bottom - top)


def test_solver_recovers_pose_from_exact_landmarks(head):
    torch.manual_seed(0)
    camera, expected = create_static_camera(1500, 1000, 1000), head.create_rest_performance(4)
    expected.pose[:, 0] = 0.25 * torch.randn(4, 3)
    expected.translation[:] = 0.05 * torch.randn(4, 3) - torch.tensor([0, 0, 1])
    face_landmarks = camera.project_points(compute_posed_landmarks(head, head.template, expected))
    face_landmarks[..., 2] = (
        (face_landmarks[..., 2] + head.landmark_depth_bias) * 1500 / face_landmarks[..., 2].mean(1, keepdim=True)
    )
    solver, term, frame_indices = Solver(head), LandmarkTerm(head, camera, face_landmarks), torch.arange(4)
    parameters = solver.initialize_pose(term, frame_indices)
    for _ in range(8):
        parameters = solver.update_frames_independently([term], head.template, parameters, frame_indices)
    posed = term.rig.pose_points(head.template, parameters).positions
    assert (camera.project_points(posed) - face_landmarks)[..., :2].norm(dim=2).mean() < 1
    fitted_rotations, expected_rotations = (
        head.compute_world_from_head(head.template, performance)[:, :, :3]
        for performance in (parameters_to_performance(parameters), expected)
    )
    assert roma.rotmat_geodesic_distance(fitted_rotations, expected_rotations).rad2deg().max() < 2
