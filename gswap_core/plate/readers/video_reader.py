"""Reader for a plate stored in a video file."""

from __future__ import annotations

import re
from collections.abc import Iterator
from fractions import Fraction
from itertools import dropwhile, islice
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from gswap_core.errors import UserError
from gswap_core.plate import timecode
from gswap_core.plate.base import Plate, VideoTiming
from gswap_core.plate.color.color_tags import CodePoints, select_color_space
from gswap_core.plate.color.yuv import YuvRaster, get_chroma_block_size
from gswap_core.plate.container import open_container, rational_to_fraction
from gswap_core.plate.frame import Frame
from gswap_core.plate.geometry import Geometry, Orientation
from gswap_core.plate.raster import Raster, RgbRaster, get_rgb_pixel_format
from gswap_core.plate.timeline import scan_timeline
from gswap_core.plate.validation import check_frame_count, check_image_size, select_frame_range, wrap_io_errors

# Container formats whose index supports frame-accurate seeking.
_INDEXED_FORMATS = ("mov", "matroska")
_DECODE_ERROR_MESSAGE = "the video cannot be decoded"


class VideoPlate(Plate):
    is_video = True

    def __init__(self, path: Path, requested_range: tuple[int, int] | None, color_space_override: str | None) -> None:
        with open_container(path) as container, wrap_io_errors(path, _DECODE_ERROR_MESSAGE):
            stream = _find_video_stream(path, container)
            first_frame = next(container.decode(stream), None)
            if first_frame is None:
                raise UserError(f"{path}: the video contains no complete frame")
            geometry = _get_geometry(stream, first_frame)
            frame_rate = rational_to_fraction(stream.guessed_rate or stream.average_rate or 24)
            self.code_points = CodePoints(first_frame.color_primaries, first_frame.color_trc)
            self.mastering_metadata = _format_mastering_metadata(first_frame)
            self.audio_tracks = [(path, index) for index in range(len(container.streams.audio))]
            timecode_label = _find_timecode(container)
        with open_container(path) as container, wrap_io_errors(path, _DECODE_ERROR_MESSAGE):
            self.timeline, timestamps = scan_timeline(
                path, container, _find_video_stream(path, container), frame_rate, first_frame.pts
            )
            """Timeline of the whole video, regardless of the selected range."""
            frame_numbers = select_frame_range(path, range(len(self.timeline)), requested_range)
            self._start_time = _get_start_time(container)
            is_seekable = container.format.name.startswith(_INDEXED_FORMATS)
        self._seek_timestamp = timestamps[frame_numbers[0]] if timestamps and is_seekable and frame_numbers[0] else None
        self._first_timecode = timecode_label and timecode.advance_timecode(
            timecode_label, frame_numbers.start, frame_rate
        )
        color_space = select_color_space(color_space_override, self.code_points.to_color_space(), path)
        super().__init__(path, geometry, color_space, frame_rate, frame_numbers, range(len(self.timeline)), [path])

    def read_frames(self) -> Iterator[Frame]:
        with open_container(self.path) as container, wrap_io_errors(self.path, _DECODE_ERROR_MESSAGE):
            decoded_frames = self._decode_frames(container)
            for frame_number in self.frame_numbers:
                frame = next(decoded_frames, None)
                if frame is None:
                    raise UserError(f"{self.path}: the video is corrupt and ends before frame {frame_number}")
                if (frame.width, frame.height) != (self.geometry.stored_width, self.geometry.stored_height):
                    raise UserError(f"{self.path}: the image size changes at frame {frame_number}")
                yield Frame(frame_number, _frame_to_raster(frame), self.geometry, self.color_space)

    def get_timing(self) -> VideoTiming:
        """Return the output timing. For the full range, `end_time` is None and audio before the first frame is kept."""
        timeline, frame_numbers = self.timeline, self.frame_numbers
        start_time, end_time = min(self._start_time, timeline.get_boundary_time(0)), None
        if frame_numbers != self.available_frame_numbers:
            start_time = timeline.get_boundary_time(frame_numbers.start)
            end_time = timeline.get_boundary_time(frame_numbers.stop)
        return VideoTiming(
            timeline.time_base,
            timeline.frame_boundaries[frame_numbers.start :] - round(start_time / timeline.time_base),
            start_time,
            end_time,
        )

    def _decode_frames(self, container: InputContainer) -> Iterator[av.VideoFrame]:
        stream = _find_video_stream(self.path, container)
        stream.codec_context.thread_type = "AUTO"
        if (timestamp := self._seek_timestamp) is not None:
            container.seek(timestamp, stream=stream)
            decoded_frames = dropwhile(lambda frame: (frame.pts or 0) < timestamp, container.decode(stream))
            if (first_frame := next(decoded_frames, None)) is not None and first_frame.pts == timestamp:
                yield first_frame
                yield from decoded_frames
                return
            # The seek passed `timestamp`: the leading frames of an open GOP reference the previous GOP, so decode from
            # the start.
            container.seek(
                int(self.timeline.get_boundary_time(0) / rational_to_fraction(stream.time_base)), stream=stream
            )
        yield from islice(container.decode(stream), self.frame_numbers[0], None)


def _find_video_stream(path: Path, container: InputContainer) -> av.VideoStream:
    stream = next(
        (candidate for candidate in container.streams.video if not candidate.disposition & Disposition.attached_pic),
        None,
    )
    if stream is None:
        raise UserError(f"{path}: contains no video" + (", only audio" if container.streams.audio else ""))
    if stream.codec_context is None:
        raise UserError(f"{path}: no decoder is available for the video codec")
    check_image_size(path, stream.codec_context.width, stream.codec_context.height)
    check_frame_count(path, stream.frames)
    return stream


def _get_geometry(stream: av.VideoStream, frame: av.VideoFrame) -> Geometry:
    orientation = Orientation()
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        orientation = Orientation.from_display_matrix(np.frombuffer(bytes(matrix), np.int32).tolist())
    return Geometry(frame.width, frame.height, orientation, rational_to_fraction(stream.sample_aspect_ratio or 1))


def _get_start_time(container: InputContainer) -> Fraction:
    """Return the earliest video or audio start time in seconds, at least 0. Audio before 0 is decoder priming."""
    streams = (*container.streams.video, *container.streams.audio)
    start_times = [
        stream.start_time * rational_to_fraction(stream.time_base)
        for stream in streams
        if stream.start_time is not None
    ]
    return max(min(start_times, default=Fraction(0)), Fraction(0))


def _find_timecode(container: InputContainer) -> str | None:
    tags = (tag for metadata_source in (*container.streams, container) for tag in metadata_source.metadata.items())
    return next((value for key, value in tags if key.lower() == "timecode"), None)


def _format_mastering_metadata(frame: av.VideoFrame) -> str:
    """Return the HDR10 metadata of `frame` as x265 parameters.

    It is parsed from FFmpeg's AVMasteringDisplayMetadata (ten rationals and two flags) and AVContentLightMetadata.
    """
    x265_parameters = []
    if (mastering_data := frame.side_data.get("MASTERING_DISPLAY_METADATA")) is not None:
        fields = np.frombuffer(bytes(mastering_data), np.int32, 22).reshape(11, 2)
        if fields.all(axis=0)[1] and fields[10, 0]:
            scale_factors = [50_000] * 8 + [10_000] * 2
            codes = np.rint(fields[:10, 0] / fields[:10, 1] * scale_factors).astype(int)
            x265_parameters.append("master-display=G({2},{3})B({4},{5})R({0},{1})WP({6},{7})L({9},{8})".format(*codes))
    if (light_level_data := frame.side_data.get("CONTENT_LIGHT_LEVEL")) is not None:
        x265_parameters.append("max-cll={},{}".format(*np.frombuffer(bytes(light_level_data), np.uint32, 2)))
    return ":".join(x265_parameters)


def _frame_to_raster(frame: av.VideoFrame) -> Raster:
    pixel_format = frame.format
    if re.fullmatch(r"yuv[aj]?4\d\dp(\d+le)?", pixel_format.name):
        return YuvRaster(frame)
    is_high_bit_depth = pixel_format.components[0].bits > 8
    is_gray = len(pixel_format.components) < 3 and not pixel_format.has_palette
    if not (pixel_format.is_rgb or pixel_format.has_palette or is_gray):
        subsampling = {(1, 1): "444", (1, 2): "422"}.get(get_chroma_block_size(pixel_format), "420")
        return YuvRaster(frame.reformat(format=f"yuv{subsampling}p{'16le' if is_high_bit_depth else ''}"))
    has_alpha = any(component.is_alpha for component in pixel_format.components)
    return RgbRaster(frame.to_ndarray(format=get_rgb_pixel_format(is_high_bit_depth, has_alpha)), is_gray)
