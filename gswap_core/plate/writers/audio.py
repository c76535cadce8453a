"""Copying or transcoding of a plate's audio tracks into a video output."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import cast

import av
from av.container import InputContainer, OutputContainer

from gswap_core.errors import UserError
from gswap_core.plate.container import open_container, rational_to_fraction
from gswap_core.plate.writers.video_formats import VideoFormat

_BIT_RATE_PER_CHANNEL = 128_000
# Lossy codecs need preceding packets to decode the first samples correctly.
_PREROLL_SECONDS = Fraction(1, 10)


def list_audio_tracks(path: Path) -> list[tuple[Path, int]]:
    """Return the file path and stream index of each audio track in `path`. Raise `UserError` if there is none."""
    with open_container(path, "an audio file") as container:
        if not container.streams.audio:
            raise UserError(f"{path}: contains no audio")
        return [(path, index) for index in range(len(container.streams.audio))]


class AudioTrackWriter:
    """A writer for one audio track, from `start_time` to `end_time` in seconds of its source.

    It requires exclusive use of the source container.
    """

    def __init__(
        self,
        source_stream: av.AudioStream,
        output_container: OutputContainer,
        video_format: VideoFormat,
        start_time: Fraction,
        end_time: Fraction | None,
    ) -> None:
        if source_stream.codec_context is None:
            raise UserError(
                f"{source_stream.container.name.removeprefix('file:')}: no decoder is available for the audio codec"
            )
        self._source_stream = source_stream
        self._output_container = output_container
        self._start_time = start_time
        self._end_time = end_time
        codec = source_stream.codec_context.codec.canonical_name
        # Sample-accurate trimming requires an edit list or transcoding, and transcoding PCM is lossless.
        if codec in video_format.passthrough_audio_codecs and (
            end_time is None or (video_format.has_edit_lists and not codec.startswith("pcm"))
        ):
            self._output_stream = output_container.add_stream_from_template(source_stream)
            self._packets = self._copy_packets()
        else:
            is_supported_pcm = codec in video_format.passthrough_audio_codecs and codec.startswith("pcm")
            self._output_stream = self._add_encoder(codec if is_supported_pcm else video_format.fallback_audio_codec)
            self._packets = self._transcode_packets()
        self._output_stream.metadata.update(
            {key: value for key, value in source_stream.metadata.items() if key in ("language", "title", "name")}
        )
        self._output_stream.disposition = source_stream.disposition

    def write_packets_until(self, seconds: Fraction | None) -> None:
        """Mux packets up to the time `seconds`, or all remaining packets if it is None.

        Calling it after each video frame interleaves the streams, which keeps the muxer's buffer small.
        """
        for packet in self._packets:
            packet_time = (packet.pts or 0) * rational_to_fraction(packet.time_base)
            self._output_container.mux(packet)
            if seconds is not None and packet_time >= seconds:
                return

    def _read_source_packets(self) -> Iterator[av.Packet]:
        time_base = rational_to_fraction(self._source_stream.time_base)
        for packet in cast(InputContainer, self._source_stream.container).demux(self._source_stream):
            if packet.pts is None or packet.size == 0:
                continue
            if self._end_time is not None and packet.pts * time_base > self._end_time + _PREROLL_SECONDS:
                return
            if (packet.pts + (packet.duration or 0)) * time_base > self._start_time - _PREROLL_SECONDS:
                yield packet

    def _copy_packets(self) -> Iterator[av.Packet]:
        time_base = rational_to_fraction(self._source_stream.time_base)
        pts_offset = round(self._start_time / time_base)
        for packet in self._read_source_packets():
            assert packet.pts is not None
            if self._end_time is not None:
                remaining_duration = round(self._end_time / time_base) - packet.pts
                if remaining_duration <= 0:
                    return
                packet.duration = min(packet.duration or 0, remaining_duration)
            packet.pts = packet.dts = packet.pts - pts_offset
            packet.stream = self._output_stream
            yield packet

    def _add_encoder(self, codec: str) -> av.AudioStream:
        source_context, supported_rates = self._source_stream.codec_context, av.Codec(codec, "w").audio_rates
        sample_rate = (
            source_context.sample_rate
            if not supported_rates or source_context.sample_rate in supported_rates
            else 48_000
        )
        # Encoders require a named channel layout; "6c" selects FFmpeg's default layout for six channels.
        layout = (
            f"{source_context.channels}c" if source_context.layout.name.endswith(" channels") else source_context.layout
        )
        stream = cast(av.AudioStream, self._output_container.add_stream(codec, sample_rate))
        stream.codec_context.layout = layout
        stream.codec_context.bit_rate = _BIT_RATE_PER_CHANNEL * source_context.channels
        return stream

    def _transcode_packets(self) -> Iterator[av.Packet]:
        sample_rate = self._source_stream.codec_context.sample_rate
        first_sample = round(self._start_time * sample_rate)
        stop_sample = None if self._end_time is None else round(self._end_time * sample_rate)
        sample_position = None
        for frame in (frame for packet in self._read_source_packets() for frame in self._decode_packet(packet)):
            # The sample count is exact while timestamps are rounded, so use the timestamp only after a gap.
            timestamp_position = round(
                (frame.pts or 0) * rational_to_fraction(self._source_stream.time_base) * sample_rate
            )
            if sample_position is None or timestamp_position - sample_position > _PREROLL_SECONDS * sample_rate:
                sample_position = timestamp_position
            start_index = max(first_sample - sample_position, 0)
            stop_index = frame.samples if stop_sample is None else min(stop_sample - sample_position, frame.samples)
            if start_index < stop_index:
                sliced_frame = _slice_audio_frame(frame, start_index, stop_index)
                sliced_frame.pts = sample_position + start_index - first_sample
                sliced_frame.time_base = Fraction(1, sample_rate)
                yield from self._output_stream.encode(sliced_frame)
            sample_position += frame.samples
        yield from self._output_stream.encode(None)

    def _decode_packet(self, packet: av.Packet) -> list[av.AudioFrame]:
        try:
            return self._source_stream.decode(packet)
        except av.InvalidDataError:
            # Broadcast streams often start or end with a partial packet.
            return []


def _slice_audio_frame(frame: av.AudioFrame, start_index: int, stop_index: int) -> av.AudioFrame:
    values_per_sample = 1 if frame.format.is_planar else frame.layout.nb_channels
    samples = frame.to_ndarray()[:, start_index * values_per_sample : stop_index * values_per_sample].copy()
    sliced_frame = av.AudioFrame.from_ndarray(samples, frame.format.name, frame.layout)
    sliced_frame.sample_rate = frame.sample_rate
    return sliced_frame
