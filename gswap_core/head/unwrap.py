"""UV unwrapping for a head model that has no texture coordinates."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gswap_core.head.model import LEFT_EYE, RIGHT_EYE, HeadModel, HeadPart

_STRIP_HEIGHT = 0.15


def generate_uvs(head: HeadModel) -> Tensor:
    """Return per-corner UVs [F, 3, 2] for `head`.

    The skin uses a longitude-latitude projection with a seam at the back. The eyes and the mouth interior are packed as
    tiles into a strip below it.
    """
    corners, parts = head.template[head.faces], head.parts[head.faces].amax(1)
    eye_midpoint = (head.joint_regressor[[LEFT_EYE, RIGHT_EYE]] @ head.template).mean(0)
    x, y, z = (corners - eye_midpoint + torch.tensor([0.0, 0.03, 0.07])).unbind(2)
    longitude = torch.atan2(x, z)
    # Unwrap the longitudes so that all corners of a triangle that crosses the seam lie on one side of it.
    longitude += math.tau * ((longitude[:, :1] - longitude) / math.tau).round()
    uvs = _normalize_to_unit_square(torch.stack([longitude, torch.atan2(y, torch.hypot(x, z))], 2))
    uvs[..., 1] = _STRIP_HEIGHT + uvs[..., 1] * (1 - _STRIP_HEIGHT)

    is_left = corners[:, 0, 0] > 0
    tile_masks = [(parts == HeadPart.EYEBALL) & is_left, (parts == HeadPart.EYEBALL) & ~is_left]
    tile_masks += [parts == part for part in (HeadPart.TEETH, HeadPart.TONGUE, HeadPart.MOUTH_CAVITY)]
    for index, tile_mask in enumerate(tile_masks):
        if tile_mask.any():
            tile_uvs = _normalize_to_unit_square(corners[tile_mask][..., :2])
            uvs[tile_mask] = (0.9 * tile_uvs + torch.tensor([index, 0])) * _STRIP_HEIGHT
    return uvs


def _normalize_to_unit_square(points: Tensor) -> Tensor:
    """Scale and translate `points` [N, 3, 2] so that their bounding box is the unit square."""
    minimum, maximum = points.amin((0, 1)), points.amax((0, 1))
    return (points - minimum) / (maximum - minimum)
