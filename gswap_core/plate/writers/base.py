"""Base classes of outputs: path validation, frame order checks, signing, and staged commit of all files together."""

from __future__ import annotations

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from gswap_core.errors import UserError
from gswap_core.plate.base import Plate
from gswap_core.plate.frame import Frame
from gswap_core.plate.sequence_pattern import SequencePattern
from gswap_core.plate.validation import WRITE_ERROR_MESSAGE, check_output_paths, wrap_io_errors
from gswap_core.plate.writers.signing import get_sidecar_path, load_configured_signer
from gswap_core.utils.atomic_write import DEFAULT_WRITE_CONTEXT, WriteContext, commit_files, make_temporary_path
from gswap_core.utils.thread_pool import OrderedThreadPool

WriteFrameFunction = Callable[[Frame], None]


class Output(ABC):
    """A validated destination for the frames of a plate. Nothing is written until `open_writer` is used."""

    def __init__(self, path: Path, plate: Plate, media_paths: list[Path], input_paths: Sequence[Path]) -> None:
        self.path = path
        self._plate = plate
        self._media_paths = media_paths
        self._signer = load_configured_signer()
        self.is_signed = self._signer is not None
        sidecar_paths = [file for media_path in media_paths if self._signer and (file := get_sidecar_path(media_path))]
        self.files = media_paths + sidecar_paths
        """Paths of all files that `open_writer` writes."""
        check_output_paths(self.files, [*plate.files, *input_paths])

    @contextmanager
    def open_writer(
        self, provenance_tags: Mapping[str, str], write_context: WriteContext = DEFAULT_WRITE_CONTEXT
    ) -> Iterator[WriteFrameFunction]:
        """Yield a function that must be called with each of the plate's frames, in order.

        `provenance_tags` are written to the metadata. No output file is created or modified until the block exits with
        every frame written.
        """
        expected_frame_numbers = iter(self._plate.frame_numbers)

        def write_frame(frame: Frame) -> None:
            if frame.frame_number != next(expected_frame_numbers, None):
                raise ValueError(f"frame {frame.frame_number} is out of order for {self.path}")
            with wrap_io_errors(self.path, WRITE_ERROR_MESSAGE):
                write_frame_unchecked(frame)

        # Wrap only the writer's I/O errors with the output path, not errors raised in the caller's block.
        with ExitStack() as stack:
            with wrap_io_errors(self.path, WRITE_ERROR_MESSAGE):
                staging_directory = stack.enter_context(self._stage_files(provenance_tags, write_context))
                write_frame_unchecked = stack.enter_context(
                    self._open_format_writer(staging_directory, provenance_tags)
                )
            yield write_frame
            if (missing_frame_number := next(expected_frame_numbers, None)) is not None:
                raise ValueError(f"frame {missing_frame_number} was never written to {self.path}")
            with wrap_io_errors(self.path, WRITE_ERROR_MESSAGE):
                stack.close()

    @contextmanager
    def _stage_files(self, provenance_tags: Mapping[str, str], write_context: WriteContext) -> Iterator[Path]:
        """Yield a staging directory, then sign and commit its files, so that a failure leaves no mix of old and new."""
        # Avoid `tempfile`: on Windows, files created in its directories keep private permissions after being moved.
        staging_directory = make_temporary_path(self.path, write_context)
        staging_directory.mkdir(parents=True)
        try:
            yield staging_directory
            if self._signer:
                for media_path in self._media_paths:
                    self._signer.sign_file(staging_directory / media_path.name, provenance_tags)
            commit_files({file: staging_directory / file.name for file in self.files}, write_context)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)

    @abstractmethod
    def _open_format_writer(
        self, staging_directory: Path, provenance_tags: Mapping[str, str]
    ) -> AbstractContextManager[WriteFrameFunction]: ...


class SequenceOutput(Output):
    """An output of one file per frame, named by frame number."""

    def __init__(self, path: Path, plate: Plate, input_paths: Sequence[Path]) -> None:
        pattern = SequencePattern.from_placeholder(path)
        if pattern is None and len(plate.frame_numbers) > 1:
            example_pattern = f"{path.stem}.####{path.suffix}"
            raise UserError(
                f"{path}: a single image cannot store {len(plate.frame_numbers)} frames; "
                f"use a pattern such as {example_pattern}"
            )
        media_paths = [pattern.format_path(frame_number) for frame_number in plate.frame_numbers] if pattern else [path]
        super().__init__(path, plate, media_paths, input_paths)

    @contextmanager
    def _open_format_writer(
        self, staging_directory: Path, provenance_tags: Mapping[str, str]
    ) -> Iterator[WriteFrameFunction]:
        def write_frame(frame: Frame) -> None:
            file = staging_directory / self._media_paths[self._plate.frame_numbers.index(frame.frame_number)].name
            thread_pool.submit_task(self._make_save_task(frame, file, provenance_tags))

        with OrderedThreadPool[None]() as thread_pool:
            yield write_frame
            list(thread_pool.drain_results())

    @abstractmethod
    def _make_save_task(self, frame: Frame, file: Path, provenance_tags: Mapping[str, str]) -> Callable[[], None]:
        """Extract the required data from `frame`, and return a task that writes `file` on a worker thread."""
