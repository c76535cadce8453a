"""The background of a render: a solid color, an image or a video."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import count, repeat
from pathlib import Path

import numpy as np
import torch
from PIL import ImageColor
from torch import Tensor

from gswap_core.errors import UserError
from gswap_core.image.color import srgb_to_linear
from gswap_core.image.filters import resize_image
from gswap_core.plate import Plate, open_plate, read_photo
from gswap_core.plate.sequence_pattern import SequencePattern

_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff"}


@dataclass(frozen=True)
class Background:
    content: np.ndarray | Plate
    """A linear RGB image of shape [h, w, 3], or a video or image sequence."""
    files: list[Path]

    @classmethod
    def from_path_or_color(cls, path_or_color: str | Path) -> Background:
        """Load a file or an image sequence, or parse a CSS color. An existing file takes precedence over a color."""
        path = Path(path_or_color)
        if SequencePattern.from_placeholder(path) and path.suffix and not path.is_file():
            return cls._from_clip(path)
        if isinstance(path_or_color, str) and not path.is_file():
            try:
                return cls(srgb_to_linear(np.array([[ImageColor.getrgb(path_or_color)[:3]]], np.float32) / 255), [])
            except ValueError as error:
                if not path.is_dir():
                    message = f"{path_or_color}: no such file, and not a color such as white or '#204060'"
                    raise UserError(message) from error
        return cls(read_photo(path), [path]) if path.suffix.lower() in _IMAGE_SUFFIXES else cls._from_clip(path)

    @classmethod
    def _from_clip(cls, path: Path) -> Background:
        plate = open_plate(path)
        return cls(plate, plate.files)

    def iterate_images(self, width: int, height: int, frame_rate: Fraction, start_index: int = 0) -> Iterator[Tensor]:
        """Yield opaque RGBA images [`height`, `width`, 4] indefinitely, starting at output frame `start_index`.

        Clips loop. A video is resampled to `frame_rate`, so its playback speed is preserved.
        """
        clip = self.content
        if isinstance(clip, np.ndarray):
            yield from repeat(_resize_to_fill(clip, width, height))
            return
        rate_ratio = clip.frame_rate / frame_rate if clip.is_video else 1
        output_index = start_index
        looped_frames = (frame for _ in count() for frame in clip.read_frames())
        for index, frame in enumerate(looped_frames):
            if output_index * rate_ratio < index + 1:
                image = _resize_to_fill(frame.read_region(0, 0, clip.width, clip.height), width, height)
                while output_index * rate_ratio < index + 1:
                    yield image
                    output_index += 1


def _resize_to_fill(image: np.ndarray, width: int, height: int) -> Tensor:
    """Center-crop `image` to the aspect ratio of `width` x `height`, resize it to that size and append alpha = 1."""
    scale = min(image.shape[1] / width, len(image) / height)
    crop_width, crop_height = (max(1, round(side * scale)) for side in (width, height))
    left, top = (image.shape[1] - crop_width) // 2, (len(image) - crop_height) // 2
    center_crop = torch.from_numpy(image[top : top + crop_height, left : left + crop_width])
    return torch.nn.functional.pad(resize_image(center_crop, height, width), (0, 1), value=1)
