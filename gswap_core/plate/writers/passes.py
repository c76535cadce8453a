"""Writer for the passes of a comp, as one multi-layer EXR per frame."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import OpenImageIO as oiio

from gswap_core.errors import UserError
from gswap_core.image.roi import Roi
from gswap_core.plate.base import Plate
from gswap_core.plate.color.color_space import LINEAR
from gswap_core.plate.frame import Frame
from gswap_core.plate.metadata import create_image_spec, set_timing_attributes
from gswap_core.plate.passes import Passes
from gswap_core.plate.writers.base import Output, SequenceOutput
from gswap_core.plate.writers.image_writer import write_image_file

_CHANNELS_BY_LAYER = {
    "face": "RGBA",
    "matte": "A",
    "holdout": "A",
    "depth": "Z",
    "normal": "XYZ",
    "motion": "XYZW",
    "unswapped": "RGBA",
}
# Half precision is insufficient to reconstruct the comp, and quantizes depth to about 1 mm at a distance of 2 m.
_FLOAT_LAYERS = ("face", "depth")
_COLOR_ATTRIBUTE_TYPES = {"chromaticities": "float[8]", "colorInteropID": "string"}


def plan_passes_output(
    path: Path, plate: Plate, region_names: Sequence[str], input_paths: Sequence[Path] = ()
) -> Output:
    """Validate `path` as `plan_output` does, and return an `Output` that writes each frame's `passes`.

    A frame without `passes` is written with the same channels, all 0.
    """
    if path.suffix.lower() != ".exr":
        raise UserError(f"{path}: passes are written as EXR; use a pattern such as passes.####.exr")
    return _PassesOutput(path, plate, region_names, input_paths)


class _PassesOutput(SequenceOutput):
    def __init__(self, path: Path, plate: Plate, region_names: Sequence[str], input_paths: Sequence[Path]) -> None:
        super().__init__(path, plate, input_paths)
        self._channels_by_layer = _CHANNELS_BY_LAYER | dict.fromkeys(region_names, "A")
        # Use a linear plate's color space, so that the passes are read with the same primaries as the plate.
        self._color_space = plate.color_space if plate.is_float and plate.color_space.is_linear else LINEAR

    def _make_save_task(self, frame: Frame, file: Path, provenance_tags: Mapping[str, str]) -> Callable[[], None]:
        spec = self._build_image_spec(frame)
        layers = [("face", layer.roi, self._build_face_layer(frame, layer.roi)) for layer in frame.pending_layers]
        if passes := frame.passes:
            for name, values in self._build_upright_layers(passes).items():
                if stored_region := self._plate.geometry.to_stored_region(
                    passes.left, passes.top, np.atleast_3d(values)
                ):
                    layers.append((name, *stored_region))

        def save_passes() -> None:
            # A data window around the face would be faster, but Blender 5 positions it vertically flipped in the frame.
            # The operating system commits only the memory pages that are written, which are those around the face.
            pixels = np.zeros((spec.height, spec.width, spec.nchannels), np.float32)
            for name, roi, values in layers:
                first_channel = spec.channelindex(f"{name}.{self._channels_by_layer[name][0]}")
                pixels[roi][..., first_channel : first_channel + values.shape[2]] = values
            write_image_file(file, [(spec, pixels)], provenance_tags)

        return save_passes

    def _build_face_layer(self, frame: Frame, roi: Roi) -> np.ndarray:
        linear, alpha = frame.merge_layers(roi)
        return np.dstack([self._color_space.encode(linear), alpha])

    def _build_upright_layers(self, passes: Passes) -> dict[str, np.ndarray]:
        alpha = passes.unswapped[..., 3:].astype(np.float32)
        unpremultiplied = (passes.unswapped[..., :3] / alpha.clip(min=1e-6)).clip(max=1).astype(np.float32)
        unswapped = self._color_space.encode(self._plate.color_space.expand_highlights(unpremultiplied) * alpha)
        motion_to_previous, motion_to_next = np.moveaxis(
            self._plate.geometry.to_stored_displacements(passes.motion) * (1, -1), 2, 0
        )
        return {
            "matte": passes.matte,
            "holdout": passes.holdout,
            "depth": passes.depth,
            "normal": passes.normals,
            # Blender's Vector pass convention, with y up: motion to the previous frame, then from the next frame.
            "motion": np.dstack([motion_to_previous, -motion_to_next]),
            "unswapped": np.dstack([unswapped, alpha]),
            **passes.regions,
        }

    def _build_image_spec(self, frame: Frame) -> oiio.ImageSpec:
        channels = [
            (layer, channel) for layer, channel_names in self._channels_by_layer.items() for channel in channel_names
        ]
        spec = create_image_spec(self._plate.geometry, len(channels), "float")
        spec.channelnames = tuple(f"{layer}.{channel}" for layer, channel in channels)
        spec.channelformats = tuple(oiio.TypeDesc("float" if name in _FLOAT_LAYERS else "half") for name, _ in channels)
        spec.alpha_channel = -1
        set_timing_attributes(spec, self._plate.frame_rate, self._plate.get_timecode(frame.frame_number), is_dpx=False)
        if self._color_space is self._plate.color_space and frame.source_file:
            for name, attribute_type in _COLOR_ATTRIBUTE_TYPES.items():
                spec.erase_attribute(name)
                if (value := frame.source_file.spec.getattribute(name, oiio.TypeDesc(attribute_type))) is not None:
                    spec.attribute(name, attribute_type, value)
        return spec
