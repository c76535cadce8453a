"""Muxing and video stream encoding for video outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

import av
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter

from gswap_core.plate.container import path_to_file_url
from gswap_core.plate.geometry import Orientation
from gswap_core.plate.provenance import append_xmp_box
from gswap_core.plate.writers.video_formats import VideoFormat, VideoStreamInfo

# FFmpeg's fast conversion paths darken the image by about one code value.
_ACCURATE_INTERPOLATION = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INP
_BT709_MATRIX = 1


@contextmanager
def open_muxer(
    file: Path | BinaryIO, video_format: VideoFormat, provenance_tags: Mapping[str, str]
) -> Iterator[OutputContainer]:
    """Yield an output container for `file` with `provenance_tags` in its metadata, and close it on exit."""
    target = path_to_file_url(file) if isinstance(file, Path) else file
    # The `faststart` option reopens the file by name to move the index to the start, so it requires a path.
    options = video_format.muxer_options if isinstance(file, Path) else {}
    container = av.open(target, "w", format=video_format.muxer, container_options=options)
    container.metadata.update(provenance_tags)
    try:
        yield container
    except BaseException:
        # Suppress errors from closing the container, so that the original exception propagates.
        with suppress(OSError, av.FFmpegError):
            container.close()
        raise
    container.close()
    if isinstance(file, Path) and video_format.muxer in ("mp4", "mov"):
        append_xmp_box(file, provenance_tags)


class VideoEncoder:
    def __init__(
        self,
        container: OutputContainer,
        video_format: VideoFormat,
        stream_info: VideoStreamInfo,
        template_frame: av.VideoFrame,
    ) -> None:
        """Add a video stream to `container` for frames with the size and pixel format of `template_frame`."""
        codec, geometry = video_format.select_video_codec(template_frame, stream_info), stream_info.geometry
        self._container, self._time_base = container, stream_info.time_base
        self._stream = stream = cast(
            av.VideoStream, container.add_stream(codec.name, stream_info.frame_rate, codec.options)
        )
        self._codec_context = codec_context = stream.codec_context
        self._reformatter = VideoReformatter()
        self._durations_by_pts: dict[int | None, int] = {}

        codec_context.width = template_frame.width
        codec_context.height = template_frame.height
        codec_context.pix_fmt = codec.pixel_format
        codec_context.time_base = stream.time_base = stream_info.time_base
        codec_context.sample_aspect_ratio = geometry.pixel_aspect
        codec_context.thread_type = "AUTO"
        codec_context.color_primaries, codec_context.color_trc = stream_info.code_points
        if codec.tag and video_format.muxer == "mp4":
            codec_context.codec_tag = codec.tag
        if template_frame.format.is_rgb:
            codec_context.colorspace, codec_context.color_range = _BT709_MATRIX, ColorRange.MPEG
        else:
            codec_context.colorspace = template_frame.colorspace
            codec_context.color_range = template_frame.color_range if codec.has_full_range else ColorRange.MPEG
        if geometry.orientation != Orientation():
            stream.set_display_matrix(geometry.orientation.to_display_matrix())
        if stream_info.timecode:
            stream.metadata["timecode"] = stream_info.timecode

    def write_frame(self, frame: av.VideoFrame, pts: int, duration: int) -> None:
        """Encode and mux `frame`. `pts` and `duration` are in units of the stream's time base."""
        codec_context = self._codec_context
        frame = self._reformatter.reformat(
            frame,
            format=codec_context.pix_fmt,
            dst_colorspace=Colorspace.ITU709 if frame.format.is_rgb else None,
            src_color_range=ColorRange.JPEG if frame.format.is_rgb else frame.color_range,
            dst_color_range=codec_context.color_range,
            interpolation=_ACCURATE_INTERPOLATION,
        )
        # ProRes stores the color tags in every frame.
        frame.colorspace, frame.color_range = codec_context.colorspace, codec_context.color_range
        frame.color_primaries, frame.color_trc = codec_context.color_primaries, codec_context.color_trc
        frame.pts, frame.time_base = pts, self._time_base
        self._durations_by_pts[pts] = duration
        self._encode_and_mux_frame(frame)

    def flush_frames(self) -> None:
        self._encode_and_mux_frame(None)

    def _encode_and_mux_frame(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._durations_by_pts.pop(packet.pts)
            self._container.mux(packet)
