"""Reconstruction of complete eyeball colors from the region that is visible in a source photo."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from scipy.spatial import KDTree
from torch import Tensor

from gswap_core.avatar.dataset import TrainingView, gather_colors
from gswap_core.avatar.surfels import sample_surface
from gswap_core.geometry import landmarks
from gswap_core.geometry.surface import SurfacePoints, compute_vertex_normals
from gswap_core.head.model import HeadModel, HeadPart
from gswap_core.identity.texture import project_photo
from gswap_core.image.color import LUMINANCE_WEIGHTS
from gswap_core.image.ramps import smoothstep
from gswap_core.track.tracks import FittedSource

_RING_WIDTH = 0.0003
# The range of distances from the pupil center, in meters, in which the sclera is sampled.
_SCLERA_RADIUS_RANGE = (0.007, 0.011)


def estimate_plate_sclera_color(head: HeadModel, views: Sequence[TrainingView]) -> Tensor:
    """Estimate the performer's sclera color in linear RGB, shape [3]."""
    points = sample_surface(head.template, head.faces, select_front_eyeball_triangles(head).float(), 3000)
    colors, confidence = gather_colors(head.faces, views, points)
    return _estimate_sclera_color(colors, _compute_pupil_distances(head, points), confidence > 0.3 * confidence.max())


def select_front_eyeball_triangles(head: HeadModel) -> Tensor:
    """Return a boolean mask of the triangles on the front half of the eyeballs, shape [F]."""
    return ((head.parts == HeadPart.EYEBALL) & (compute_vertex_normals(head.template, head.faces)[:, 2] > -0.1))[
        head.faces
    ].any(1)


def compute_eye_colors(
    head: HeadModel,
    sources: Sequence[FittedSource],
    points: SurfacePoints,
    spacing: float,
    sclera_color: Tensor,
    skin_gain: Tensor,
) -> Tensor:
    """Compute the linear colors, shape [P, 3], of `points` on the eyeballs.

    `sclera_color` is the plate's sclera color, and `skin_gain` is the relighting gain applied to the photo's skin.
    """
    projections = (project_photo(head, source, points, spacing) for source in sources)
    colors, view_cosines = max(projections, key=lambda projection: float(projection[1].sum()))
    # Down-weight points near those that the eyelids occlude, since they may sample eyelashes.
    positions, radii = points.interpolate_attributes(head.faces, head.template), _compute_pupil_distances(head, points)
    confidence = smoothstep(
        torch.from_numpy(KDTree(positions[view_cosines == 0]).query(positions)[0]).float(), 0.0, 0.0012
    )

    # An eye is approximately radially symmetric, so each occluded point takes the mean color at its radius.
    ring_radii = torch.arange(0, float(radii.max()) + _RING_WIDTH, _RING_WIDTH)
    ring_weights = (
        (1 + ((ring_radii[:, None] - radii) / _RING_WIDTH).square()) ** -4
        * confidence.square()
        * (radii < _SCLERA_RADIUS_RANGE[1])
    )
    radial_profile = ring_weights @ colors / ring_weights.sum(1, keepdim=True).clamp(min=1e-30)
    colors = radial_profile[(radii / _RING_WIDTH).round().long()].lerp(colors, confidence[:, None].sqrt())
    # The skin gain includes the difference in skin tone, and the sclera gain the difference in eye shadowing. Their
    # geometric mean approximates the difference in lighting.
    return colors * (skin_gain * sclera_color / _estimate_sclera_color(colors, radii, confidence > 0.5)).sqrt()


def _compute_pupil_distances(head: HeadModel, points: SurfacePoints) -> Tensor:
    pupil_centers = head.interpolate_landmarks(head.template)[[landmarks.LEFT_IRIS[0], landmarks.RIGHT_IRIS[0]], :2]
    return torch.cdist(points.interpolate_attributes(head.faces, head.template)[:, :2], pupil_centers).amin(1)


def _estimate_sclera_color(colors: Tensor, radii: Tensor, is_visible: Tensor) -> Tensor:
    """Return the mean color of the brighter half of the visible sclera points, or gray if there are none."""
    is_sclera = is_visible & (radii > _SCLERA_RADIUS_RANGE[0]) & (radii < _SCLERA_RADIUS_RANGE[1])
    if not is_sclera.any():
        return torch.full((3,), 0.35)
    brightness = colors[is_sclera] @ torch.tensor(LUMINANCE_WEIGHTS)
    return colors[is_sclera][brightness >= brightness.median()].mean(0).clamp(min=1e-3)
