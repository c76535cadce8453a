"""Data types for an imported track, in the third-party tracker's image coordinates and frame rate."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

import torch
from torch import Tensor

from gswap_core.errors import UserError
from gswap_core.geometry.cameras import Cameras
from gswap_core.head.model import Performance

OPENCV_FROM_OPENGL = torch.tensor([1.0, -1.0, -1.0, 1.0]).diag()


@dataclass(frozen=True)
class Hints:
    """Import options for information that a tracker's files may omit."""

    crop: Path | None = None
    """Path to metrical-tracker's bbox.pt or Pixel3DMM's crop_ymin_ymax_xmin_xmax.npy."""
    camera: Path | None = None
    """Path to a VHAP transforms.json, for a track that has no camera."""
    camera_id: str | None = None
    """ID of the plate's camera in a multi-camera track."""
    rate: float | None = None
    """Frame rate of the track, in frames per second."""


class CropFormat(Enum):
    """A tracker's convention for cropping the plate. The value is the name of the file that stores the crop box."""

    METRICAL = "bbox.pt"
    PIXEL3DMM = "crop_ymin_ymax_xmin_xmax.npy"


class FrameNumbering(Enum):
    """The mapping from a track's frame numbers to the plate's frames."""

    EVERY_FRAME = auto()
    """Frame numbers are zero-based indices of the plate's frames."""
    POSSIBLY_RESAMPLED = auto()
    """Frame numbers are zero-based, and resampled to 25 frames per second if the tracker's input was a video."""
    EXPLICIT = auto()
    """Frame numbers equal the plate's if the plate contains them all. Otherwise the two first frames are aligned."""


@dataclass(frozen=True)
class ImportedTrack:
    """A head track read from a third-party format, before alignment to a plate."""

    path: Path
    format_name: str
    """Name of the source format, shown to the user."""
    frame_numbers: Tensor
    """Strictly increasing frame numbers, int64, shape [T]."""
    numbering: FrameNumbering
    identity: Tensor
    neutral_vertices: Tensor
    performance: Performance
    cameras: Cameras | None = None
    crop_format: CropFormat | None = None
    frame_rate: float | None = None
    """Frame rate in frames per second, or None if the file does not specify it."""

    def __post_init__(self) -> None:
        if (self.frame_numbers.diff() <= 0).any():
            raise UserError(f"{self.path}: the frame numbers are not strictly increasing")


def build_cameras(
    path: Path, frame_count: int, extrinsics: Tensor, focal_px: Tensor, principal_point: Tensor, image_size: Tensor
) -> Cameras:
    """Validate camera tensors of length 1 or `frame_count`, and broadcast them to `frame_count` cameras."""
    if {len(extrinsics), len(focal_px), len(principal_point)} - {1, frame_count}:
        raise UserError(f"{path}: the camera's frame count differs from the head's frame count of {frame_count}")
    rotation = extrinsics[:, :3, :3]
    if (rotation @ rotation.mT - torch.eye(3)).abs().max() > 1e-3 or rotation.det().min() < 0:
        raise UserError(f"{path}: the camera matrix is not a rigid transform (a rotation and a translation)")
    if focal_px.min() <= 0 or image_size.min() < 1:
        raise UserError(f"{path}: the focal length and the image size must be positive")
    camera_from_world = torch.eye(4).repeat(len(extrinsics), 1, 1)
    camera_from_world[:, :3] = extrinsics[:, :3]
    width, height = map(int, image_size)
    return Cameras(camera_from_world, focal_px, principal_point, width, height).broadcast_to(frame_count)
