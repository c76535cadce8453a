"""A low-resolution texture atlas of the front of the head, in which colors are compared, inpainted and mirrored."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gswap_core.geometry import landmarks
from gswap_core.geometry.cameras import Cameras
from gswap_core.geometry.mesh_rasterizer import rasterize_mesh
from gswap_core.geometry.surface import SurfacePoints
from gswap_core.head.model import LEFT_EYE, RIGHT_EYE, HeadModel, HeadPart
from gswap_core.head.parameterization import project_to_uv
from gswap_core.head.regions import compute_face_regions
from gswap_core.image.filters import sample_image
from gswap_core.image.ramps import smoothstep

ATLAS_SIZE = 384
# The UV radius that the atlas covers, which extends to just behind the ears.
_UV_RADIUS = 0.3
TEXELS_PER_METER = ATLAS_SIZE / (2 * _UV_RADIUS * math.tau * 0.09)
"""The texel density on a surface about 0.09 m from the center of the head."""


class Atlas:
    """The mapping between a head's surface and atlas images, shape [ATLAS_SIZE, ATLAS_SIZE, C]."""

    def __init__(self, head: HeadModel) -> None:
        self.head = head
        self.regions = compute_face_regions(head)
        texels = self._project_to_texels(head.template)
        # Depth decreases with distance from the head's center, so the outer surface passes the depth test where the
        # skin overlaps itself in UV space.
        eye_center = (head.joint_regressor[[LEFT_EYE, RIGHT_EYE]] @ head.template).mean(0)
        depth = 1 - (head.template - eye_center + torch.tensor([0, 0.035, 0.075])).norm(dim=1, keepdim=True)
        is_included = (head.parts <= HeadPart.EYEBALL) & ((texels - ATLAS_SIZE / 2).norm(dim=1) < 0.62 * ATLAS_SIZE)
        triangles = is_included[head.faces].all(1).nonzero()[:, 0]
        atlas_camera = Cameras.from_intrinsics(torch.eye(4), 1.0, ATLAS_SIZE, ATLAS_SIZE, (0.0, 0.0))
        self._fragments = rasterize_mesh(torch.cat([texels * depth, depth], 1), head.faces[triangles], atlas_camera)
        self.points = SurfacePoints(
            triangles[self._fragments.surface_points.triangles], self._fragments.surface_points.barycentrics
        )
        brow_height = head.interpolate_landmarks(head.template)[landmarks.LEFT_BROW, 1].mean()
        self.height_above_brows = self.rasterize_vertex_values(head.template[:, 1] - brow_height)
        """The height above the eyebrows in meters, as an atlas image."""
        self.midline_distance = self.rasterize_vertex_values(head.template[:, 0].abs())
        """The distance from the facial midline in meters, as an atlas image."""
        interior_mask = smoothstep(self.rasterize_vertex_values(self.regions.face_sdf), 0.02, 0.04)
        self.central_mask = interior_mask * smoothstep(self.midline_distance, 0.05, 0.035)
        """An atlas mask that is 1 where the face is never on the silhouette in near-frontal views."""

    def scatter_to_image(self, values: Tensor) -> Tensor:
        """Convert `values` at `self.points`, shape [P] or [P, C], to an image, shape [ATLAS_SIZE, ATLAS_SIZE, C]."""
        return self._fragments.scatter_to_image(values.reshape(len(values), -1))

    def rasterize_vertex_values(self, values: Tensor) -> Tensor:
        """Interpolate per-vertex `values`, shape [V] or [V, C], into an atlas image."""
        return self.scatter_to_image(self.points.interpolate_attributes(self.head.faces, values))

    def compute_texel_coordinates(self, points: SurfacePoints) -> Tensor:
        """Return the atlas coordinates of `points` in texels, shape [P, 2]."""
        return self._project_to_texels(points.interpolate_attributes(self.head.faces, self.head.template))

    def sample_at_points(self, image: Tensor, points: SurfacePoints) -> Tensor:
        """Sample the atlas `image` at `points`, and return the values, shape [P, C]."""
        return sample_image(image, self.compute_texel_coordinates(points))

    def _project_to_texels(self, positions: Tensor) -> Tensor:
        return ((project_to_uv(self.head, positions) - 0.5) / _UV_RADIUS + 1) * ATLAS_SIZE / 2
