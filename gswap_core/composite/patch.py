"""The layers that a composite blends into one frame."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gswap_core.composite.face_renderer import FaceRender
from gswap_core.composite.warped_plate import WarpedPlate
from gswap_core.image.roi import Roi
from gswap_core.simd.jit import jit_kernel
from gswap_core.simd.vector import (
    LANE_COUNT,
    gather_rows,
    make_row_indices,
    maximum,
    minimum,
    scatter_rows,
    slice_components,
    where,
)

# Face alpha within this tolerance of 0 or 1 is treated as fully transparent or fully opaque.
_ALPHA_EPSILON = 1e-3


class Layer(NamedTuple):
    """An RGB image and its matte, positioned in the frame."""

    roi: Roi
    """Region that the layer covers, in frame coordinates."""
    color: np.ndarray
    """Unpremultiplied RGB, shape [h, w, 3]."""
    matte: np.ndarray
    """Opacity, shape [h, w]."""


@dataclass(frozen=True)
class Patch:
    """The modified region of one frame. The comp is `face` over `plate` over the frame."""

    roi: Roi
    """Region that contains both layers, in frame coordinates."""
    plate: Layer | None
    """Warped plate, limited to the displaced pixels that the face does not fully cover."""
    face: Layer | None

    @staticmethod
    def from_render(roi: Roi, warped_plate: WarpedPlate, render: FaceRender | None) -> Patch:
        face, plate, plate_mask = None, None, warped_plate.displaced_mask.copy()
        if render:
            face = Layer(render.roi, *_unpremultiply_kernel(render.image))
            plate_mask[face.roi.to_local(roi)] &= face.matte < 1 - _ALPHA_EPSILON
        if plate_mask.any():
            local_roi = Roi.from_mask(plate_mask)
            plate = Layer(
                local_roi.to_global(roi),
                warped_plate.warp_region(local_roi.to_global(roi), plate_mask[local_roi]),
                plate_mask[local_roi].astype(np.float32),
            )
        return Patch(roi, plate, face)


@jit_kernel
def _unpremultiply_kernel(face: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split premultiplied `face` [h, w, 4] into unpremultiplied RGB and a matte, with one pixel per SIMD lane."""
    color, matte = np.empty((*face.shape[:2], 3), np.float32), np.empty(face.shape[:2], np.float32)
    pixels, colors, alphas = face.reshape(-1, 4), color.reshape(-1, 3), matte.reshape(-1)
    for start in range(0, len(pixels), LANE_COUNT):
        rows = make_row_indices(start, len(pixels))
        pixel = gather_rows(pixels, rows, 0, 4)
        alpha = slice_components(pixel, 3, 1)
        scatter_rows(colors, rows, slice_components(pixel, 0, 3) * (1 / maximum(alpha, _ALPHA_EPSILON)))
        scatter_rows(alphas, rows, where(alpha <= _ALPHA_EPSILON, 0, minimum(alpha, 1)))
    return color, matte
