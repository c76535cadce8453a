"""Readers for the NNNNN.frame files and the crop box files of metrical-tracker and Pixel3DMM."""

from __future__ import annotations

from pathlib import Path

import roma
import torch
from torch import Tensor

from gswap_core import progress
from gswap_core.errors import UserError
from gswap_core.exchange.coefficients import convert_expression, convert_identity
from gswap_core.exchange.data import OPENCV_FROM_OPENGL, CropFormat, FrameNumbering, ImportedTrack, build_cameras
from gswap_core.head.model import HeadModel, Performance
from gswap_core.head.performance import apply_rigid_transform
from gswap_core.utils.array_reader import ArrayReader, open_arrays
from gswap_core.utils.safe_pickle import read_pickle

# Pixel3DMM's crop box can extend beyond the image by this many pixels.
_MAX_OVERHANG_PX = 2


def read_frame_files(files: list[tuple[int, Path]], head: HeadModel) -> ImportedTrack:
    """Read a track from `files`, a list of (frame number, path) pairs."""
    frames = [ArrayReader(file, read_pickle(file)) for _, file in progress.report_progress(files, "Reading the track")]
    first_frame, directory, frame_count = frames[0], frames[0].path.parent, len(frames)
    if "flame" not in first_frame:
        raise UserError(f"{first_frame.path}: not a track in a known format (the key `flame` is missing)")

    def read_curve(group: str, key: str, *shape: int) -> Tensor:
        expected_shape = first_frame.get_group(group).read_floats(key, *shape).shape
        return torch.stack([frame.get_group(group).read_floats(key, *expected_shape) for frame in frames])

    is_metrical, image_size = "opencv" in first_frame, first_frame.read_floats("img_size", 2).flip(0)
    identity = convert_identity(directory, head, first_frame.get_group("flame").read_floats("shape", -1))
    neutral_vertices = head.compute_neutral_vertices(identity)
    identity_rotation_6d = torch.eye(3)[:2].flatten().expand(frame_count, 6)
    joint_rotations_6d = (
        identity_rotation_6d,
        identity_rotation_6d if is_metrical else read_curve("flame", "neck", 6),
        read_curve("flame", "jaw", 6),
        read_curve("flame", "eyes", 12),
    )
    performance = Performance(
        convert_expression(directory, head, read_curve("flame", "exp", -1), read_curve("flame", "eyelids", 2)),
        roma.rotmat_to_rotvec(_rotation_6d_to_matrix(directory, torch.cat(joint_rotations_6d, 1).unflatten(1, (5, 6)))),
        torch.zeros(frame_count, 3),
    )
    frame_numbers = torch.tensor([frame_number for frame_number, _ in files])
    if is_metrical:
        intrinsics = read_curve("opencv", "K", 3, 3)
        extrinsics = _make_rigid_transform(read_curve("opencv", "R", 3, 3), read_curve("opencv", "t", 3))
        focal_px = (intrinsics[:, 0, 0] + intrinsics[:, 1, 1]) / 2
        cameras = build_cameras(directory, frame_count, extrinsics, focal_px, intrinsics[:, :2, 2], image_size)
        format_name, numbering, crop_format = "metrical-tracker", FrameNumbering.POSSIBLY_RESAMPLED, CropFormat.METRICAL
    else:
        head_transforms = _make_rigid_transform(
            _rotation_6d_to_matrix(directory, read_curve("flame", "R", 6)), read_curve("flame", "t", 3)
        )
        performance = apply_rigid_transform(head, neutral_vertices, performance, head_transforms)
        extrinsics = OPENCV_FROM_OPENGL @ _make_rigid_transform(
            read_curve("camera", "R_base_0", 3, 3), read_curve("camera", "t_base_0", 3)
        )
        # These intrinsics match Pixel3DMM's renderer, which its fitting also uses.
        principal_point = (image_size / 2 + 0.5) * (1 + read_curve("camera", "pp", 2))
        focal_px = read_curve("camera", "fl") * image_size[0]
        cameras = build_cameras(directory, frame_count, extrinsics, focal_px, principal_point, image_size)
        format_name, numbering, crop_format = "Pixel3DMM", FrameNumbering.EVERY_FRAME, CropFormat.PIXEL3DMM
    return ImportedTrack(
        directory, format_name, frame_numbers, numbering, identity, neutral_vertices, performance, cameras, crop_format
    )


def read_crop_box(
    path: Path, crop_format: CropFormat, width: int, height: int, is_square: bool
) -> tuple[int, int, int, int]:
    """Return the left, top, width and height of the tracker's crop in a plate of `width` by `height` pixels."""
    if crop_format is CropFormat.METRICAL:
        left, right, top, bottom = ArrayReader(path, {"box": read_pickle(path)}).read_floats("box", 4).long().tolist()
    else:
        with open_arrays(path) as reader:
            top, bottom, left, right = reader.read_floats("array", 4).long().tolist()
    if not (0 <= left < right <= width + _MAX_OVERHANG_PX and 0 <= top < bottom <= height + _MAX_OVERHANG_PX):
        raise UserError(
            f"{path}: the crop box (x {left}-{right}, y {top}-{bottom}) is not within the {width}x{height} plate"
        )
    crop_width, crop_height = min(right, width) - left, min(bottom, height) - top
    if crop_format is CropFormat.METRICAL and is_square:
        side = max(crop_width, crop_height)
        padding_x, padding_y = (side - crop_width) // 2, (side - crop_height) // 2
        return left - padding_x, top - padding_y, crop_width + 2 * padding_x, crop_height + 2 * padding_y
    return left, top, crop_width, crop_height


def _rotation_6d_to_matrix(directory: Path, rotation_6d: Tensor) -> Tensor:
    """Convert `rotation_6d` [..., 6], two matrix rows that need not be orthonormal, to rotations [..., 3, 3]."""
    rotations = roma.special_gramschmidt(rotation_6d.unflatten(-1, (2, 3)).mT).mT
    if not rotations.isfinite().all():
        raise UserError(f"{directory}: the track contains a degenerate rotation")
    return rotations


def _make_rigid_transform(rotation: Tensor, translation: Tensor) -> Tensor:
    return roma.Rigid(rotation, translation).to_homogeneous()
