"""Computation of the automatic holdout matte of each frame."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from gswap_core import progress
from gswap_core.head.model import HeadModel
from gswap_core.image.morphology import dilate_mask, erode_mask
from gswap_core.occlusion.analysis_image import ANALYSIS_SIZE, blur_image
from gswap_core.occlusion.appearance_model import fit_appearance_model, unwrap_to_uv
from gswap_core.occlusion.color_model import GaussianMixture
from gswap_core.occlusion.gbuffer import GBufferSequence
from gswap_core.occlusion.hand_tracks import track_hands
from gswap_core.occlusion.hands import compute_hand_sdf, rasterize_hands, segment_hands, select_occluding_hands
from gswap_core.occlusion.objects import (
    CandidateRegion,
    ObjectScores,
    compute_unary_scores,
    find_candidate_regions,
    segment_objects,
    select_seeds,
)
from gswap_core.occlusion.residuals import AppearanceResiduals, compute_appearance_residuals
from gswap_core.occlusion.temporal import TemporalFlow
from gswap_core.track.tracks import HeadCrops, HeadTrack
from gswap_core.utils.parallel import limit_torch_threads, map_ordered

_MODEL_FRAME_COUNT = 32
# An object is propagated this many frames before and after the frames with seeds, at up to this many pixels per frame.
_TEMPORAL_RADIUS, _MAX_OBJECT_SPEED = 6, 6
# Seeds with at least this area in pixels are accepted even if no neighboring frame has seeds.
_MIN_ISOLATED_SEED_AREA = 500


@dataclass(frozen=True)
class _FrameFeatures:
    residuals: AppearanceResiduals
    coarse_hand_mask: np.ndarray
    seeds: np.ndarray


@dataclass(frozen=True)
class _TemporalContext:
    """The inputs of a frame's segmentation that do not depend on the previous frame's matte."""

    features: _FrameFeatures
    temporal_flow: TemporalFlow
    object_scores: ObjectScores | None


def detect_occluders(head: HeadModel, head_crops: HeadCrops, track: HeadTrack) -> Iterator[np.ndarray]:
    """Yield the entries of `HeadCrops.occluders`, one frame at a time."""
    # Discard the roto mattes: a composite may replace them, so the result must not depend on them.
    head_crops = HeadCrops(head_crops.landmark_track, head_crops.crops)
    segment_ids = head_crops.landmark_track.segment_ids.tolist()
    hands = track_hands(head_crops)
    with limit_torch_threads():
        gbuffers = GBufferSequence(head, head_crops, track)
    model_frame_indices = gbuffers.sample_frame_indices(_MODEL_FRAME_COUNT)
    uv_maps = map_ordered(
        lambda frame_index: unwrap_to_uv(gbuffers[frame_index], rasterize_hands(hands[frame_index])),
        model_frame_indices,
    )
    appearance_model = fit_appearance_model(
        progress.report_progress(uv_maps, "Modeling face appearance", len(model_frame_indices))
    )

    def extract_features(frame_index: int) -> tuple[AppearanceResiduals, np.ndarray, list[CandidateRegion]]:
        residuals = compute_appearance_residuals(
            gbuffers[frame_index], appearance_model, rasterize_hands(hands[frame_index])
        )
        coarse_hand_mask = rasterize_hands(select_occluding_hands(hands[frame_index], residuals))
        return residuals, coarse_hand_mask, find_candidate_regions(residuals, coarse_hand_mask)

    def iterate_features() -> Iterator[_FrameFeatures]:
        seeds = empty_mask
        for frame_index, (residuals, coarse_hand_mask, candidates) in enumerate(
            map_ordered(extract_features, range(len(head_crops)))
        ):
            is_same_segment = frame_index > 0 and segment_ids[frame_index - 1] == segment_ids[frame_index]
            seeds = select_seeds(candidates, seeds if is_same_segment else empty_mask)
            yield _FrameFeatures(residuals, coarse_hand_mask, seeds)

    hand_mask = object_mask = empty_mask = np.zeros((ANALYSIS_SIZE, ANALYSIS_SIZE), bool)
    hand_sdf = np.zeros((ANALYSIS_SIZE, ANALYSIS_SIZE), np.float32)
    for context in progress.report_progress(
        map_ordered(_build_temporal_context, _iterate_sliding_windows(iterate_features(), segment_ids)),
        "Detecting occluders",
        len(head_crops),
    ):
        residuals, temporal_flow = context.features.residuals, context.temporal_flow
        if hand_mask.any() or context.features.coarse_hand_mask.any():
            hand_sdf = compute_hand_sdf(
                context.features.coarse_hand_mask, hand_sdf if hand_mask.any() else None, temporal_flow
            )
            hand_mask = segment_hands(hand_sdf, residuals, temporal_flow.compute_temporal_prior(hand_mask))
        object_mask = (
            segment_objects(residuals, context.object_scores, temporal_flow.compute_temporal_prior(object_mask))
            if context.object_scores
            else empty_mask
        )
        yield _feather_mask(hand_mask | object_mask)


def _iterate_sliding_windows(
    features: Iterator[_FrameFeatures], segment_ids: list[int]
) -> Iterator[dict[int, _FrameFeatures]]:
    """Yield, for each frame, the features of its segment's frames within `_TEMPORAL_RADIUS`, keyed by frame offset."""
    buffer = dict(enumerate(islice(features, _TEMPORAL_RADIUS)))
    for frame_index, segment_id in enumerate(segment_ids):
        buffer.pop(frame_index - _TEMPORAL_RADIUS - 1, None)
        if next_features := next(features, None):
            buffer[frame_index + _TEMPORAL_RADIUS] = next_features
        yield {
            neighbor_index - frame_index: neighbor_features
            for neighbor_index, neighbor_features in buffer.items()
            if segment_ids[neighbor_index] == segment_id
        }


def _build_temporal_context(window: dict[int, _FrameFeatures]) -> _TemporalContext:
    current = window[0]
    context = _TemporalContext(
        current,
        TemporalFlow(current.residuals.gbuffer, window[-1].residuals.gbuffer if -1 in window else None),
        _score_objects(window),
    )
    if context.object_scores or current.coarse_hand_mask.any():
        context.temporal_flow.compute_flow()
    return context


def _score_objects(window: dict[int, _FrameFeatures]) -> ObjectScores | None:
    current = window[0]
    seed_offsets = sorted((offset for offset, features in window.items() if features.seeds.any()), key=abs)
    if len(seed_offsets) < 2 and current.seeds.sum() < _MIN_ISOLATED_SEED_AREA:
        return None
    samples, search_region = [], np.zeros_like(current.seeds)
    for offset in seed_offsets[:4]:
        seeds = window[offset].seeds
        eroded_seeds = erode_mask(seeds, 1)
        samples.append(
            window[offset].residuals.gbuffer.log_opponent_color[eroded_seeds if eroded_seeds.any() else seeds]
        )
        search_region |= dilate_mask(seeds, _MAX_OBJECT_SPEED * abs(offset))
    return compute_unary_scores(
        current.residuals, current.seeds, search_region, GaussianMixture.from_samples(np.concatenate(samples), 5)
    )


def _feather_mask(mask: np.ndarray) -> np.ndarray:
    """Return `mask` as a uint8 matte with a soft edge outside the mask, which covers the occluder's blurred edge."""
    return (255 * (1.8 * blur_image(dilate_mask(mask, 1), 0.9) - 0.2).clip(0, 1)).round().astype(np.uint8)
