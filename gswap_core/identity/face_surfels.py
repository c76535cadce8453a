"""The swapped face, represented as dense surfels (flat Gaussians) on the skin and the eyeballs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gswap_core.avatar.data import Gaussians
from gswap_core.avatar.surfels import create_surfels, sample_surface
from gswap_core.geometry import landmarks
from gswap_core.geometry.surface import SurfacePoints, compute_area_vectors
from gswap_core.head.model import HeadModel, HeadPart
from gswap_core.head.parameterization import compute_signed_distance
from gswap_core.head.regions import FaceRegions
from gswap_core.identity.atlas import TEXELS_PER_METER, Atlas
from gswap_core.identity.eyes import compute_eye_colors, select_front_eyeball_triangles
from gswap_core.identity.skin_segmentation import SkinSegmentation, dilate_mask
from gswap_core.identity.texture import SourceTexture
from gswap_core.image.filters import inpaint_normalized
from gswap_core.image.ramps import smoothstep
from gswap_core.track.tracks import FittedSource

_MAX_OPACITY, _EYELID_GAIN = 0.97, 0.85
# The effective number of surfels that overlap at a surface point.
_OVERLAP_COUNT = 2.6


@dataclass(frozen=True)
class FaceSurfels:
    """The surface points and appearance of the swapped face's surfels, independent of the face shape."""

    points: SurfacePoints
    colors: Tensor
    """The surfel colors in linear RGB, excluding `black_level`, shape [N, 3]."""
    alpha: Tensor
    """The target accumulated alpha around each surfel, shape [N]."""
    scale_factors: Tensor
    """Scale multipliers that prevent gaps between surfels when a blink stretches the eyelids, shape [N]."""
    black_level: Tensor
    """The plate's black level in linear RGB, shape [3], which is added to every color."""

    def to_gaussians(self, neutral_vertices: Tensor, faces: Tensor) -> Gaussians:
        """Convert the surfels to Gaussians bound to the mesh of `neutral_vertices` and `faces`."""
        # Choose each opacity so that the overlapping surfels accumulate to `alpha`.
        opacities = (-(1 - self.alpha * 0.98).log() / _OVERLAP_COUNT).clamp(1e-4, _MAX_OPACITY)
        gaussians = create_surfels(neutral_vertices, faces, self.points, self.colors + self.black_level, _MAX_OPACITY)
        return replace(
            gaussians,
            opacity_logits=opacities.logit(),
            log_scales=gaussians.log_scales + self.scale_factors.log()[:, None],
        )


def compute_face_mask(atlas: Atlas, plate: SkinSegmentation) -> Tensor:
    """Return the atlas mask of the replaced region: the face up to the hair, and the beard region under the jaw."""
    head, regions = atlas.head, atlas.regions
    landmark_positions = head.interpolate_landmarks(head.template)
    x, y, _ = head.template.unbind(1)
    forehead = smoothstep(y - landmark_positions[landmarks.LEFT_BROW, 1].mean(), 0.0, 0.03)
    under_jaw = smoothstep(y - landmark_positions[landmarks.NOSE_BASE, 1], -0.005, -0.035)
    margin, feather = 0.009 + 0.002 * forehead + 0.018 * under_jaw, 0.005 + 0.005 * forehead + 0.007 * under_jaw
    interior_mask = smoothstep(atlas.rasterize_vertex_values((regions.face_sdf + margin) / feather), -1, 1)
    # Inpaint the atlas's holes at the eyes and the mouth, which belong to the mask.
    interior_mask = inpaint_normalized(
        interior_mask, atlas.rasterize_vertex_values(torch.ones_like(x)), 0.001 * TEXELS_PER_METER
    )
    return interior_mask * (1 - dilate_mask(plate.hair_mask, 0.005))


def create_face_surfels(
    atlas: Atlas,
    face_mask: Tensor,
    texture: SourceTexture,
    sources: Sequence[FittedSource],
    sclera_color: Tensor,
    black_level: Tensor,
    surfel_count: int,
) -> FaceSurfels:
    """Sample `surfel_count` points on the face and eyeballs, and create surfels at those inside `face_mask`."""
    head, regions = atlas.head, atlas.regions
    is_eye = select_front_eyeball_triangles(head)
    is_face_vertex = ((head.parts == HeadPart.SKIN) | (head.parts == HeadPart.EYE_SOCKET)) & (regions.face_sdf > -0.045)
    density = 0.3 + 0.7 * smoothstep(regions.face_sdf, -0.01, 0.01) + regions.eyes + 0.5 * regions.lips
    density = (density * (1 - 0.9 * (head.parts == HeadPart.EYE_SOCKET)))[head.faces].mean(1) * (
        is_face_vertex[head.faces].any(1) | is_eye
    )
    stretch = _compute_blink_stretch(head, regions)
    density *= stretch**1.5
    points = sample_surface(head.template, head.faces, density, surfel_count)
    spacing = math.sqrt(float(compute_area_vectors(head.template, head.faces).norm(dim=1) @ density) / surfel_count)

    alpha = atlas.sample_at_points(face_mask, points)[:, 0]
    points, alpha = points[alpha > 0.01], alpha[alpha > 0.01]
    colors = texture.sample_colors(points, spacing)
    # The eyelid of an open eye is folded, so the photo contains only the crease's shadow there. Use the skin tone
    # instead.
    eye_sdf = torch.maximum(
        *(
            compute_signed_distance(head, contour, head.template)
            for contour in (landmarks.LEFT_EYE, landmarks.RIGHT_EYE)
        )
    )
    fold_weights = smoothstep(stretch, 1.2, 2.2)[points.triangles] * smoothstep(
        points.interpolate_attributes(head.faces, eye_sdf), -0.0008, -0.002
    )
    colors = colors.lerp(
        _EYELID_GAIN * texture.sample_skin_tone(points).maximum(texture.sample_skin_tone(head.landmarks).mean(0)),
        fold_weights[:, None],
    )
    on_eye = is_eye[points.triangles]
    colors[on_eye] = compute_eye_colors(head, sources, points[on_eye], spacing, sclera_color, texture.center_gain)
    return FaceSurfels(points, colors, alpha, stretch.sqrt()[points.triangles], black_level)


def _compute_blink_stretch(head: HeadModel, regions: FaceRegions) -> Tensor:
    """Return each triangle's ratio of closed-eye to open-eye area, shape [F]; it is 1 outside the eyelids."""
    blink_expression = head.control_weights[
        [head.control_names.index(name) for name in ("blink_left", "blink_right")]
    ].sum(0)
    open_areas, closed_areas = (
        compute_area_vectors(vertices, head.faces).norm(dim=1)
        for vertices in (head.template, head.template + head.expression_basis @ blink_expression)
    )
    return 1 + ((closed_areas / open_areas.clamp(min=1e-12)).clamp(1, 4) - 1) * regions.skin[head.faces].amax(1)
