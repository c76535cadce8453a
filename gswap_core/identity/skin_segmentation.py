"""Segmentation of a face's atlas colors into skin, hair and outliers."""

from __future__ import annotations

from dataclasses import dataclass

import scipy.ndimage
import torch
from torch import Tensor

from gswap_core.identity.atlas import TEXELS_PER_METER, Atlas
from gswap_core.image.color import linear_to_srgb
from gswap_core.image.filters import apply_gaussian_blur, inpaint_normalized
from gswap_core.image.ramps import smoothstep

# The minimum sRGB distance between hair and skin, relative to skin brightness, at which they can be distinguished.
_MIN_HAIR_CONTRAST = 0.2
# The color and hue distances above which a texel is classified as non-skin, regardless of the scalp color.
_NON_SKIN_THRESHOLD, _HUE_THRESHOLD = 0.85, 0.25


@dataclass(frozen=True)
class SkinSegmentation:
    """A face's colors and segmentation masks, as atlas images of shape [ATLAS_SIZE, ATLAS_SIZE, C]."""

    color: Tensor
    """The observed color in linear RGB."""
    visibility: Tensor
    """The view-angle weight of each texel, in [0, 1]."""
    hair_mask: Tensor
    """A mask that is 1 where scalp hair covers the skin. It excludes facial hair."""
    skin_mask: Tensor
    """A soft mask of visible, featureless, hairless skin, from which the lighting can be estimated."""
    outlier_mask: Tensor
    """A mask that is 1 at the sides of the face where featureless skin is expected but the color is not skin color."""


def segment_skin(atlas: Atlas, colors: Tensor, view_cosines: Tensor) -> SkinSegmentation:
    """Segment a face from its linear `colors`, shape [P, 3], and `view_cosines`, shape [P], at `atlas.points`."""
    regions, color, view_cosines = atlas.regions, atlas.scatter_to_image(colors), atlas.scatter_to_image(view_cosines)
    face_sdf, beard, featureless_skin = (
        atlas.rasterize_vertex_values(values) for values in (regions.face_sdf, regions.beard, regions.featureless_skin)
    )
    height = atlas.height_above_brows
    visibility = compute_view_weight(view_cosines, atlas.central_mask)
    grazing_visibility = smoothstep(view_cosines, 0.03, 0.15)

    srgb = linear_to_srgb(color).clamp(min=0) + 0.02
    skin_color = inpaint_normalized(
        srgb, visibility * featureless_skin * (1 - beard) * (face_sdf > 0.015) * (height < 0), 0.025 * TEXELS_PER_METER
    )
    # Hair is darker than skin or differs in hue. Normalize brighter texels so that highlights are not classified as
    # hair.
    relative_brightness = srgb.mean(2, keepdim=True) / skin_color.mean(2, keepdim=True).clamp(min=1e-3)
    color_difference = apply_gaussian_blur(
        (srgb / relative_brightness.clamp(min=1) - skin_color) / skin_color.mean(2, keepdim=True).clamp(min=1e-3), 1.0
    )
    scalp_difference = _compute_weighted_mean(
        color_difference, grazing_visibility * (face_sdf < -0.02) * (height > 0.03)
    )
    matches_scalp = (color_difference @ scalp_difference[:, None] > 0.55 * scalp_difference.square().sum()) & (
        scalp_difference.norm() > _MIN_HAIR_CONTRAST
    )
    is_hair_colored = (matches_scalp | (color_difference.norm(dim=2, keepdim=True) > _NON_SKIN_THRESHOLD)) & (
        grazing_visibility > 0.1
    )

    # Dark texels along the jaw are classified as beard, unless hair extends below the ear on that side.
    hue_difference = apply_gaussian_blur(
        srgb / srgb.mean(2, keepdim=True) - skin_color / skin_color.mean(2, keepdim=True).clamp(min=1e-3), 1.0
    )
    is_hue_outlier = hue_difference.norm(dim=2, keepdim=True) > _HUE_THRESHOLD
    ear_weights = grazing_visibility * (face_sdf < -0.008) * (height < -0.03) * (height > -0.075)
    sides = zip((is_hair_colored | is_hue_outlier).float().chunk(2, 1), ear_weights.chunk(2, 1), strict=True)
    has_long_hair = torch.cat([_compute_weighted_mean(*side).expand_as(side[0]) for side in sides], 1) > 0.6
    is_lateral = atlas.midline_distance > 0.045
    hair_region = (featureless_skin > 0.5) & ((height > -0.03) | (has_long_hair & is_lateral & (face_sdf < 0.025)))
    connected_hair = _select_connected_components(
        is_hair_colored & hair_region, (face_sdf < 0.003) | (grazing_visibility < 0.1)
    ).float()
    # Remove isolated regions and holes of a few millimeters, which are noise.
    hair_mask = (
        apply_gaussian_blur(
            (inpaint_normalized(connected_hair, grazing_visibility, 0.7) > 0.5).float(), 0.0025 * TEXELS_PER_METER
        )
        > 0.45
    ) * hair_region.float()

    # Fill holes in the hair mask that are not connected to the face, since they are highlights.
    hair_mask = 1 - _select_connected_components(hair_mask < 0.5, face_sdf > 0.04).float()

    skin_mask = visibility * featureless_skin * (1 - dilate_mask(hair_mask, 0.004))
    # Detect stubble and beards, which are darker than the cheeks above them.
    beard_darkening = 1 - _compute_weighted_mean(relative_brightness, skin_mask * beard * (face_sdf > 0))
    beardless_mask = 1 - beard * smoothstep(face_sdf, -0.03, -0.02) * smoothstep(beard_darkening, 0.1, 0.2)
    outlier_mask = (
        (is_hue_outlier | (color_difference.norm(dim=2, keepdim=True) > _NON_SKIN_THRESHOLD / 2))
        * is_lateral
        * featureless_skin
        * beardless_mask.maximum(has_long_hair)
    )
    return SkinSegmentation(color, visibility, hair_mask, skin_mask * beardless_mask, outlier_mask)


def compute_view_weight(view_cosines: Tensor, central_mask: Tensor) -> Tensor:
    """Convert `view_cosines` to weights in [0, 1].

    The thresholds are higher outside `central_mask`, because grazing views near the silhouette contain rim light and
    background.
    """
    return smoothstep(view_cosines, 0.25, 0.55).lerp(smoothstep(view_cosines, 0.05, 0.25), central_mask)


def dilate_mask(mask: Tensor, distance_meters: float) -> Tensor:
    """Dilate the atlas `mask`, with a soft edge that falls to 0 over about `distance_meters`."""
    return smoothstep(apply_gaussian_blur(mask, distance_meters * TEXELS_PER_METER / 2), 0.02, 0.5)


def _compute_weighted_mean(image: Tensor, weights: Tensor) -> Tensor:
    return (image * weights).sum((0, 1)) / weights.sum().clamp(min=1e-6)


def _select_connected_components(mask: Tensor, seeds: Tensor) -> Tensor:
    """Return the connected components of `mask` that overlap `seeds`."""
    return torch.from_numpy(scipy.ndimage.binary_propagation((mask & seeds).numpy(), mask=mask.numpy()))
