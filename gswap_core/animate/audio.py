"""Audio decoding and windowing for the speech networks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from gswap_core.errors import UserError
from gswap_core.plate.container import open_container
from gswap_core.plate.validation import wrap_io_errors
from gswap_core.plate.writers.audio import AudioTrackWriter, list_audio_tracks
from gswap_core.plate.writers.video_encoder import open_muxer
from gswap_core.plate.writers.video_formats import get_video_format

SAMPLE_RATE = 16_000
MAX_DURATION_SECONDS = 600
# Length of one network input window, and of the margin at each end that serves only as context. The window is bounded
# because the cost of attention is quadratic in its length.
_WINDOW_SECONDS, _MARGIN_SECONDS = 12, 1


@dataclass(frozen=True)
class AudioClip:
    """A file's audio from timestamp `start`, in seconds. The file's timestamps need not begin at 0."""

    path: Path
    start: Fraction

    @classmethod
    def from_file(cls, path: Path) -> AudioClip:
        """Return the clip that begins at the first timestamp of the file at `path`."""
        list_audio_tracks(path)
        with open_container(path) as container:
            return cls(path, Fraction(max(container.start_time or 0, 0), av.time_base))

    def write_audio_stream(self, output_path: Path, duration: Fraction) -> None:
        """Write `duration` seconds to `output_path` as an audio-only video container whose time 0 is `start`."""
        container_format = get_video_format(output_path)
        with (
            wrap_io_errors(self.path, "its audio cannot be copied"),
            open_container(self.path) as source,
            open_muxer(output_path, container_format, {}) as target,
        ):
            end = self.start + duration
            writer = AudioTrackWriter(source.streams.audio[0], target, container_format, self.start, end)
            writer.write_packets_until(None)


def read_audio(path: Path, start: float = 0.0, end: float = math.inf) -> np.ndarray:
    """Decode the audio at `path` as mono float32 samples at `SAMPLE_RATE`.

    `start` and `end` are timestamps of the file, in seconds. Decoding stops at `end` or at the end of the stream.
    """
    list_audio_tracks(path)
    chunks: list[tuple[int, np.ndarray]] = []
    position = 0
    resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE)
    with open_container(path, "an audio file") as container, wrap_io_errors(path, "its audio cannot be decoded"):
        for frame in _decode_resampled_frames(container, resampler):
            samples = frame.to_ndarray()[0]
            # Timestamps are rounded, so they set `position` only for the first frame and after a gap over 0.1 s.
            timestamp_position = round(((frame.time or 0.0) - start) * SAMPLE_RATE)
            if not chunks or timestamp_position - position > SAMPLE_RATE // 10:
                position = timestamp_position
            if position + len(samples) > 0:
                chunks.append((max(position, 0), samples[max(-position, 0) :]))
            position += len(samples)
            if position >= (end - start) * SAMPLE_RATE:
                position = round((end - start) * SAMPLE_RATE)
                break
            if position > MAX_DURATION_SECONDS * SAMPLE_RATE:
                raise UserError(f"{path}: the audio duration exceeds the limit of {MAX_DURATION_SECONDS // 60} minutes")
    audio = np.zeros(max(position, 0), np.float32)
    for first_sample, samples in chunks:
        audio[first_sample : first_sample + len(samples)] = samples[: max(len(audio) - first_sample, 0)]
    return np.nan_to_num(audio, posinf=0, neginf=0)


def split_into_windows(audio: np.ndarray, output_rate: int) -> list[tuple[np.ndarray, slice]]:
    """Split `audio` into overlapping windows.

    Each window is paired with the slice of network outputs to keep, at `output_rate` outputs per second.
    """
    hop_seconds = _WINDOW_SECONDS - 2 * _MARGIN_SECONDS
    padded = np.pad(audio, _MARGIN_SECONDS * SAMPLE_RATE)
    output_count = math.ceil(len(audio) * output_rate / SAMPLE_RATE)
    margin_count = _MARGIN_SECONDS * output_rate
    windows = []
    for start_second in range(0, math.ceil(output_count / output_rate), hop_seconds):
        samples = padded[start_second * SAMPLE_RATE : (start_second + _WINDOW_SECONDS) * SAMPLE_RATE]
        retained_count = min(hop_seconds * output_rate, output_count - start_second * output_rate)
        windows.append((samples, slice(margin_count, margin_count + retained_count)))
    return windows


def _decode_resampled_frames(
    container: av.container.InputContainer, resampler: av.AudioResampler
) -> Iterator[av.AudioFrame]:
    for packet in container.demux(audio=0):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            # Broadcast streams often start or end with a truncated packet.
            continue
        for frame in frames:
            assert isinstance(frame, av.AudioFrame)
            yield from resampler.resample(frame)
    yield from resampler.resample(None)
