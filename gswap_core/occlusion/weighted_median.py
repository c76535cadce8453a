"""The weighted median of many short sample vectors."""

from __future__ import annotations

import numpy as np

from gswap_core.utils.kernel_cache import make_kernel_decorator


def compute_weighted_median(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the median [P, C] of `values` [T, P, C] along the first axis, weighted by `weights` [T, P]."""
    return _select_median_kernel(
        np.ascontiguousarray(values.transpose(1, 2, 0), float), np.ascontiguousarray(weights.T, float)
    ).astype(values.dtype)


@make_kernel_decorator()
def _select_median_kernel(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted medians of `values` [P, C, T] under `weights` [P, T], by Hoare's quickselect.

    Each iteration keeps the side of the pivot on which the cumulative weight reaches half of the total.
    """
    medians = np.empty(values.shape[:2])
    candidates, candidate_weights = np.empty(values.shape[2]), np.empty(values.shape[2])
    for point in range(len(values)):
        for channel in range(values.shape[1]):
            count, target_weight = len(candidates), 0.0
            for index in range(count):
                candidates[index], candidate_weights[index] = values[point, channel, index], weights[point, index]
                target_weight += candidate_weights[index] / 2
            while count:
                pivot, weight_below, weight_equal = candidates[count // 2], 0.0, 0.0
                for index in range(count):
                    weight_below += candidate_weights[index] * (candidates[index] < pivot)
                    weight_equal += candidate_weights[index] * (candidates[index] == pivot)
                medians[point, channel] = pivot
                if weight_below < target_weight <= weight_below + weight_equal:
                    break
                side, remaining_count = (-1.0 if target_weight <= weight_below else 1.0), 0
                target_weight -= (weight_below + weight_equal) * (side > 0)
                for index in range(count):
                    candidates[remaining_count] = candidates[index]
                    candidate_weights[remaining_count] = candidate_weights[index]
                    remaining_count += side * (candidates[remaining_count] - pivot) > 0
                count = remaining_count
    return medians
