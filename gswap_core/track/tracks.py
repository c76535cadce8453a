"""Data types that tracking produces for the later pipeline steps."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
import scipy.ndimage
import torch
from torch import Tensor

from gswap_core.geometry.cameras import Cameras
from gswap_core.head.model import Performance
from gswap_core.image.filters import resize_image
from gswap_core.utils.stored_keys import Key


def smooth_within_segments(values: np.ndarray, segment_ids: np.ndarray, sigma: float) -> np.ndarray:
    """Return `values` [T, ...] smoothed over time by a Gaussian of `sigma` frames, separately in each segment."""
    segments = np.split(values, np.flatnonzero(np.diff(segment_ids)) + 1)
    return np.concatenate(
        [scipy.ndimage.gaussian_filter1d(segment, sigma, axis=0, mode="nearest") for segment in segments]
    )


def _make_empty_frame_numbers() -> Tensor:
    return torch.zeros(0, dtype=torch.int64)


@dataclass(frozen=True)
class LandmarkTrack:
    """The landmarks and crop boxes of one face, for the T plate frames in which it is tracked."""

    frame_numbers: Annotated[Tensor, Key("numbers")]
    """Plate frame numbers in ascending order, int64 of shape [T]."""
    landmarks: Annotated[Tensor, Key("landmarks")]
    """Landmark x, y and depth in plate pixels, shape [T, 478, 3]."""
    crop_boxes: Annotated[Tensor, Key("windows")]
    """Left, top and side length of a square around the head, in plate pixels, shape [T, 3]."""
    segment_ids: Annotated[Tensor, Key("takes")]
    """Segment of each frame, int64 of shape [T]. The frames of a segment are consecutive, with no cut or gap."""
    plate_size: Annotated[tuple[int, int], Key("plate_size")]
    """Plate width and height in pixels."""
    interpolated_frames: Annotated[Tensor, Key("bridged", optional=True)] = field(
        default_factory=_make_empty_frame_numbers
    )
    """The subset of `frame_numbers` in which landmark detection failed. Their landmarks are interpolated."""
    untracked_frames: Annotated[Tensor, Key("missed", optional=True)] = field(default_factory=_make_empty_frame_numbers)
    """Frame numbers that are not in `frame_numbers`, but in which the performer may be visible."""


@dataclass(frozen=True)
class HeadCrops:
    """Square crops around the head, one for each frame of `landmark_track`."""

    landmark_track: LandmarkTrack
    crops: np.ndarray
    """Linear RGB and the person matte, not premultiplied, float16 of shape [T, S, S, 4]. May be memory-mapped."""
    holdouts: np.ndarray | None = None
    """Mask of the pixels in each crop that the artist's roto covers, bool of shape [T, s, s]."""
    occluders: np.ndarray | None = None
    """Automatic holdout matte of each crop, uint8 of shape [T, s, s]; 255 where the head is occluded."""

    def __len__(self) -> int:
        return len(self.crops)

    @property
    def size(self) -> int:
        return self.crops.shape[1]

    def get_crop(self, frame_index: int, size: int | None = None) -> Tensor:
        """Return the crop at `frame_index` as float32 [size, size, 4]. `size` defaults to the stored resolution."""
        crop = torch.tensor(self.crops[frame_index]).float()
        return crop if size in (None, self.size) else resize_image(crop, size, size)

    def get_crop_landmarks(self, frame_index: int) -> Tensor:
        """Return the landmarks [478, 2] at `frame_index`, in crop pixels."""
        crop_box = self.landmark_track.crop_boxes[frame_index]
        return (self.landmark_track.landmarks[frame_index, :, :2] - crop_box[:2]) * self.size / crop_box[2]

    def get_crop_camera(self, plate_camera: Cameras, frame_index: int, size: int | None = None) -> Cameras:
        """Return `plate_camera` restricted to the crop box at `frame_index`, at a resolution of `size` pixels."""
        size = size or self.size
        left, top, side = self.landmark_track.crop_boxes[frame_index].tolist()
        return plate_camera.crop_viewport(left, top, size / side, size, size)

    def compute_in_frame_mask(self, frame_index: int, size: int) -> Tensor:
        """Return a bool mask [size, size] of the crop pixels that lie in the plate, not in its replicated border."""
        crop_box = self.landmark_track.crop_boxes[frame_index]
        pixel_centers = crop_box[:2] + (torch.arange(size)[:, None] + 0.5) * crop_box[2] / size
        is_in_plate = (pixel_centers > 0) & (pixel_centers < torch.tensor(self.landmark_track.plate_size))
        valid_columns, valid_rows = is_in_plate.T.numpy()
        return torch.from_numpy(valid_rows[:, None] & valid_columns)

    def compute_valid_mask(self, frame_index: int, size: int) -> Tensor:
        """Return a bool mask [size, size] of the crop pixels that lie in the plate and are not held out."""
        valid_mask = self.compute_in_frame_mask(frame_index, size)
        for mattes in (self.holdouts, self.occluders):
            if mattes is not None and mattes[frame_index].any():
                matte = torch.tensor(mattes[frame_index]).float()[..., None]
                valid_mask &= resize_image(matte, size, size)[..., 0] == 0
        return valid_mask


@dataclass(frozen=True)
class HeadTrack:
    """The head model fitted to a shot: one camera, one neutral shape and a performance for T frames."""

    frame_numbers: Annotated[Tensor, Key("numbers")]
    """Plate frame number of each entry of `performance`, int64 of shape [T]."""
    camera: Annotated[Cameras, Key("camera")]
    """Camera of the full plate. It is static: all motion is attributed to the head."""
    identity: Annotated[Tensor, Key("identity")]
    """Coefficients of the identity basis, shape [I]."""
    neutral_vertices: Annotated[Tensor, Key("neutral")]
    """Rest-pose vertices, shape [V, 3]: the `identity` shape plus smooth offsets that its basis cannot represent."""
    performance: Annotated[Performance, Key("performance")]


@dataclass(frozen=True)
class FittedSource:
    """A source photo's head crop, with the head model fitted to it."""

    image: Tensor
    """Head crop as linear RGB and the person matte, shape [S, S, 4]. The matte is 0 outside the photo."""
    landmarks: Tensor
    """Landmarks in crop pixels, shape [478, 3]."""
    camera: Cameras
    neutral_vertices: Tensor
    """Rest-pose vertices, shape [V, 3], shared by all photos of one source."""
    performance: Performance
    """Fitted pose and expression, as a single-frame performance."""
