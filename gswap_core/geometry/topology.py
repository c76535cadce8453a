"""Connectivity queries on a triangle mesh."""

from __future__ import annotations

import scipy.sparse.csgraph
import torch
from torch import Tensor


def get_directed_edges(faces: Tensor) -> Tensor:
    """Return the half-edges of `faces`, counterclockwise within each triangle, shape [3F, 2]."""
    return torch.stack([faces, faces.roll(-1, 1)], 2).flatten(0, 1)


def label_components(edges: Tensor, vertex_count: int) -> Tensor:
    """Return the connected-component label of each vertex in the graph of `edges` [N, 2], shape [V]."""
    graph = scipy.sparse.coo_array((torch.ones(len(edges)), tuple(edges.T)), shape=(vertex_count,) * 2)
    return torch.from_numpy(scipy.sparse.csgraph.connected_components(graph, directed=False)[1]).long()


def find_boundary_loops(faces: Tensor) -> list[Tensor]:
    """Return the vertex indices of each boundary loop, ordered along its boundary half-edges."""
    edges = {(start, end) for start, end in get_directed_edges(faces).tolist()}
    next_vertex = {start: end for start, end in sorted(edges) if (end, start) not in edges}
    loops = []
    while next_vertex:
        loop = [next(iter(next_vertex))]
        while (vertex := next_vertex.pop(loop[-1])) in next_vertex:
            loop.append(vertex)
        loops.append(torch.tensor(loop))
    return loops
