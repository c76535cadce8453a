"""Blending of a patch into its frame, excluding held-out regions."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from gswap_core.composite.patch import Patch
from gswap_core.image.morphology import compute_distance_transform
from gswap_core.image.ramps import linearstep
from gswap_core.image.roi import Roi
from gswap_core.plate import Frame, Matte
from gswap_core.track.tracks import HeadCrops

# Distances from a holdout, in crop widths, over which the warped plate's opacity ramps from 0 to 1. Closer to the
# holdout, the warp would copy the occluder's edge to pixels outside its matte.
_WARP_CLEARANCE = (0.012, 0.03)


@dataclass(frozen=True)
class HoldoutMatte:
    """One frame's holdout: the union of the artist's roto and the automatic occluder matte."""

    roto: Matte | None
    occluders: np.ndarray | None
    """Automatic occluder matte covering `crop_box`, uint8, shape [s, s]."""
    crop_box: list[float]
    """Left, top and side length of the head crop, in plate pixels."""

    @staticmethod
    def from_head_crops(
        head_crops: HeadCrops, frame_index: int, roto: Matte | None, auto_holdout: bool = True
    ) -> HoldoutMatte:
        occluders = head_crops.occluders[frame_index] if auto_holdout and head_crops.occluders is not None else None
        return HoldoutMatte(roto, occluders, head_crops.landmark_track.crop_boxes[frame_index].tolist())

    def read_region(self, roi: Roi) -> np.ndarray:
        """Return the holdout within `roi` as float32 [height, width]. It is 1 where the plate is left unmodified."""
        holdout = self.roto.read_region(*roi.origin, *roi.size) if self.roto else np.zeros(roi.shape, np.float32)
        if self.occluders is None or not self.occluders.any():
            return holdout
        pixel_size = self.crop_box[2] / len(self.occluders)
        x, y = self.crop_box[0] - roi.left + (pixel_size - 1) / 2, self.crop_box[1] - roi.top + (pixel_size - 1) / 2
        occluder_matte = cv2.warpAffine(
            np.array(self.occluders), np.array([[pixel_size, 0, x], [0, pixel_size, y]]), roi.size
        )
        return np.maximum(holdout, occluder_matte / np.float32(255))


def blend_patch(frame: Frame, patch: Patch, holdout_matte: HoldoutMatte) -> None:
    """Blend the layers of `patch` into `frame` in place, attenuated by `holdout_matte`.

    The blend is delegated to `Frame.blend_region`, because only the frame has the plate's original linear values.
    """
    holdout = holdout_matte.read_region(patch.roi)
    is_held_out = holdout.any()
    for layer in filter(None, (patch.plate, patch.face)):
        matte, local_roi = layer.matte, layer.roi.to_local(patch.roi)
        if is_held_out:
            matte = matte * (1 - holdout[local_roi])
        if is_held_out and layer is patch.plate:
            distance = compute_distance_transform(holdout >= 0.5)[local_roi] / holdout_matte.crop_box[2]
            matte *= linearstep(distance, *_WARP_CLEARANCE)
        frame.blend_region(*layer.roi.origin, layer.color, matte)
