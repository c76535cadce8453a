"""Hand segmentation. Hands have the same color as the face, so they are segmented by shape."""

from __future__ import annotations

from itertools import pairwise

import cv2
import numpy as np

from gswap_core.image.morphology import compute_distance_transform
from gswap_core.image.ramps import linearstep
from gswap_core.networks.hands import FINGERS, WRIST
from gswap_core.occlusion.analysis_image import ANALYSIS_SIZE
from gswap_core.occlusion.graph_cut import segment_graph_cut
from gswap_core.occlusion.hand_tracks import HandLandmarks, compute_hand_scale
from gswap_core.occlusion.residuals import AppearanceResiduals
from gswap_core.occlusion.temporal import TemporalFlow

# Radius in pixels at each landmark: the wrist, the four thumb joints, and the four joints of each finger.
_RADII = np.array([17.0, 10.0, 8.0, 6.5, 5.2, *(7.0, 6.2, 5.4, 4.6) * 4])
_PALM_LANDMARKS = [WRIST, FINGERS[0][1], *(finger[0] for finger in FINGERS)]
_CONVEX_PARTS = [_PALM_LANDMARKS, *(list(bone) for finger in FINGERS for bone in pairwise(finger))]
_UNIT_CIRCLE = np.array([(np.cos(angle), np.sin(angle)) for angle in np.linspace(0, 2 * np.pi, 12, endpoint=False)])
# Number of fractional bits in OpenCV's fixed-point coordinates.
_SUBPIXEL_BITS = 4
# Maximum distance in pixels between the true outline and the rasterized silhouette.
_MAX_OUTLINE_ERROR = 7


def rasterize_hands(hands: HandLandmarks) -> np.ndarray:
    """Return a bool silhouette [ANALYSIS_SIZE, ANALYSIS_SIZE] of the landmarks `hands`, accurate to a few pixels."""
    canvas = np.zeros((ANALYSIS_SIZE, ANALYSIS_SIZE), np.uint8)
    for hand in hands:
        discs = hand[:, None, :2] - 0.5 + max(compute_hand_scale(hand), 1.0) * _RADII[:, None, None] * _UNIT_CIRCLE
        for joints in _CONVEX_PARTS:
            hull = cv2.convexHull((discs[joints].reshape(-1, 2) * 2**_SUBPIXEL_BITS).astype(np.int32))
            cv2.fillConvexPoly(canvas, hull, (1,), shift=_SUBPIXEL_BITS)
    return canvas.view(bool)


def select_occluding_hands(hands: HandLandmarks, residuals: AppearanceResiduals) -> HandLandmarks:
    """Return the `hands` that occlude the face.

    A hand whose silhouette contains visible facial detail is behind the head or is a false positive.
    """

    def is_occluding_face(hand: np.ndarray) -> bool:
        weights = (
            residuals.confidence
            * residuals.detail_strength
            * (rasterize_hands([hand]) & (residuals.gbuffer.face_sdf > 0))
        )
        return (
            weights.sum() < 60 or np.average(residuals.local_ncc - 2 * (residuals.z_score > 2), weights=weights) < 0.15
        )

    return [hand for hand in hands if is_occluding_face(hand)]


def compute_hand_sdf(
    coarse_mask: np.ndarray, previous_sdf: np.ndarray | None, temporal_flow: TemporalFlow
) -> np.ndarray:
    """Return the signed distance in pixels to the boundary of `coarse_mask`, positive inside.

    It is blended with the warped `previous_sdf`, which preserves a finger that the network temporarily misses.
    """
    sdf = compute_distance_transform(~coarse_mask) - compute_distance_transform(coarse_mask)
    sdf = sdf.clip(-_MAX_OUTLINE_ERROR, _MAX_OUTLINE_ERROR)
    if previous_sdf is None:
        return sdf
    warped_sdf, confidence = temporal_flow.warp_previous(previous_sdf)
    # The blend is asymmetric: the mask expands faster than it contracts.
    return sdf + np.where(warped_sdf > sdf, 0.85, 0.5) * confidence * (warped_sdf - sdf)


def segment_hands(sdf: np.ndarray, residuals: AppearanceResiduals, temporal_prior: np.ndarray) -> np.ndarray:
    """Return the hand mask: the interior of `sdf` aligned to image edges, excluding parts behind the head."""
    if sdf.max() <= 0:
        return sdf > 0
    face_visibility = linearstep(residuals.local_ncc, 0.6, 0.9) * residuals.confidence
    occlusion_score = 0.6 * linearstep(residuals.z_score, 2, 5) * residuals.confidence + temporal_prior
    log_odds = (
        (0.3 * sdf).clip(max=1.5)
        + 0.2
        + linearstep(sdf, -_MAX_OUTLINE_ERROR, -3) * occlusion_score
        - 1.5 * face_visibility
    )
    # Exclude dark hair next to the hand, which would cut a notch into a swapped face that is wider than the original.
    brightness = residuals.gbuffer.log_opponent_color[..., 0]
    darkness = linearstep(np.median(brightness[sdf > sdf.max() / 2]) - brightness, 0.5, 0.9)
    log_odds -= (
        2 * darkness * linearstep(residuals.gbuffer.face_sdf, 0.02, 0.01) * linearstep(sdf, _MAX_OUTLINE_ERROR, 4)
    )
    return segment_graph_cut(log_odds, residuals.gbuffer, smoothness_weight=5)
