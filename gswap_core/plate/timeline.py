"""Presentation times of a video's frames, read from its packets without decoding."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from gswap_core.errors import UserError
from gswap_core.plate.container import rational_to_fraction
from gswap_core.plate.validation import check_frame_count, read_file_tail


@dataclass(frozen=True)
class Timeline:
    time_base: Fraction
    """Unit of the timestamps, in seconds."""
    frame_boundaries: np.ndarray
    """Start time of each frame followed by the end time of the last frame, in units of `time_base`."""

    def __len__(self) -> int:
        return len(self.frame_boundaries) - 1

    def get_boundary_time(self, boundary_index: int) -> Fraction:
        """Return the time of the frame boundary `boundary_index`, in seconds."""
        return int(self.frame_boundaries[boundary_index]) * self.time_base

    @staticmethod
    def from_constant_rate(frame_count: int, frame_rate: Fraction, start_time: Fraction = Fraction(0)) -> Timeline:
        time_base = Fraction(1, math.lcm(frame_rate.numerator, 1000))
        return Timeline(
            time_base, round(start_time / time_base) + np.arange(frame_count + 1) * int(1 / frame_rate / time_base)
        )


def scan_timeline(
    path: Path, container: InputContainer, stream: av.VideoStream, frame_rate: Fraction, first_timestamp: int | None
) -> tuple[Timeline, list[int] | None]:
    """Return the timeline of `stream` and its frame timestamps, which are None unless every frame has one.

    `first_timestamp` is the timestamp of the first decodable frame.
    """
    packet_timings = _read_packet_timings(path, container, stream)
    durations = {timestamp: duration for timestamp, duration in packet_timings if timestamp is not None}
    time_base = rational_to_fraction(stream.time_base)
    if first_timestamp not in durations or len(durations) < len(packet_timings):
        return Timeline.from_constant_rate(len(packet_timings), frame_rate, (first_timestamp or 0) * time_base), None
    # A video trimmed without re-encoding may begin with frames that reference removed frames.
    timestamps = sorted(timestamp for timestamp in durations if timestamp >= first_timestamp)
    frame_period = 1 / frame_rate / time_base
    drift = np.subtract(timestamps, timestamps[0]) - np.arange(len(timestamps)) * float(frame_period)
    if frame_period.denominator != 1 and np.abs(drift).max() < 1:
        # Coarse time bases, such as Matroska's milliseconds, only approximate a constant frame rate.
        return Timeline.from_constant_rate(len(timestamps), frame_rate, timestamps[0] * time_base), timestamps
    end_timestamp = timestamps[-1] + (durations[timestamps[-1]] or math.ceil(frame_period))
    return Timeline(time_base, np.array([*timestamps, end_timestamp])), timestamps


def _read_packet_timings(path: Path, container: InputContainer, stream: av.VideoStream) -> list[tuple[int | None, int]]:
    """Return the timestamp and duration of each packet of `stream`."""
    packet_timings: list[tuple[int | None, int]] = []
    end_time, is_corrupt = 0.0, False
    for packet in container.demux():
        if packet.size == 0:
            continue
        end_time = max(end_time, ((packet.pts or packet.dts or 0) + (packet.duration or 0)) * float(packet.time_base))
        if packet.stream_index == stream.index and not packet.is_discard:
            is_corrupt |= packet.is_corrupt
            packet_timings.append((packet.pts, packet.duration or 0))
            check_frame_count(path, len(packet_timings))
    if is_corrupt or _is_truncated(path, container, stream, end_time):
        raise UserError(f"{path}: the video is truncated or corrupt")
    return packet_timings


def _is_truncated(path: Path, container: InputContainer, stream: av.VideoStream, end_time: float) -> bool:
    """Return whether the file is truncated, which FFmpeg reports as a normal end of file.

    `end_time` is the end of the last packet, in seconds.
    """
    file_size = path.stat().st_size
    match container.format.name.split(",")[0]:
        case "mov":
            return any(
                entry.pos + entry.size > file_size for track in container.streams for entry in track.index_entries
            )
        case "gif":
            return not read_file_tail(path, 1024).rstrip(b"\0\r\n").endswith(b";")
        case "mpegts":
            return all(file_size % packet_size for packet_size in (188, 192, 204))
        case "avi":
            declared_duration = stream.frames * float(stream.time_base)
        case _:
            has_declared_duration = container.duration_estimation_method == "stream"
            declared_duration = (container.duration or 0) / av.time_base if has_declared_duration else 0
    # Allow a tolerance: headers store rounded durations, and some include the decoder delay.
    return end_time < declared_duration - max(2.5 / float(stream.guessed_rate or 1), 0.1)
