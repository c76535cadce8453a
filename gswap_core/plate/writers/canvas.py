"""A blank plate that lets a render of the avatar alone be written by the same writers as a comp."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np

from gswap_core.plate.base import Plate
from gswap_core.plate.color.color_space import LINEAR
from gswap_core.plate.frame import Frame
from gswap_core.plate.geometry import Geometry
from gswap_core.plate.raster import RgbRaster
from gswap_core.plate.writers.audio import list_audio_tracks


class Canvas(Plate):
    """A plate of transparent frames.

    A video output gets the audio tracks of `audio_path`, from their start and trimmed to the duration of the frames.
    """

    is_float = True

    def __init__(
        self, width: int, height: int, frame_numbers: range, frame_rate: Fraction, audio_path: Path | None = None
    ) -> None:
        files = [audio_path] if audio_path else []
        super().__init__(
            Path("the render"), Geometry(width, height), LINEAR, frame_rate, frame_numbers, frame_numbers, files
        )
        self.audio_tracks = list_audio_tracks(audio_path) if audio_path else ()

    def read_frames(self) -> Iterator[Frame]:
        return (
            self.make_frame(frame_number, np.zeros((self.height, self.width, 4), np.float32))
            for frame_number in self.frame_numbers
        )

    def make_frame(self, frame_number: int, render: np.ndarray) -> Frame:
        """Wrap `render` in a `Frame`.

        `render` is premultiplied linear RGBA with sRGB primaries, shape [height, width, 4].
        """
        if render.shape != (self.height, self.width, 4):
            raise ValueError(f"render has shape {render.shape}; expected {(self.height, self.width, 4)}")
        return Frame(frame_number, RgbRaster(np.asarray(render, np.float32)), self.geometry, self.color_space)
