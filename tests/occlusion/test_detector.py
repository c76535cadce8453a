"""Tests of false negatives and false positives, on a synthetic shot with ground-truth occluder masks."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from gswap_core.geometry import landmarks
from gswap_core.image.color import linear_to_srgb, srgb_to_linear
from gswap_core.occlusion.analysis_image import ANALYSIS_SIZE
from gswap_core.occlusion.detector import detect_occluders

from .occluders import add_occluder, add_shadow, score_mattes


def detect_mattes(unoccluded, head_crops, track=None):
    return np.stack(list(detect_occluders(unoccluded.head, head_crops, track or unoccluded.track)))


def transform_crops(head_crops, transform):
    """Return `head_crops` with `transform(frame_index, crop)` applied to each crop in display RGB."""
    crops = np.array(head_crops.crops)
    for frame_index, crop in enumerate(crops):
        crop[..., :3] = srgb_to_linear(
            transform(frame_index, linear_to_srgb(crop[..., :3].astype(np.float32))).clip(0, 1)
        )
    return replace(head_crops, crops=crops)


@pytest.mark.parametrize(
    ("name", "min_recall"),
    [("skin card", 0.98), ("patterned card", 0.95), ("microphone", 0.93), ("blue pen", 0.93), ("hair", 0.85)],
)
def test_detector_has_high_recall_and_low_false_positive_rate(unoccluded, name, min_recall):
    head_crops, expected_masks = add_occluder(unoccluded.head_crops, name)
    recall, false_positive_rate = score_mattes(
        detect_mattes(unoccluded, head_crops), expected_masks, unoccluded.face_masks
    )
    assert recall > min_recall
    assert false_positive_rate < 0.005


def test_detector_ignores_lighting_changes_and_shadows(unoccluded):
    head_crops = transform_crops(
        add_shadow(unoccluded.head_crops), lambda frame_index, crop: crop + 0.15 * np.sin(frame_index)
    )
    assert not detect_mattes(unoccluded, head_crops)[unoccluded.face_masks].any()


def test_detector_ignores_blur_noise_and_tracking_errors(unoccluded):
    rng = np.random.default_rng(1)
    head_crops = transform_crops(
        unoccluded.head_crops,
        lambda frame_index, crop: cv2.blur(crop, (1 + 4 * (frame_index % 3), 1)) + rng.normal(0, 0.02, crop.shape),
    )
    performance = unoccluded.track.performance
    noisy_translation = performance.translation + torch.tensor(rng.normal(0, 0.003, (len(head_crops), 3))).float()
    track = replace(unoccluded.track, performance=replace(performance, translation=noisy_translation))
    assert not detect_mattes(unoccluded, head_crops, track)[unoccluded.face_masks].any()


def test_detector_ignores_tongue(unoccluded):
    landmark_track = unoccluded.head_crops.landmark_track

    def draw_tongue(frame_index, crop):
        mouth_center = landmark_track.landmarks[frame_index, landmarks.INNER_LIPS, :2].mean(0)
        crop_box = landmark_track.crop_boxes[frame_index]
        x, y = ((mouth_center - crop_box[:2]) * ANALYSIS_SIZE / crop_box[2]).int().tolist()
        return (
            cv2.ellipse(crop, (x, y + 4), (10, 9), 0, 0, 360, (0.8, 0.3, 0.35), -1) if 3 <= frame_index <= 5 else crop
        )

    head_crops = transform_crops(unoccluded.head_crops, draw_tongue)
    assert not detect_mattes(unoccluded, head_crops)[unoccluded.face_masks].any()


def test_static_occluder_has_temporally_stable_matte(unoccluded):
    expected_masks = np.zeros_like(unoccluded.face_masks)
    expected_masks[3:, 95:150, :110] = True
    head_crops = transform_crops(
        unoccluded.head_crops,
        lambda frame_index, crop: np.where(expected_masks[frame_index, ..., None], (0.2, 0.3, 0.6), crop),
    )
    mattes = detect_mattes(unoccluded, head_crops)
    recall, false_positive_rate = score_mattes(mattes, expected_masks, unoccluded.face_masks)
    assert recall > 0.98
    assert false_positive_rate < 0.005
    assert np.abs(np.diff(mattes[3:] / 255, axis=0))[unoccluded.face_masks[4:]].mean() < 0.005


@pytest.mark.parametrize("pixel_value", [0, 1])
def test_single_uniform_frame_has_empty_matte(unoccluded, pixel_value):
    landmark_track = unoccluded.head_crops.landmark_track
    first_frame_fields = {
        name: getattr(landmark_track, name)[:1] for name in ("frame_numbers", "landmarks", "crop_boxes", "segment_ids")
    }
    head_crops = replace(
        unoccluded.head_crops,
        landmark_track=replace(landmark_track, **first_frame_fields),
        crops=np.full((1, 64, 64, 4), pixel_value, "f2"),
    )
    assert not detect_mattes(unoccluded, head_crops).any()


def test_mattes_are_independent_of_thread_count(unoccluded, run_with_threads):
    head_crops, _ = add_occluder(unoccluded.head_crops, "microphone")
    single_threaded, multi_threaded = (
        run_with_threads(thread_count, lambda: detect_mattes(unoccluded, head_crops)) for thread_count in (1, 3)
    )
    assert single_threaded.any()
    assert np.array_equal(single_threaded, multi_threaded)
