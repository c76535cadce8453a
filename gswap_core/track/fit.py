"""Fitting of the camera, the performer's neutral shape and the per-frame performance."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gswap_core import progress
from gswap_core.geometry.cameras import Cameras
from gswap_core.head.model import HeadModel
from gswap_core.head.performance import apply_rigid_transform
from gswap_core.track.jacobians import parameters_to_performance
from gswap_core.track.residuals import LandmarkTerm, PhotometricTerm
from gswap_core.track.roll import compute_roll_transforms, estimate_camera_rolls
from gswap_core.track.solver import Solver
from gswap_core.track.tracks import HeadCrops, HeadTrack, LandmarkTrack
from gswap_core.utils.frame_range import sample_indices

MAX_KEYFRAME_COUNT = 32
# Candidate focal lengths and the prior's mode, as ratios to the longer side of the image.
FOCAL_RATIOS, DEFAULT_FOCAL_RATIO = (0.7, 1.0, 1.5, 2.2, 3.3, 5.0), 1.5
# Landmark detection errors bias the cost toward short focal lengths by several percent, so a candidate replaces the
# default only if its cost is clearly lower.
FOCAL_PRIOR_WEIGHT = 0.3
PER_FRAME_STEP_COUNT, JOINT_STEP_COUNT, PHOTOMETRIC_STEP_COUNT = 6, 3, 3


def create_static_camera(focal_px: float, width: int, height: int) -> Cameras:
    """Return a camera at the origin that looks along -Z with +Y up, so that an unrotated head faces it."""
    return Cameras.from_intrinsics(torch.tensor([1.0, -1.0, -1.0, 1.0]).diag(), focal_px, width, height)


def fit_shape(
    solver: Solver, views: Sequence[tuple[LandmarkTerm, Tensor]], step_count: int
) -> tuple[Tensor, Tensor, float]:
    """Fit one shape to all `views`; return its coefficients, the per-frame parameters and the cost."""
    shape_coefficients = torch.zeros(len(solver.shape_space.precision)).double()
    parameters = torch.cat([solver.initialize_pose(term, frame_indices) for term, frame_indices in views])
    for _ in range(step_count):
        shape_coefficients, parameters, cost = solver.update_shape(views, shape_coefficients, parameters)
    return shape_coefficients, parameters, cost


def track_head(
    head: HeadModel,
    head_crops: HeadCrops,
    focal_px: float | None = None,
    photometric: bool = True,
    reference_track: HeadTrack | None = None,
) -> HeadTrack:
    """Fit `head` to `head_crops`, first per frame and then jointly over all frames.

    The focal length is estimated if `focal_px` is None. `reference_track` is the track of another shot of the same
    performer; if it is passed, its shape is reused instead of fitted.
    """
    landmark_track, solver = head_crops.landmark_track, Solver(head)
    rolls = estimate_camera_rolls(landmark_track)
    focal_px = focal_px or _search_focal_length(solver, landmark_track, rolls)
    camera = create_static_camera(focal_px, *landmark_track.plate_size)
    landmark_term = LandmarkTerm(head, camera, landmark_track.landmarks, rolls)
    if reference_track:
        identity, neutral_vertices = reference_track.identity, reference_track.neutral_vertices
    else:
        keyframe_indices = _sample_keyframes(landmark_track, MAX_KEYFRAME_COUNT)
        shape_coefficients, _, _ = fit_shape(solver, [(landmark_term, keyframe_indices)], step_count=10)
        identity = solver.shape_space.get_identity_coefficients(shape_coefficients)
        neutral_vertices = solver.shape_space.compute_neutral_vertices(shape_coefficients)

    frame_indices = torch.arange(len(head_crops))
    parameters = solver.initialize_pose(landmark_term, frame_indices)
    for _ in progress.report_progress(range(PER_FRAME_STEP_COUNT), "Tracking each frame"):
        parameters = solver.update_frames_independently([landmark_term], neutral_vertices, parameters, frame_indices)
    for _ in progress.report_progress(range(JOINT_STEP_COUNT), "Tracking jointly"):
        parameters = solver.update_frames_jointly(
            [landmark_term], neutral_vertices, parameters, landmark_track.segment_ids
        )
    if photometric:
        photometric_term = PhotometricTerm(head, camera, head_crops, rolls)
        photometric_term.update_visibility(neutral_vertices, parameters)
        for _ in progress.report_progress(range(PHOTOMETRIC_STEP_COUNT), "Photometric tracking"):
            photometric_term.sample_frames(neutral_vertices, parameters)
            parameters = solver.update_frames_jointly(
                [landmark_term, photometric_term], neutral_vertices, parameters, landmark_track.segment_ids
            )
    performance = apply_rigid_transform(
        head, neutral_vertices, parameters_to_performance(parameters), compute_roll_transforms(camera, rolls)
    )
    return HeadTrack(landmark_track.frame_numbers, camera, identity, neutral_vertices, performance)


def _sample_keyframes(landmark_track: LandmarkTrack, max_count: int) -> Tensor:
    return torch.tensor(sample_indices(len(landmark_track.frame_numbers), max_count))


def _search_focal_length(solver: Solver, landmark_track: LandmarkTrack, rolls: Tensor) -> float:
    """Return the focal length in pixels, searching outward from `DEFAULT_FOCAL_RATIO` while the cost decreases."""
    costs: dict[float, float] = {}
    best_ratio = DEFAULT_FOCAL_RATIO
    for ratio in progress.report_progress(sorted(FOCAL_RATIOS, key=_compute_focal_penalty), "Estimating the lens"):
        if abs(FOCAL_RATIOS.index(ratio) - FOCAL_RATIOS.index(best_ratio)) > 1:
            continue
        camera = create_static_camera(ratio * max(landmark_track.plate_size), *landmark_track.plate_size)
        term = LandmarkTerm(solver.head, camera, landmark_track.landmarks, rolls)
        _, _, cost = fit_shape(solver, [(term, _sample_keyframes(landmark_track, 12))], step_count=6)
        costs[ratio] = cost * (1 + FOCAL_PRIOR_WEIGHT * _compute_focal_penalty(ratio))
        best_ratio = min(costs, key=costs.__getitem__)
    return best_ratio * max(landmark_track.plate_size)


def _compute_focal_penalty(focal_ratio: float) -> float:
    return math.log(focal_ratio / DEFAULT_FOCAL_RATIO) ** 2
