"""Writers that store a plate's frames as an image sequence or a video."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import numpy as np
import OpenImageIO as oiio
from av.container import OutputContainer

from gswap_core.plate import png
from gswap_core.plate.base import Plate, VideoTiming
from gswap_core.plate.container import open_container
from gswap_core.plate.frame import Frame
from gswap_core.plate.metadata import create_image_spec, set_timing_attributes
from gswap_core.plate.raster import MAX_FLOAT16, convert_bit_depth, pixels_to_video_frame
from gswap_core.plate.readers.image_reader import LOSSLESS_FORMATS
from gswap_core.plate.validation import wrap_io_errors
from gswap_core.plate.writers.audio import AudioTrackWriter, list_audio_tracks
from gswap_core.plate.writers.base import Output, SequenceOutput, WriteFrameFunction
from gswap_core.plate.writers.image_writer import ImagePart, build_parts_from_source, write_image_file
from gswap_core.plate.writers.pixel_conversion import frame_to_linear_pixels, frame_to_srgb_pixels
from gswap_core.plate.writers.video_encoder import VideoEncoder, open_muxer
from gswap_core.plate.writers.video_formats import VideoStreamInfo, get_video_format


def plan_output(path: Path, plate: Plate, input_paths: Sequence[Path] = (), audio_path: Path | None = None) -> Output:
    """Validate that `plate` can be written to `path` and return the `Output`, leaving no files on disk.

    The output must not overwrite the plate's files or `input_paths`. For a video, the audio tracks of `audio_path`
    replace the plate's, from their start and trimmed to the duration of the frames.
    """
    if path.suffix.lower() in LOSSLESS_FORMATS:
        return _ImageSequenceOutput(path, plate, input_paths)
    return _VideoOutput(path, plate, input_paths, audio_path)


class _ImageSequenceOutput(SequenceOutput):
    def __init__(self, path: Path, plate: Plate, input_paths: Sequence[Path]) -> None:
        super().__init__(path, plate, input_paths)
        self._format = LOSSLESS_FORMATS[path.suffix.lower()]
        # Convert the first frame now, so that an unsupported plate raises before any output is written.
        self._build_image_parts(next(plate.read_frames()))

    def _make_save_task(self, frame: Frame, file: Path, provenance_tags: Mapping[str, str]) -> Callable[[], None]:
        inherited_chunks = frame.source_file.chunks if frame.source_file else ()
        chunks = dict([*png.make_descriptive_chunks(self._plate.geometry, self._plate.code_points), *inherited_chunks])
        return partial(write_image_file, file, self._build_image_parts(frame), provenance_tags, list(chunks.items()))

    def _build_image_parts(self, frame: Frame) -> list[ImagePart]:
        plate = self._plate
        if frame.source_file and frame.source_file.format == self._format:
            return build_parts_from_source(frame.source_file, frame.to_stored_pixels())
        if self._format == "openexr" or (self._format == "tiff" and plate.is_float):
            pixels, pixel_type = frame_to_linear_pixels(frame).clip(-MAX_FLOAT16, MAX_FLOAT16), "float"
            if self._format == "openexr" and not (frame.source_file and frame.source_file.spec.format == oiio.FLOAT):
                pixel_type = "half"
        else:
            pixels = frame_to_srgb_pixels(frame) if plate.is_float else frame.to_stored_pixels()
            pixels = convert_bit_depth(pixels, np.uint16) if self._format == "dpx" else pixels
            pixel_type = pixels.dtype.name
        spec = create_image_spec(plate.geometry, pixels.shape[2], pixel_type)
        if self._format in ("openexr", "dpx"):
            set_timing_attributes(
                spec, plate.frame_rate, plate.get_timecode(frame.frame_number), is_dpx=self._format == "dpx"
            )
        return [(spec, pixels)]


class _VideoOutput(Output):
    def __init__(self, path: Path, plate: Plate, input_paths: Sequence[Path], audio_path: Path | None) -> None:
        self._video_format = get_video_format(path)
        super().__init__(path, plate, [path], [*input_paths, *filter(None, [audio_path])])
        self._timing, self._audio_tracks = plate.get_timing(), plate.audio_tracks
        if audio_path:
            time_base = self._timing.time_base
            frame_boundaries = (
                self._timing.frame_boundaries[: len(plate.frame_numbers) + 1] - self._timing.frame_boundaries[0]
            )
            self._timing = VideoTiming(time_base, frame_boundaries, Fraction(0), int(frame_boundaries[-1]) * time_base)
            self._audio_tracks = list_audio_tracks(audio_path)
        self._stream_info = VideoStreamInfo(
            plate.geometry,
            plate.frame_rate,
            self._timing.time_base,
            plate.get_output_code_points(),
            plate.get_timecode(plate.frame_numbers.start),
            plate.mastering_metadata,
        )
        self._template_frame = self._convert_frame(next(plate.read_frames()))
        # Open the encoders on an in-memory buffer: codecs validate the size, layout and timecode only when opened.
        with (
            wrap_io_errors(path, "this format does not support the plate's video or audio"),
            open_muxer(io.BytesIO(), self._video_format, {}) as container,
            self._open_streams(container),
        ):
            container.start_encoding()

    def _convert_frame(self, frame: Frame) -> av.VideoFrame:
        if self._plate.is_float:
            return pixels_to_video_frame(frame_to_srgb_pixels(frame, self._video_format.has_alpha))
        return frame.to_video_frame()

    @contextmanager
    def _open_format_writer(
        self, staging_directory: Path, provenance_tags: Mapping[str, str]
    ) -> Iterator[WriteFrameFunction]:
        def write_frame(frame: Frame) -> None:
            index = self._plate.frame_numbers.index(frame.frame_number)
            start_pts, end_pts = self._timing.frame_boundaries[index : index + 2].tolist()
            encoder.write_frame(self._convert_frame(frame), start_pts, end_pts - start_pts)
            for audio_writer in audio_writers:
                audio_writer.write_packets_until(end_pts * self._stream_info.time_base)

        with (
            open_muxer(staging_directory / self.path.name, self._video_format, provenance_tags) as container,
            self._open_streams(container) as (encoder, audio_writers),
        ):
            yield write_frame
            encoder.flush_frames()
            for audio_writer in audio_writers:
                audio_writer.write_packets_until(None)

    @contextmanager
    def _open_streams(self, container: OutputContainer) -> Iterator[tuple[VideoEncoder, list[AudioTrackWriter]]]:
        encoder = VideoEncoder(container, self._video_format, self._stream_info, self._template_frame)
        timing = self._timing
        with ExitStack() as stack:
            source_streams = [
                stack.enter_context(open_container(file)).streams.audio[track_index]
                for file, track_index in self._audio_tracks
            ]
            audio_writers = [
                AudioTrackWriter(source_stream, container, self._video_format, timing.start_time, timing.end_time)
                for source_stream in source_streams
            ]
            yield encoder, audio_writers
