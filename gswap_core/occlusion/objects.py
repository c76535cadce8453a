"""Segmentation of occluders other than hands, from the residuals between a frame and its expected appearance.

Log odds are positive for an occluder and negative for the face, with a magnitude of about 1 in unambiguous cases.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from gswap_core.image.morphology import (
    compute_distance_transform,
    dilate_image,
    dilate_mask,
    erode_mask,
    fill_holes,
    fill_small_holes,
    find_connected_components,
)
from gswap_core.image.ramps import linearstep
from gswap_core.occlusion.analysis_image import repeat_columns
from gswap_core.occlusion.color_model import GaussianMixture
from gswap_core.occlusion.graph_cut import compute_edge_strength, segment_graph_cut
from gswap_core.occlusion.log_opponent import MIN_COLOR_STD
from gswap_core.occlusion.residuals import ALIGNMENT_TOLERANCE, AppearanceResiduals

# Minimum area of a region, and minimum area of its high-confidence outliers, in pixels.
_MIN_AREA, _MIN_OUTLIER_AREA = 60, 45
# Width in pixels of the mesh border that tracking errors may project onto the background.
_BORDER_MARGIN = 4
_ADJACENCY_RADIUS = 4
# Log density of a color under an uninformative model, on the scale of `GaussianMixture.compute_log_density`.
_UNIFORM_LOG_DENSITY = -9.0


class CandidateRegion(NamedTuple):
    """A connected region of the head whose color deviates from the appearance model."""

    mask: np.ndarray
    touches_boundary: bool
    """Whether the region touches the face outline or a hand."""


def find_candidate_regions(residuals: AppearanceResiduals, hand_mask: np.ndarray) -> list[CandidateRegion]:
    """Return the regions outside `hand_mask` whose `residuals` indicate an occluder."""
    gbuffer = residuals.gbuffer
    pixel_weights = (
        residuals.confidence
        * gbuffer.stable_mask
        * linearstep(gbuffer.face_sdf, -0.05, -0.035)
        * ~dilate_mask(hand_mask, 3)
    )
    anomaly_score = linearstep(residuals.shading_compensated_z_score, 2, 5) + residuals.missing_detail
    interior_mask = erode_mask(fill_holes(gbuffer.view_cosine > 0.3), _BORDER_MARGIN) & (pixel_weights > 0.5)
    # Hair moves on the scalp and along the face outline, so those pixels require a higher z-score.
    region_weights = np.where(
        gbuffer.face_sdf > 0.006, 1, 0.3 * linearstep(residuals.shading_compensated_z_score, 3, 8)
    )
    outlier_score = region_weights * anomaly_score * linearstep(residuals.z_score, 1, 4) * interior_mask
    if outlier_score.sum() < _MIN_OUTLIER_AREA:
        return []
    log_odds = (
        1.5 * anomaly_score
        + 0.5 * linearstep(residuals.z_score, 1.5, 4)
        - 0.2
        - 0.6 * linearstep(residuals.local_ncc, 0.4, 0.8)
    )
    anomaly_mask = segment_graph_cut(pixel_weights * log_odds - 0.05, gbuffer, smoothness_weight=8)
    components = find_connected_components(anomaly_mask & (residuals.confidence > 0.2) & ~hand_mask, _MIN_AREA)
    components = [component for component in components if outlier_score[component].sum() >= _MIN_OUTLIER_AREA]
    if not components:
        return []

    exterior_mask = ~fill_holes((gbuffer.face_sdf > 0.002) & (residuals.confidence > 0.2))
    outside_face_mask = (gbuffer.face_sdf < 0.002) & (residuals.confidence > 0.5)
    boundary_mask = dilate_mask(exterior_mask, 1) | dilate_mask(outside_face_mask | hand_mask, _ADJACENCY_RADIUS)
    unexpected_edges = _find_unexpected_edges(residuals)
    candidates = []
    for component in components:
        component_interior = component & interior_mask
        if not (component_border := component_interior & ~erode_mask(component, 1)).any():
            continue
        # Reject highlights and shadows, which have a soft boundary or preserve the facial detail.
        if (
            unexpected_edges[component_border].mean() > 0.55
            and anomaly_score[component_interior].mean() > 0.25
            and residuals.local_ncc[component_interior].mean() < 0.45
        ):
            candidates.append(CandidateRegion(component, bool((component & boundary_mask).any())))
    return candidates


def select_seeds(candidates: list[CandidateRegion], previous_seeds: np.ndarray) -> np.ndarray:
    """Return the union of the `candidates` that touch the boundary or `previous_seeds`.

    Occluders enter from outside the face, unlike teeth, the tongue and wrinkles.
    """
    seeds = np.zeros_like(previous_seeds)
    for mask, touches_boundary in candidates:
        if touches_boundary or (mask & dilate_mask(previous_seeds, _ADJACENCY_RADIUS)).any():
            seeds |= mask
    return seeds


def _find_unexpected_edges(residuals: AppearanceResiduals) -> np.ndarray:
    """Return a mask of the edges that are in the observed image but not in the expected one."""
    strength = np.minimum(
        compute_edge_strength(residuals.gbuffer.log_opponent_color),
        compute_edge_strength(residuals.gbuffer.log_opponent_color - residuals.expected_color),
    )
    expected_strength = dilate_image(compute_edge_strength(residuals.expected_color), ALIGNMENT_TOLERANCE)
    return dilate_image(strength, ALIGNMENT_TOLERANCE) > 0.8 + 0.5 * expected_strength


@dataclass(frozen=True)
class ObjectScores:
    """The per-pixel inputs of the object segmentation of one frame."""

    log_odds: np.ndarray
    search_region: np.ndarray
    """Mask that a connected component must intersect to be accepted as an object."""


def compute_unary_scores(
    residuals: AppearanceResiduals, seeds: np.ndarray, search_region: np.ndarray, color_model: GaussianMixture
) -> ObjectScores:
    """Return the log odds that each pixel on or near the face belongs to the object that `color_model` describes."""
    gbuffer, distance = residuals.gbuffer, compute_distance_transform(search_region)
    background_mask = gbuffer.valid_mask & (gbuffer.face_sdf < 0) & (distance > 25)
    background_log_density = (
        GaussianMixture.from_samples(gbuffer.log_opponent_color[background_mask], 8).compute_log_density(
            gbuffer.log_opponent_color
        )
        if background_mask.any()
        else _UNIFORM_LOG_DENSITY
    )
    # Use a Student's t distribution, since the color residuals of a face have heavier tails than a Gaussian.
    log_normalizer = np.add.reduce(cv2.split(np.log(residuals.std / repeat_columns(MIN_COLOR_STD))))
    face_log_density = -log_normalizer - 3.5 * np.log1p(np.square(residuals.z_score) / 6)
    on_head_log_density = np.maximum(face_log_density, -5 - 7 * gbuffer.stable_mask)
    off_head_log_density = np.maximum(
        background_log_density, np.where(residuals.confidence > 0.5, face_log_density, _UNIFORM_LOG_DENSITY)
    )
    head_confidence = residuals.confidence * linearstep(gbuffer.face_sdf, -0.02, -0.005)
    log_likelihood_ratio = (
        color_model.compute_log_density(gbuffer.log_opponent_color)
        - head_confidence * on_head_log_density
        - (1 - head_confidence) * off_head_log_density
    )
    log_odds = 0.5 * (log_likelihood_ratio - 0.5).clip(-3, 3) - 2 * linearstep(distance, 25, 70)
    interior_mask = erode_mask(gbuffer.view_cosine > 0.3, _BORDER_MARGIN)
    log_odds += seeds * (0.8 + 1.2 * linearstep(residuals.shading_compensated_z_score, 4, 8) * interior_mask)
    return ObjectScores(log_odds, search_region)


def segment_objects(residuals: AppearanceResiduals, scores: ObjectScores, temporal_prior: np.ndarray) -> np.ndarray:
    """Return the object mask: the graph-cut components that intersect `scores.search_region`."""
    object_mask = np.zeros_like(scores.search_region)
    foreground_mask = segment_graph_cut(scores.log_odds + temporal_prior, residuals.gbuffer, smoothness_weight=6)
    for component in find_connected_components(foreground_mask, _MIN_AREA):
        if (component & scores.search_region).any():
            object_mask |= component
    return fill_small_holes(object_mask, residuals.confidence * (residuals.z_score < 2) < 0.5, 5 * _MIN_AREA)
