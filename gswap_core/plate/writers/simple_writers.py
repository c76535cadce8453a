"""Writers for images and videos from RGB arrays, such as overlays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fractions import Fraction
from itertools import chain
from pathlib import Path

import av
import numpy as np

from gswap_core.errors import UserError
from gswap_core.plate.color.color_tags import SRGB_CODE_POINTS
from gswap_core.plate.geometry import Geometry
from gswap_core.plate.metadata import create_image_spec
from gswap_core.plate.validation import WRITE_ERROR_MESSAGE, wrap_io_errors
from gswap_core.plate.writers.image_writer import write_image_file
from gswap_core.plate.writers.video_encoder import VideoEncoder, open_muxer
from gswap_core.plate.writers.video_formats import VideoStreamInfo, get_video_format
from gswap_core.utils.atomic_write import DEFAULT_WRITE_CONTEXT, WriteContext, write_atomically


def write_video(
    path: Path,
    frames: Iterable[np.ndarray],
    frame_rate: Fraction,
    provenance_tags: Mapping[str, str] = {},
    write_context: WriteContext = DEFAULT_WRITE_CONTEXT,
) -> None:
    """Write uint8 RGB `frames` of equal size to a video file atomically."""
    video_format = get_video_format(path)
    video_frames = (av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24") for frame in frames)
    first_frame = next(video_frames, None)
    if first_frame is None:
        raise ValueError(f"{path}: frames is empty")
    stream_info = VideoStreamInfo(
        Geometry(first_frame.width, first_frame.height), frame_rate, Fraction(1, frame_rate.numerator), SRGB_CODE_POINTS
    )
    with (
        wrap_io_errors(path, WRITE_ERROR_MESSAGE),
        write_atomically(path, write_context) as temporary_path,
        open_muxer(temporary_path, video_format, provenance_tags) as container,
    ):
        encoder = VideoEncoder(container, video_format, stream_info, first_frame)
        for index, video_frame in enumerate(chain([first_frame], video_frames)):
            encoder.write_frame(video_frame, index * frame_rate.denominator, frame_rate.denominator)
        encoder.flush_frames()


def write_png(
    path: Path,
    image: np.ndarray,
    provenance_tags: Mapping[str, str] = {},
    write_context: WriteContext = DEFAULT_WRITE_CONTEXT,
) -> None:
    """Write the uint8 RGB `image` to a PNG file atomically."""
    if path.suffix.lower() != ".png":
        raise UserError(f"{path}: the image file name must end in .png")
    with wrap_io_errors(path, WRITE_ERROR_MESSAGE), write_atomically(path, write_context) as temporary_path:
        height, width, channel_count = image.shape
        write_image_file(
            temporary_path,
            [(create_image_spec(Geometry(width, height), channel_count, "uint8"), image)],
            provenance_tags,
        )
