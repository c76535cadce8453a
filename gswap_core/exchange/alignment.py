"""Conversion of an imported track to the full plate's coordinates and frame rate, with one static camera."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import roma
import torch
from torch import Tensor

from gswap_core import progress
from gswap_core.errors import UserError
from gswap_core.exchange.data import OPENCV_FROM_OPENGL, ImportedTrack
from gswap_core.exchange.frame_files import read_crop_box
from gswap_core.exchange.retiming import match_frames
from gswap_core.geometry.cameras import Cameras
from gswap_core.head.model import LEFT_EYE, HeadModel, Performance, compute_joint_transforms, transform_points
from gswap_core.head.performance import (
    apply_rigid_transform,
    compute_posed_landmarks,
    compute_rest_joints,
    interpolate_performance,
)
from gswap_core.messages import format_message
from gswap_core.plate import Plate
from gswap_core.track.preprocess import track_face
from gswap_core.track.tracks import HeadTrack

# Names of the directories in which third-party trackers store their cropped copies of the plate.
_CROP_DIRECTORY_NAMES = ("images", "cropped", "input")
_DEFAULT_IMAGE_SIZE, _DEFAULT_FOCAL_PX, _DEFAULT_CAMERA_DISTANCE = 1024, 2400.0, 1.0
_MAX_CALIBRATION_FRAME_COUNT = 24


def convert_track(head: HeadModel, imported_track: ImportedTrack) -> HeadTrack:
    """Convert `imported_track` to a native track, keeping the tracker's image coordinates and frame numbers.

    A track without a camera is assigned a default frontal camera.
    """
    if imported_track.cameras:
        camera, performance = _convert_to_static_camera(head, imported_track, imported_track.cameras)
    else:
        performance, camera_from_world = imported_track.performance, OPENCV_FROM_OPENGL.clone()
        face_position = _compute_eye_midpoints(head, imported_track.neutral_vertices, performance).mean(0)
        camera_position = face_position + torch.tensor([0, 0, _DEFAULT_CAMERA_DISTANCE])
        camera_from_world[:3, 3] = -camera_from_world[:3, :3] @ camera_position
        camera = Cameras.from_intrinsics(camera_from_world, _DEFAULT_FOCAL_PX, _DEFAULT_IMAGE_SIZE, _DEFAULT_IMAGE_SIZE)
    return HeadTrack(
        imported_track.frame_numbers, camera, imported_track.identity, imported_track.neutral_vertices, performance
    )


def align_track_to_plate(
    head: HeadModel, imported_track: ImportedTrack, plate: Plate, crop_path: Path | None
) -> HeadTrack:
    """Convert `imported_track` to the coordinates and frames of `plate`, which may be part of the tracked clip."""
    frame_numbers, frame_indices = match_frames(imported_track, plate)
    track = convert_track(head, imported_track)
    performance = interpolate_performance(track.performance, frame_indices)
    track = replace(track, frame_numbers=frame_numbers, performance=performance)
    if imported_track.cameras is None:
        progress.log_message(f"{imported_track.path.name} has no camera, so one is solved from the face in the plate.")
        return replace(track, camera=_solve_camera(head, track, plate))
    left, top, width, height = _resolve_crop_box(imported_track, imported_track.cameras, plate, crop_path)
    camera = track.camera
    scale = np.array([width / camera.width, height / camera.height])
    # A crop's sides may differ by one or two pixels. Center the uniform scale on the face, so that the error is zero
    # there and largest at the image borders.
    eye_midpoints = _compute_eye_midpoints(head, track.neutral_vertices, track.performance)
    face_center_px = camera.project_points(eye_midpoints)[:, :2].mean(0).numpy()
    center_offset = (camera.principal_point.numpy() - face_center_px) * scale.mean()
    x, y = ((left, top) + face_center_px * scale + center_offset).tolist()
    focal_px = float(camera.focal_px) * scale.mean()
    plate_camera = Cameras.from_intrinsics(camera.camera_from_world, focal_px, plate.width, plate.height, (x, y))
    return replace(track, camera=plate_camera)


def _compute_eye_midpoints(head: HeadModel, neutral_vertices: Tensor, performance: Performance) -> Tensor:
    """Return the world-space midpoint of the eye joints in each frame, shape [T, 3]."""
    joints = compute_rest_joints(head, neutral_vertices, performance)
    transforms = compute_joint_transforms(joints, performance.pose, performance.translation)
    return transform_points(transforms, joints)[:, LEFT_EYE:].mean(1)


def _convert_to_static_camera(
    head: HeadModel, imported_track: ImportedTrack, cameras: Cameras
) -> tuple[Cameras, Performance]:
    """Return a static camera with the first frame's extrinsics and the median intrinsics, and a matching performance.

    The per-frame variation of `cameras` is converted to rigid head motion.
    """
    focal_px, principal_point = cameras.focal_px.median(), cameras.principal_point.median(0).values
    neutral_vertices, performance = imported_track.neutral_vertices, imported_track.performance
    eye_midpoints = _compute_eye_midpoints(head, neutral_vertices, performance)
    face_positions = transform_points(cameras.camera_from_world[:, :3], eye_midpoints)
    if face_positions[:, 2].min() <= 0:
        raise UserError(
            f"{imported_track.path}: the head is behind the camera; the camera axes must be x right, y down, z forward"
        )
    # Translate the head so that the face keeps its image position and scale under the median intrinsics.
    depth = face_positions[:, 2:] * focal_px / cameras.focal_px[:, None]
    lateral_positions = face_positions[:, :2] + (cameras.principal_point - principal_point) * depth / focal_px
    adjusted_extrinsics = cameras.camera_from_world.clone()
    adjusted_extrinsics[:, :3, 3] += torch.cat([lateral_positions, depth], 1) - face_positions
    camera_from_world = cameras.camera_from_world[0]
    head_transforms = camera_from_world.inverse() @ adjusted_extrinsics
    camera = Cameras(camera_from_world, focal_px.double(), principal_point.double(), cameras.width, cameras.height)
    return camera, apply_rigid_transform(head, neutral_vertices, performance, head_transforms)


def _resolve_crop_box(
    imported_track: ImportedTrack, cameras: Cameras, plate: Plate, crop_path: Path | None
) -> tuple[int, int, int, int]:
    """Return the left, top, width and height of the tracker's image in plate pixels."""
    width, height, crop_format = cameras.width, cameras.height, imported_track.crop_format
    if crop_format and (crop_path := crop_path or _find_crop_file(imported_track.path, crop_format.value, plate)):
        progress.log_message(f"The crop box is read from {crop_path}.")
        return read_crop_box(crop_path, crop_format, plate.width, plate.height, is_square=width == height)
    # The aspect ratio test has a tolerance, since resizing rounds each side to whole pixels.
    if abs(width * plate.height - height * plate.width) <= 2 * max(plate.width, plate.height):
        return 0, 0, plate.width, plate.height
    cause = (
        f"{imported_track.path}: the tracked images are {width}x{height}, "
        f"which does not match the aspect ratio of the {plate.width}x{plate.height} plate"
    )
    if crop_format:
        raise UserError(format_message("{}; pass the tracker's {} as {crop}", cause, crop_format.value))
    raise UserError(f"{cause}; use the plate that was tracked")


def _find_crop_file(track_path: Path, file_name: str, plate: Plate) -> Path | None:
    plate_directory = plate.files[0].absolute().parent
    if not plate.is_video and plate_directory.name in _CROP_DIRECTORY_NAMES:
        return None
    candidate_directories = [track_path, track_path.absolute().parent, plate_directory]
    if not plate.is_video:
        candidate_directories.append(plate_directory.parent)
    candidate_paths = (directory / file_name for directory in candidate_directories)
    return next((path for path in candidate_paths if path.is_file()), None)


def _solve_camera(head: HeadModel, track: HeadTrack, plate: Plate) -> Cameras:
    """Solve for the static camera that projects the landmarks of `track` onto those detected in `plate`.

    The principal point is fixed at the image center.
    """
    landmark_track = track_face(plate)
    common_frame_numbers = landmark_track.frame_numbers[torch.isin(landmark_track.frame_numbers, track.frame_numbers)]
    if not len(common_frame_numbers):
        raise UserError(
            format_message("{}: no face was found in the track's frames; pass its camera as {camera}", plate.path)
        )
    stride = -(-len(common_frame_numbers) // _MAX_CALIBRATION_FRAME_COUNT)
    common_frame_numbers = common_frame_numbers[::stride].contiguous()
    performance = track.performance[torch.searchsorted(track.frame_numbers, common_frame_numbers)]
    points = compute_posed_landmarks(head, track.neutral_vertices, performance)
    pixels = landmark_track.landmarks[torch.searchsorted(landmark_track.frame_numbers, common_frame_numbers), :, :2]
    image_size, principal_point = (plate.width, plate.height), (plate.width / 2, plate.height / 2)
    initial_intrinsics = np.array(
        [[1.5 * max(image_size), 0, principal_point[0]], [0, 1.5 * max(image_size), principal_point[1]], [0, 0, 1]]
    )
    flags = cv2.CALIB_USE_INTRINSIC_GUESS | cv2.CALIB_FIX_PRINCIPAL_POINT | cv2.CALIB_FIX_ASPECT_RATIO
    flags |= cv2.CALIB_ZERO_TANGENT_DIST | cv2.CALIB_FIX_K1 | cv2.CALIB_FIX_K2 | cv2.CALIB_FIX_K3
    _, intrinsics, _, (rotation_vector,), (translation,) = cv2.calibrateCamera(
        [points.flatten(0, 1).numpy()],
        [pixels.flatten(0, 1).numpy()],
        image_size,
        initial_intrinsics,
        np.zeros(5),
        flags=flags,
    )
    transform = roma.Rigid(roma.rotvec_to_rotmat(torch.tensor(rotation_vector)[:, 0]), torch.tensor(translation)[:, 0])
    return Cameras.from_intrinsics(transform.to_homogeneous().float(), float(intrinsics[0, 0]), *image_size)
