"""The source's skin texture under the plate's lighting: photo projection, relighting, fusion and inpainting."""

from __future__ import annotations

from collections.abc import Sequence

import scipy.ndimage
import torch
from torch import Tensor

from gswap_core.avatar.dataset import project_surface_points
from gswap_core.geometry import landmarks
from gswap_core.geometry.surface import SurfacePoints, compute_vertex_normals
from gswap_core.head.model import HeadModel
from gswap_core.identity.atlas import ATLAS_SIZE, TEXELS_PER_METER, Atlas
from gswap_core.identity.skin_segmentation import SkinSegmentation, compute_view_weight, dilate_mask, segment_skin
from gswap_core.image.color import LUMINANCE_WEIGHTS
from gswap_core.image.filters import apply_gaussian_blur, inpaint_normalized, make_pixel_grid, sample_image
from gswap_core.image.ramps import smoothstep
from gswap_core.track.tracks import FittedSource

# The blur sigmas, in meters, of the shading and of the tint that are transferred from the plate.
_SHADING_SCALE, _TINT_SCALE = 0.028, 0.03


def project_photo(
    head: HeadModel, source: FittedSource, points: SurfacePoints, spacing: float
) -> tuple[Tensor, Tensor]:
    """Sample the photo of `source` at `points`, which are about `spacing` meters apart.

    Return the linear colors, shape [P, 3], and the view cosines multiplied by the thresholded matte, shape [P].
    """
    vertices = head.pose_vertices(source.neutral_vertices, source.performance)[0]
    projected, view_cosines = project_surface_points(head.faces, vertices, source.camera, points)
    blur_sigma = 0.25 * spacing * float(source.camera.focal_px) / float(projected[:, 2].mean())
    image = apply_gaussian_blur(source.image, blur_sigma) if blur_sigma > 0.4 else source.image
    colors, matte = sample_image(image, projected, "bicubic").clamp(min=0).split([3, 1], 1)
    return colors, view_cosines * smoothstep(matte[:, 0], 0.8, 0.98)


class SourceTexture:
    """The source photos, relit to match the plate and fused into one skin texture."""

    def __init__(
        self,
        atlas: Atlas,
        sources: Sequence[FittedSource],
        plate: SkinSegmentation,
        face_mask: Tensor,
        skin_tone: float,
    ) -> None:
        """Build the texture for the atlas mask `face_mask`, blending to the colors of `plate` at its boundary."""
        self._atlas, self._sources = atlas, sources
        self._valid_masks, self._log_gains = [], []
        regions = atlas.regions
        face_sdf, beard, featureless_skin = (
            atlas.rasterize_vertex_values(values)
            for values in (regions.face_sdf, regions.beard, regions.featureless_skin)
        )
        # Exclude the region below the jaw, where a photo contains shadow and clothing.
        source_mask = smoothstep(face_sdf + 0.014 * (1 - beard), -0.002, 0.006)
        forehead = smoothstep(atlas.height_above_brows, 0.006, 0.016)
        for source in sources:
            colors, view_cosines = project_photo(atlas.head, source, atlas.points, 1 / TEXELS_PER_METER)
            segmentation = segment_skin(atlas, colors, view_cosines)
            hair_mask = segmentation.hair_mask.maximum(segmentation.outlier_mask * (face_sdf < 0.025))
            # Dilate the hair mask further on the forehead, to cover loose strands and their shadows.
            self._valid_masks.append(
                source_mask * (1 - dilate_mask(hair_mask, 0.007).lerp(dilate_mask(hair_mask, 0.018), forehead))
            )
            self._log_gains.append(_compute_relighting_gain(segmentation, plate, source_mask, skin_tone))

        colors, confidence = (
            atlas.scatter_to_image(values) for values in self._fuse_photos(atlas.points, 1 / TEXELS_PER_METER)
        )
        confidence *= atlas.rasterize_vertex_values(regions.skin)
        # The two sides are lit differently, so mirror only the detail and keep each side's low-frequency color.
        self._skin_tone = local_tone = inpaint_normalized(
            colors, confidence * featureless_skin, 0.005 * TEXELS_PER_METER
        ).clamp(min=1e-5)
        mirror_weights = (1 - confidence) * confidence.flip(1) ** 2
        detail = (colors / local_tone * confidence + (colors / local_tone).flip(1) * mirror_weights) / (
            confidence + mirror_weights
        ).clamp(min=1e-6)
        colors, confidence = detail * local_tone, confidence + mirror_weights
        # Fill the region around the face from featureless skin only, so that eyebrow and lip colors do not spread into
        # it.
        synthesized_skin = local_tone * _synthesize_detail(colors, confidence * featureless_skin)
        synthesized_skin *= 1 - 0.3 * beard * smoothstep(
            atlas.rasterize_vertex_values(compute_vertex_normals(atlas.head.template, atlas.head.faces)[:, 1]),
            -0.3,
            -0.9,
        )
        inpainted = synthesized_skin.lerp(
            inpaint_normalized(colors, confidence, 0.7), atlas.central_mask.maximum(1 - featureless_skin)
        )
        self._inpainted_colors = inpainted.lerp(colors, confidence)

        # Match the plate's skin over a wide band. In the beard region, match only at the boundary, or the neck's color
        # would spread over the chin.
        blend_weights = smoothstep(apply_gaussian_blur(face_mask, 0.014 * TEXELS_PER_METER), 0.97, 0.55) * (1 - beard)
        # Match the plate on the sides of the cheeks too, where the photo's own light falloff dominates.
        lateral_weights = smoothstep(atlas.midline_distance, 0.048, 0.064)
        blend_weights = blend_weights.maximum(lateral_weights * smoothstep(atlas.height_above_brows, -0.005, -0.02))
        wide_correction = blend_weights * inpaint_normalized(
            _compute_log_color(plate.color) - _compute_log_color(self._inpainted_colors),
            plate.skin_mask * (face_mask > 0.01),
            0.007 * TEXELS_PER_METER,
        )
        boundary_weights = (
            plate.visibility * (1 - dilate_mask(plate.hair_mask, 0.003)) * featureless_skin * (face_mask > 0.01)
        )
        boundary_weights *= plate.skin_mask.maximum(smoothstep(face_mask, 0.7, 0.3))
        residual = inpaint_normalized(
            _compute_log_color(plate.color) - _compute_log_color(self._inpainted_colors) - wide_correction,
            boundary_weights,
            0.004 * TEXELS_PER_METER,
        )
        self._seam_log_gain = (
            wide_correction + smoothstep(apply_gaussian_blur(face_mask, 0.005 * TEXELS_PER_METER), 0.97, 0.6) * residual
        )

    @property
    def center_gain(self) -> Tensor:
        """The relighting gain of the first photo at the atlas center, shape [3]."""
        return self._log_gains[0][ATLAS_SIZE // 2, ATLAS_SIZE // 2].exp()

    def sample_skin_tone(self, points: SurfacePoints) -> Tensor:
        """Return the local color of featureless skin at `points` in linear RGB, shape [P, 3]."""
        return self._atlas.sample_at_points(self._skin_tone, points)

    def sample_colors(self, points: SurfacePoints, spacing: float) -> Tensor:
        """Return the linear colors, shape [P, 3], at `points`, which are about `spacing` meters apart."""
        colors, confidence = self._fuse_photos(points, spacing)
        colors = self._atlas.sample_at_points(self._inpainted_colors, points).lerp(colors, confidence[:, None])
        return colors * self._atlas.sample_at_points(self._seam_log_gain, points).exp()

    def _fuse_photos(self, points: SurfacePoints, spacing: float) -> tuple[Tensor, Tensor]:
        """Return the weighted mean of the relit photos at `points`, shape [P, 3], and its confidence, shape [P]."""
        atlas, samples = self._atlas, []
        central_mask = atlas.sample_at_points(atlas.central_mask, points)[:, 0]
        for source, valid_mask, log_gain in zip(self._sources, self._valid_masks, self._log_gains, strict=True):
            colors, view_cosines = project_photo(atlas.head, source, points, spacing)
            confidence = (
                compute_view_weight(view_cosines, central_mask) * atlas.sample_at_points(valid_mask, points)[:, 0]
            )
            # The high exponent favors the best photo, since averaging imperfectly aligned photos blurs detail.
            weights = confidence * (view_cosines * _compute_quality_score(atlas.head, source)) ** 6
            samples.append((colors * atlas.sample_at_points(log_gain, points).exp(), confidence, weights))
        colors, confidence, weights = map(torch.stack, zip(*samples, strict=True))
        return (colors * weights[..., None]).sum(0) / weights.sum(0).clamp(min=1e-30)[:, None], confidence.amax(0)


def _compute_quality_score(head: HeadModel, source: FittedSource) -> float:
    """Compute a score that increases with face height, up to 400 pixels, and decreases with expression magnitude."""
    face_height = float((source.landmarks[landmarks.FOREHEAD] - source.landmarks[landmarks.CHIN]).norm())
    mean_displacement = (
        head.interpolate_landmarks(head.expression_basis @ source.performance.expression[0]).norm(dim=1).mean()
    )
    return min(face_height / 400, 1) ** 0.5 / (1 + float(mean_displacement) / 0.003)


def _compute_log_color(color: Tensor) -> Tensor:
    return (color.clamp(min=0) + 0.002).log()


def _synthesize_detail(colors: Tensor, confidence: Tensor) -> Tensor:
    """Return a detail gain for unobserved texels by reflecting the nearest skin's detail across its boundary."""
    is_valid = (confidence[..., 0] > 0.7).numpy()
    # Erode the mask so that the edges of the eyebrows, lips and nostrils are not reflected.
    interior_mask = smoothstep(apply_gaussian_blur(confidence, 0.002 * TEXELS_PER_METER), 0.75, 0.95)
    nearest_valid_texels = (
        torch.from_numpy(scipy.ndimage.distance_transform_edt(~is_valid, return_indices=True)[1])
        .flip(0)
        .permute(1, 2, 0)
    )
    texels = make_pixel_grid(ATLAS_SIZE, ATLAS_SIZE)
    reflected_texels = texels + 2 * apply_gaussian_blur(nearest_valid_texels + 0.5 - texels, 0.005 * TEXELS_PER_METER)
    detail = (
        _compute_log_color(colors)
        - _compute_log_color(inpaint_normalized(colors, confidence, 0.002 * TEXELS_PER_METER))
    ) * interior_mask
    mean_amplitude = inpaint_normalized(detail.abs(), interior_mask, 0.015 * TEXELS_PER_METER)
    return sample_image(detail.clamp(-2 * mean_amplitude, 2 * mean_amplitude), reflected_texels, "nearest").exp()


def _compute_relighting_gain(
    source_segmentation: SkinSegmentation, plate: SkinSegmentation, source_mask: Tensor, skin_tone: float
) -> Tensor:
    """Compute the smooth log gain that replaces the photo's lighting with the plate's."""
    confidence = source_segmentation.skin_mask * plate.skin_mask * source_mask
    log_ratio = _compute_log_color(plate.color) - _compute_log_color(source_segmentation.color)
    brightness = log_ratio @ torch.tensor(LUMINANCE_WEIGHTS)[:, None]
    log_gain = inpaint_normalized(brightness, confidence, _SHADING_SCALE * TEXELS_PER_METER) + inpaint_normalized(
        log_ratio - brightness, confidence, _TINT_SCALE * TEXELS_PER_METER
    )
    # Attenuate the photo's highlights if the plate's are weaker, as they are under softer light.
    log_luminances = [
        (_compute_log_color(segmentation.color) @ torch.tensor(LUMINANCE_WEIGHTS))[..., None]
        for segmentation in (source_segmentation, plate)
    ]
    highlights = [
        apply_gaussian_blur(log_luminance, 0.002 * TEXELS_PER_METER)
        - inpaint_normalized(log_luminance, confidence, 0.015 * TEXELS_PER_METER)
        for log_luminance in log_luminances
    ]
    source_amplitude, plate_amplitude = (
        (highlight.clamp(min=0).square() * confidence).sum().sqrt() + 1e-3 for highlight in highlights
    )
    log_gain -= (1 - (plate_amplitude / source_amplitude).clamp(0.5, 1)) * highlights[0].clamp(min=0) * source_mask
    return log_gain - skin_tone * (log_gain * confidence).sum((0, 1)) / confidence.sum().clamp(min=1e-6)
