"""Binary graph-cut segmentation of per-pixel log odds, with boundaries aligned to image edges."""

from __future__ import annotations

import cv2
import numpy as np
from scipy.sparse import csgraph, csr_array

from gswap_core.image.roi import Roi
from gswap_core.occlusion.analysis_image import blur_image, compute_squared_norm, repeat_columns
from gswap_core.occlusion.gbuffer import GBuffer

# Differences in each log-opponent channel that correspond to the same edge strength.
_EDGE_SCALES = np.array([0.045, 0.016, 0.02], np.float32)
# Row and column offsets of the neighbors to the right and below.
_NEIGHBOR_OFFSETS = ((0, 1), (1, 0), (1, 1), (1, -1))
# Boundary cost along the strongest edge, as a fraction of the cost in a flat region.
_MIN_PAIRWISE_COST = 0.06
# Fixed-point scale of the edge capacities, since SciPy's maximum flow requires integers.
_CAPACITY_SCALE = 4096


def compute_edge_strength(colors: np.ndarray) -> np.ndarray:
    """Return the gradient magnitude of the log-opponent `colors`, scaled to about 1 at a weak edge."""
    scaled = colors / repeat_columns(_EDGE_SCALES)
    return np.sqrt(sum(compute_squared_norm(cv2.Sobel(scaled, -1, *axis, scale=1 / 8)) for axis in ((1, 0), (0, 1))))


def segment_graph_cut(log_odds: np.ndarray, gbuffer: GBuffer, smoothness_weight: float) -> np.ndarray:
    """Return the mask that maximizes the sum of `log_odds` inside it minus a boundary penalty.

    The penalty is `smoothness_weight` for each boundary pixel that is not on an image edge.
    """
    mask = np.zeros(log_odds.shape, bool)
    if not (positive_mask := log_odds > 0).any():
        return mask
    roi = Roi.from_mask(positive_mask, margin=12)
    valid_mask = gbuffer.valid_mask[roi]
    colors = blur_image(gbuffer.log_opponent_color[roi], 0.6) / repeat_columns(_EDGE_SCALES, valid_mask.shape[1])
    pixel_nodes = np.arange(valid_mask.size).reshape(valid_mask.shape)
    source_nodes, sink_nodes = (
        np.full_like(pixel_nodes, pixel_nodes.size + terminal_index) for terminal_index in range(2)
    )
    edges = [
        (source_nodes, pixel_nodes, log_odds[roi].clip(min=0)),
        (pixel_nodes, sink_nodes, (-log_odds[roi]).clip(min=0)),
    ]
    for row_offset, column_offset in _NEIGHBOR_OFFSETS:
        neighbor_nodes = np.roll(pixel_nodes, (-row_offset, -column_offset), (0, 1))
        neighbor_colors = np.roll(colors, (-row_offset, -column_offset), (0, 1))
        contrast = compute_squared_norm(colors - neighbor_colors) / (row_offset**2 + column_offset**2)
        is_connected = (
            valid_mask
            & valid_mask.flat[neighbor_nodes]
            & (neighbor_nodes - pixel_nodes == row_offset * len(pixel_nodes[0]) + column_offset)
        )
        cost = (
            (_MIN_PAIRWISE_COST + 1 / np.square(1 + contrast))
            * is_connected
            * (0.4 * smoothness_weight / np.hypot(row_offset, column_offset))
        )
        edges += [(pixel_nodes, neighbor_nodes, cost), (neighbor_nodes, pixel_nodes, cost)]
    start_nodes, end_nodes, costs = map(np.ravel, zip(*edges, strict=True))
    foreground_nodes = _find_source_partition(start_nodes, end_nodes, costs, pixel_nodes.size)
    mask[roi] = np.isin(pixel_nodes, foreground_nodes, kind="table") & valid_mask
    return mask


def _find_source_partition(
    start_nodes: np.ndarray, end_nodes: np.ndarray, costs: np.ndarray, source: int
) -> np.ndarray:
    """Return the nodes on the `source` side of the minimum cut. The sink is the last node, `source + 1`."""
    capacities = (costs * _CAPACITY_SCALE).round().astype(np.int32)
    has_capacity = capacities > 0
    graph = csr_array(
        (capacities[has_capacity], (start_nodes[has_capacity], end_nodes[has_capacity])), shape=(source + 2, source + 2)
    )
    residual_graph = graph - csgraph.maximum_flow(graph, source, source + 1).flow
    return csgraph.breadth_first_order(residual_graph > 0, source, return_predecessors=False)
