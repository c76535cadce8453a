"""Opening of a media container, with FFmpeg restricted to that one local file."""

from __future__ import annotations

from fractions import Fraction
from pathlib import Path

import av
from av.container import InputContainer
from av.rational import AVRational

from gswap_core.errors import UserError
from gswap_core.plate.validation import MAX_PIXEL_COUNT, check_input_file, wrap_io_errors

# Playlists and other formats that reference further files are excluded. Audio formats are included for renders.
_ALLOWED_DEMUXERS = (
    "mov,matroska,avi,mpeg,mpegts,mpegvideo,mxf,gif,flv,ogg,asf,dv,nut,ivf,yuv4mpegpipe,h264,hevc,wav,aiff,mp3,flac,aac"
)


def rational_to_fraction(ratio: AVRational | int) -> Fraction:
    return Fraction(ratio.numerator, ratio.denominator)


def path_to_file_url(path: Path) -> str:
    """Return `path` as a `file:` URL. Without the scheme, FFmpeg parses a name such as `pipe:1.mp4` as a protocol."""
    return f"file:{path.absolute()}"


def open_container(path: Path, expected_description: str = "a video or an image sequence") -> InputContainer:
    """Open `path` for demuxing. `expected_description` names the expected file type in the error message."""
    check_input_file(path)
    options = {"protocol_whitelist": "file", "format_whitelist": _ALLOWED_DEMUXERS, "max_pixels": str(MAX_PIXEL_COUNT)}
    with wrap_io_errors(path, "cannot be read"):
        try:
            return av.open(path_to_file_url(path), "r", options=options)
        except av.FFmpegError as error:
            if isinstance(error, PermissionError):
                raise
            raise UserError(f"{path}: not {expected_description}, or the file is truncated or corrupt") from error
