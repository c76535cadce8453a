"""Supported video output formats and their codec settings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av

from gswap_core.errors import UserError
from gswap_core.plate.color.color_tags import CodePoints
from gswap_core.plate.color.yuv import get_chroma_block_size
from gswap_core.plate.geometry import Geometry


class VideoStreamInfo(NamedTuple):
    geometry: Geometry
    frame_rate: Fraction
    time_base: Fraction
    """Unit of the timestamps, in seconds."""
    code_points: CodePoints
    timecode: str | None = None
    mastering_metadata: str = ""


class VideoCodec(NamedTuple):
    name: str
    pixel_format: str
    options: dict[str, str]
    has_full_range: bool
    tag: str | None = None


@dataclass(frozen=True)
class VideoFormat:
    muxer: str
    muxer_options: dict[str, str]
    select_video_codec: Callable[[av.VideoFrame, VideoStreamInfo], VideoCodec]
    """Function that returns the codec settings that best preserve frames in the format of its argument."""
    passthrough_audio_codecs: tuple[str, ...]
    """Audio codecs that players support in this container, so that their packets can be copied."""
    fallback_audio_codec: str
    """Codec used to encode audio that is not in one of `passthrough_audio_codecs`."""
    has_edit_lists: bool
    """Whether the container has edit lists, which exclude the part of an audio packet before the first frame."""
    has_alpha: bool = False


def get_video_format(path: Path) -> VideoFormat:
    if path.suffix.lower() not in _FORMATS_BY_SUFFIX:
        supported_formats = f"{', '.join(_FORMATS_BY_SUFFIX)} or a pattern such as ####.exr, .dpx, .tif or .png"
        raise UserError(f"{path}: unknown output format; use {supported_formats}")
    return _FORMATS_BY_SUFFIX[path.suffix.lower()]


def _select_h26x_codec(frame: av.VideoFrame, stream_info: VideoStreamInfo) -> VideoCodec:
    # RGB is converted to 4:2:0, which all players support. Neither codec can subsample an odd width or height.
    block_height, block_width = (2, 2) if frame.format.is_rgb else get_chroma_block_size(frame.format)
    needs_full_chroma_width = block_width == 1 or frame.width % 2
    needs_full_chroma_height = block_height == 1 or frame.height % 2
    subsampling = "444" if needs_full_chroma_width else "422" if needs_full_chroma_height else "420"
    bit_depth = (
        (10 if stream_info.code_points.is_hdr else 8) if frame.format.is_rgb else frame.format.components[0].bits
    )
    options = {"crf": "12", "preset": "veryfast"}
    if bit_depth <= 8:
        return VideoCodec("libx264", f"yuv{subsampling}p", options, has_full_range=True)
    # Phones and televisions decode more than 8 bits only as H.265, and Apple devices require the `hvc1` tag.
    options["x265-params"] = ":".join(filter(None, ["log-level=none", stream_info.mastering_metadata]))
    return VideoCodec("libx265", f"yuv{subsampling}p{10 if bit_depth <= 10 else 12}le", options, True, tag="hvc1")


def _select_prores_codec(frame: av.VideoFrame, stream_info: VideoStreamInfo) -> VideoCodec:
    alpha_marker = "a" if any(component.is_alpha for component in frame.format.components) else ""
    needs_full_chroma = alpha_marker or frame.width % 2 or get_chroma_block_size(frame.format) == (1, 1)
    profile, pixel_format = ("4444", f"yuv{alpha_marker}444p10le") if needs_full_chroma else ("hq", "yuv422p10le")
    # A fixed quantizer of 2 (times FFmpeg's scale factor of 118) is several times faster than a per-slice search.
    return VideoCodec("prores_ks", pixel_format, {"profile": profile, "global_quality": "236"}, has_full_range=False)


_COMMON_AUDIO_CODECS = ("aac", "ac3", "eac3", "alac", "mp3")
_PCM_CODECS = ("pcm_s16le", "pcm_s16be", "pcm_s24le", "pcm_s24be", "pcm_s32le", "pcm_s32be", "pcm_f32le")
_MP4_OPTIONS = {"movflags": "+use_metadata_tags+faststart"}
_FORMATS_BY_SUFFIX = {
    ".mp4": VideoFormat(
        "mp4", _MP4_OPTIONS, _select_h26x_codec, (*_COMMON_AUDIO_CODECS, "flac", "opus"), "aac", has_edit_lists=True
    ),
    ".mov": VideoFormat(
        "mov",
        _MP4_OPTIONS,
        _select_prores_codec,
        _COMMON_AUDIO_CODECS + _PCM_CODECS,
        "pcm_s24le",
        has_edit_lists=True,
        has_alpha=True,
    ),
    ".mkv": VideoFormat(
        "matroska",
        {},
        _select_h26x_codec,
        (*_COMMON_AUDIO_CODECS, *_PCM_CODECS, "flac", "opus", "vorbis", "mp2", "dts"),
        "pcm_s24le",
        has_edit_lists=False,
    ),
}
