"""Barycentric points, normals, areas and diffusion on a triangle mesh."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg
import torch
from torch import Tensor
from torch.nn.functional import normalize

from gswap_core.utils.stored_keys import Key


@dataclass(frozen=True)
class SurfacePoints:
    """Points on a mesh in barycentric form, so that they move with their triangles as the mesh deforms."""

    triangles: Annotated[Tensor, Key("triangles")]
    """Triangle index of each point, int64, shape [P]."""
    barycentrics: Annotated[Tensor, Key("barycentrics")]
    """Barycentric coordinates of each point, shape [P, 3]."""

    def __len__(self) -> int:
        return len(self.triangles)

    def __getitem__(self, index: Tensor | slice) -> SurfacePoints:
        return SurfacePoints(self.triangles[index], self.barycentrics[index])

    def interpolate_attributes(self, faces: Tensor, values: Tensor) -> Tensor:
        """Interpolate per-vertex `values` [V, ...] at these points, giving shape [P, ...]."""
        corners = faces[self.triangles]
        weights = self.barycentrics.to(values.dtype).reshape(-1, 3, *[1] * (values.ndim - 1))
        a, b, c = (values.index_select(0, corners[:, corner]) * weights[:, corner] for corner in range(3))
        return a + b + c


def compute_area_vectors(vertices: Tensor, faces: Tensor) -> Tensor:
    """Return each triangle's unit normal multiplied by its area, shape [F, 3]."""
    a, b, c = (vertices.index_select(0, corners) for corners in faces.T)
    return torch.linalg.cross(b - a, c - a) / 2


def compute_vertex_normals(vertices: Tensor, faces: Tensor) -> Tensor:
    """Return area-weighted unit vertex normals, shape [V, 3]."""
    corner_area_vectors = compute_area_vectors(vertices, faces).repeat_interleave(3, 0)
    return normalize(torch.zeros_like(vertices).index_add(0, faces.flatten(), corner_area_vectors), dim=1)


def compute_vertex_areas(vertices: Tensor, faces: Tensor) -> Tensor:
    """Return one third of the total area of the triangles incident to each vertex, shape [V]."""
    corner_areas = compute_area_vectors(vertices, faces).norm(dim=1).repeat_interleave(3) / 3
    return vertices.new_zeros(len(vertices)).index_add(0, faces.flatten(), corner_areas)


def sample_triangle_points(vertices: Tensor, faces: Tensor, counts: Tensor) -> SurfacePoints:
    """Sample `counts[f]` evenly distributed points on each triangle `f`."""
    triangles = torch.repeat_interleave(counts)
    local_index = torch.arange(len(triangles)) - (counts.cumsum(0) - counts)[triangles]
    # Use a Fibonacci lattice with its apex at the smallest angle, so that thin triangles are sampled along their
    # length.
    radial = ((local_index + 0.5) / counts[triangles]).sqrt()
    lateral = (0.5 + local_index * 0.6180339887) % 1
    barycentrics = torch.stack([1 - radial, radial * lateral, radial * (1 - lateral)], 1)
    corners = vertices[faces]
    apex_index = (corners.roll(1, 1) - corners.roll(2, 1)).norm(dim=2).argmin(1)[triangles]
    return SurfacePoints(triangles, barycentrics.gather(1, (torch.arange(3) - apex_index[:, None]) % 3).float())


def diffuse_vertex_values(vertices: Tensor, faces: Tensor, values: Tensor, confidence: Tensor, radius: float) -> Tensor:
    """Solve a screened Poisson equation for a smooth field [V, C] that approximates `values`.

    The field matches `values` where `confidence` [V] is high and is interpolated where it is 0. At a confidence of 1,
    detail finer than about `radius` meters is removed. A connected component with zero confidence gets 0.
    """
    corners = vertices[faces].double()
    to_next, to_previous = corners.roll(-1, 1) - corners, corners.roll(1, 1) - corners
    cotangents = (to_next * to_previous).sum(2) / torch.linalg.cross(to_next, to_previous).norm(dim=2).clamp(min=1e-14)
    # Clamp the cotangent weights to be positive, which keeps the solution within the range of `values`.
    weights = cotangents.clamp(0.01, 10).flatten().numpy() / 2
    edge_endpoints = faces.roll(-1, 1).flatten().numpy(), faces.roll(1, 1).flatten().numpy()
    adjacency = scipy.sparse.coo_array((weights, edge_endpoints), shape=(len(vertices),) * 2)
    laplacian = scipy.sparse.csgraph.laplacian(adjacency + adjacency.T)
    data_weights = (confidence * compute_vertex_areas(vertices, faces)).double().numpy() / radius**2
    system_matrix = (laplacian + scipy.sparse.diags_array(data_weights + 1e-9)).tocsc()
    solution = scipy.sparse.linalg.splu(system_matrix).solve(data_weights[:, None] * values.double().numpy())
    return torch.from_numpy(np.ascontiguousarray(solution)).float()
