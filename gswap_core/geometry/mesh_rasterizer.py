"""A z-buffer rasterizer for triangle meshes on the CPU."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numba
import numpy as np
import torch
from torch import Tensor

from gswap_core.geometry.cameras import Cameras
from gswap_core.geometry.surface import SurfacePoints
from gswap_core.utils.kernel_cache import make_kernel_decorator

# Overlap of adjacent triangles, in pixels, so that rounding errors leave no gap between them.
_EDGE_EPSILON = 1e-9


@dataclass(frozen=True)
class Fragments:
    """The nearest surface point at each pixel of a rasterized mesh."""

    depth: Tensor
    """Depth in meters, infinite at background pixels, shape [H, W]."""
    triangles: Tensor
    """Triangle index, -1 at background pixels, int64, shape [H, W]."""
    barycentrics: Tensor
    """Perspective-correct barycentric coordinates, shape [H, W, 3]."""

    @cached_property
    def coverage_mask(self) -> Tensor:
        """Return a boolean mask [H, W] of the pixels that the mesh covers."""
        return self.triangles >= 0

    @cached_property
    def surface_points(self) -> SurfacePoints:
        """Return the surface points of the covered pixels, in row-major order."""
        return SurfacePoints(self.triangles[self.coverage_mask], self.barycentrics[self.coverage_mask])

    def interpolate_attributes(self, faces: Tensor, values: Tensor) -> np.ndarray:
        """Interpolate per-vertex `values` [V, C] into a planar float32 image [C, H, W] with a zero background."""
        vertex_attributes = np.ascontiguousarray(values.numpy(), np.float32)
        return _interpolate_attributes_kernel(
            self.triangles.numpy(), self.barycentrics.numpy(), faces.numpy(), vertex_attributes
        )

    def scatter_to_image(self, values: Tensor) -> Tensor:
        """Scatter `values` [P, C], ordered like `surface_points`, into an image [H, W, C] with a zero background."""
        image = values.new_zeros(*self.coverage_mask.shape, values.shape[-1])
        image[self.coverage_mask] = values
        return image

    def compute_visibility(self, projected: Tensor, tolerance: float = 0.003) -> Tensor:
        """Return a boolean mask [P] of the points that are inside the image and pass the depth test.

        `projected` [P, 3] comes from `Cameras.project_points`. A point passes if it is up to `tolerance` meters behind
        the mesh.
        """
        height, width = self.depth.shape
        x, y = projected[:, 0].floor().long(), projected[:, 1].floor().long()
        is_in_image = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        return is_in_image & (projected[:, 2] < self.depth[y.clamp(0, height - 1), x.clamp(0, width - 1)] + tolerance)


def rasterize_mesh(vertices: Tensor, faces: Tensor, camera: Cameras) -> Fragments:
    """Rasterize a mesh on the CPU, without backface culling. The result is not differentiable."""
    return rasterize_projected_mesh(camera.project_points(vertices.detach()), faces, camera.width, camera.height)


def rasterize_projected_mesh(
    projected: Tensor, faces: Tensor, width: int, height: int, draw_backfaces: bool = True
) -> Fragments:
    """Rasterize a mesh whose vertices `projected` come from `Cameras.project_points`.

    Setting `draw_backfaces` to False halves the work for a closed mesh.
    """
    buffers = _rasterize_mesh_kernel(projected.double().numpy(), faces.numpy(), width, height, draw_backfaces)
    return Fragments(*map(torch.from_numpy, buffers))


@make_kernel_decorator()
def _interpolate_attributes_kernel(
    triangles: np.ndarray, barycentrics: np.ndarray, faces: np.ndarray, values: np.ndarray
) -> np.ndarray:
    height, width = triangles.shape
    planes = np.zeros((values.shape[1], height, width), np.float32)
    for row in range(height):
        for column in range(width):
            if triangles[row, column] < 0:
                continue
            triangle = np.uint64(triangles[row, column])
            a, b, c = np.uint64(faces[triangle, 0]), np.uint64(faces[triangle, 1]), np.uint64(faces[triangle, 2])
            weight_a = barycentrics[row, column, 0]
            weight_b = barycentrics[row, column, 1]
            weight_c = barycentrics[row, column, 2]
            for channel in range(len(planes)):
                planes[channel, row, column] = (
                    values[a, channel] * weight_a + values[b, channel] * weight_b + values[c, channel] * weight_c
                )
    return planes


@numba.njit(inline="always")
def _load_vertex(projected: np.ndarray, vertex_index: int) -> tuple[float, float, float]:
    """Return the coordinates of one vertex as scalars; unpacking the row would incur array reference counting."""
    return projected[vertex_index, 0], projected[vertex_index, 1], projected[vertex_index, 2]


@make_kernel_decorator(error_model="numpy")
def _rasterize_mesh_kernel(
    projected: np.ndarray, faces: np.ndarray, width: int, height: int, draw_backfaces: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    depth = np.full((height, width), np.inf, np.float32)
    triangles = np.full((height, width), -1, np.int64)
    barycentrics = np.zeros((height, width, 3), np.float32)
    for triangle in range(len(faces)):
        ax, ay, az = _load_vertex(projected, faces[triangle, 0])
        bx, by, bz = _load_vertex(projected, faces[triangle, 1])
        cx, cy, cz = _load_vertex(projected, faces[triangle, 2])
        area = (bx - ax) * (cy - ay) - (cx - ax) * (by - ay)
        if not (abs(area) if draw_backfaces else -area) > 1e-12 or min(az, bz, cz) <= 0:
            continue
        # The screen-space barycentric coordinates and the inverse depth are linear in x and y.
        inverse_area, inverse_az, inverse_bz, inverse_cz = 1 / area, 1 / az, 1 / bz, 1 / cz
        slope_a, slope_b = (by - cy) * inverse_area, (cy - ay) * inverse_area
        for row in range(*_compute_pixel_range(min(ay, by, cy), max(ay, by, cy), height)):
            y = row + 0.5
            left, right = _extend_scanline_span(ax, ay, bx, by, y, np.inf, -np.inf)
            left, right = _extend_scanline_span(bx, by, cx, cy, y, left, right)
            left, right = _extend_scanline_span(cx, cy, ax, ay, y, left, right)
            intercept_a = (bx * (cy - y) - cx * (by - y)) * inverse_area
            intercept_b = (cx * (ay - y) - ax * (cy - y)) * inverse_area
            for column in range(*_compute_pixel_range(left, right, width)):
                a, b = intercept_a + slope_a * (column + 0.5), intercept_b + slope_b * (column + 0.5)
                c = 1 - a - b
                z = 1 / (a * inverse_az + b * inverse_bz + c * inverse_cz)
                # For sliver triangles, rounding errors can put the barycentric coordinates far outside [0, 1].
                if z < depth[row, column] and min(a, b, c) > -1e-3:
                    depth[row, column] = z
                    triangles[row, column] = triangle
                    barycentrics[row, column, 0] = a * z * inverse_az
                    barycentrics[row, column, 1] = b * z * inverse_bz
                    barycentrics[row, column, 2] = c * z * inverse_cz
    return depth, triangles, barycentrics


@numba.njit(inline="always", error_model="numpy")
def _extend_scanline_span(
    x0: float, y0: float, x1: float, y1: float, y: float, left: float, right: float
) -> tuple[float, float]:
    """Extend the span [`left`, `right`] to include the intersection of an edge with the scanline at `y`.

    A horizontal edge leaves the span unchanged; the triangle's other two edges bound it.
    """
    edge_fraction = (y - y0) / (y1 - y0)
    x, intersects = x0 + edge_fraction * (x1 - x0), (edge_fraction >= 0) & (edge_fraction <= 1)
    left = min(left, x - _EDGE_EPSILON if intersects else np.inf)
    right = max(right, x + _EDGE_EPSILON if intersects else -np.inf)
    return left, right


@numba.njit(inline="always")
def _compute_pixel_range(low: float, high: float, length: int) -> tuple[np.uint64, np.uint64]:
    """Return the half-open range of pixels whose centers lie between `low` and `high`, clamped to [0, `length`]."""
    start, stop = np.ceil(low - 0.5), np.floor(high + 0.5)
    return np.uint64(np.int64(min(max(start, 0.0), length))), np.uint64(np.int64(min(max(stop, 0.0), length)))
