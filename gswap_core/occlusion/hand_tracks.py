"""Hand landmark tracking in the head crops."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from gswap_core import progress
from gswap_core.image.color import linear_to_srgb8
from gswap_core.networks.hands import FINGERS, WRIST, open_hand_tracker
from gswap_core.occlusion.analysis_image import ANALYSIS_SIZE
from gswap_core.track.tracks import HeadCrops

HandLandmarks = list[np.ndarray]
"""The hands of one frame, each as landmarks [21, 3] in crop pixels."""

_NETWORK_INPUT_SIZE = 320
# Total bone length in pixels of a hand at the same scale as the face.
_REFERENCE_BONE_LENGTH = 480.0
# A hand below this scale is behind the head, or is a false positive on an ear or a mouth.
_MIN_HAND_SCALE = 0.7
# Interval in frames between detections while no hand is tracked.
_DETECTION_INTERVAL = 3
# Maximum frame counts for tracking a hand backward from its first detection, and for interpolating a gap.
_MAX_BACKWARD_FRAME_COUNT, _MAX_GAP_LENGTH = 12, 4
# Maximum landmark displacement of one hand between frames, and the amplitude of the network's jitter, in pixels.
_MAX_DISPLACEMENT, _MAX_JITTER = 45.0, 2.5


def compute_hand_scale(hand: np.ndarray) -> float:
    """Return the size of `hand` relative to the face; about 1 for the performer's hand touching the face."""
    total_bone_length = sum(np.linalg.norm(np.diff(hand[[WRIST, *finger]], axis=0), axis=1).sum() for finger in FINGERS)
    return float(total_bone_length / _REFERENCE_BONE_LENGTH)


def track_hands(head_crops: HeadCrops) -> list[HandLandmarks]:
    """Return the temporally smoothed hand landmarks of each frame of `head_crops`."""
    with open_hand_tracker() as track_landmarks:

        def detect_hands(frame_index: int) -> HandLandmarks:
            image = linear_to_srgb8(head_crops.get_crop(frame_index, _NETWORK_INPUT_SIZE)[..., :3].numpy())
            hands = [hand * (ANALYSIS_SIZE / _NETWORK_INPUT_SIZE) for hand in track_landmarks(image)]
            hands = [hand for hand in hands if compute_hand_scale(hand) > _MIN_HAND_SCALE]
            # The network may return duplicate tracks of one hand.
            return hands[:1] if len(hands) == 2 and _compute_mean_distance(*hands) < _MAX_DISPLACEMENT / 2 else hands

        hands_by_frame = track_bidirectionally(detect_hands, len(head_crops))
    _, segment_lengths = np.unique(head_crops.landmark_track.segment_ids.numpy(), return_counts=True)
    segment_ends = segment_lengths.cumsum()
    return [
        hands
        for start, end in zip(segment_ends - segment_lengths, segment_ends, strict=True)
        for hands in smooth_hand_tracks(hands_by_frame[start:end])
    ]


def track_bidirectionally(detect_hands: Callable[[int], HandLandmarks], frame_count: int) -> list[HandLandmarks]:
    """Return the hands of each frame, by calling `detect_hands` forward and then backward from each new hand.

    The network can track a hand through frames in which it would not detect it.
    """
    hands_by_frame: list[HandLandmarks] = []
    for frame_index in progress.report_progress(range(frame_count), "Detecting hands"):
        should_detect = (
            frame_index % _DETECTION_INTERVAL == 0 or frame_index == frame_count - 1 or any(hands_by_frame[-2:])
        )
        hands_by_frame.append(detect_hands(frame_index) if should_detect else [])
    onset_indices = [
        index for index in range(1, frame_count) if len(hands_by_frame[index]) > len(hands_by_frame[index - 1])
    ]
    for onset_index in onset_indices:
        detect_hands(onset_index)
        for frame_index in range(onset_index - 1, max(onset_index - 1 - _MAX_BACKWARD_FRAME_COUNT, -1), -1):
            if len(hands := detect_hands(frame_index)) <= len(hands_by_frame[frame_index]):
                break
            hands_by_frame[frame_index] = hands
    return hands_by_frame


def smooth_hand_tracks(hands_by_frame: list[HandLandmarks]) -> list[HandLandmarks]:
    """Return one segment's `hands_by_frame` with short gaps interpolated and jitter smoothed.

    Tracks with fewer than three frames are discarded.
    """
    tracks: list[dict[int, np.ndarray]] = []
    active_tracks: list[dict[int, np.ndarray]] = []
    for frame_index, hands in enumerate(hands_by_frame):
        active_tracks = [
            track for track in active_tracks if frame_index - _get_last_frame_index(track) <= _MAX_GAP_LENGTH + 1
        ]
        for hand in hands:
            candidates = [
                (_compute_mean_distance(hand, track[_get_last_frame_index(track)]), track)
                for track in active_tracks
                if frame_index not in track
            ]
            distance, track = min(candidates, key=lambda pair: pair[0], default=(np.inf, {}))
            if distance > _MAX_DISPLACEMENT:
                tracks.append(track := {})
                active_tracks.append(track)
            track[frame_index] = hand

    smoothed_hands: list[HandLandmarks] = [[] for _ in hands_by_frame]
    for track in tracks:
        if len(track) >= min(3, len(hands_by_frame)):
            frame_indices, observed = np.arange(min(track), max(track) + 1), np.stack(list(track.values()))
            trajectory = np.apply_along_axis(partial(np.interp, frame_indices, [*track]), 0, observed)
            correction = (trajectory[:-2] + trajectory[2:] - 2 * trajectory[1:-1]) / 3
            trajectory[1:-1] += correction.clip(-_MAX_JITTER, _MAX_JITTER)
            for frame_index, hand in zip(frame_indices.tolist(), trajectory, strict=True):
                smoothed_hands[frame_index].append(hand)
    return smoothed_hands


def _get_last_frame_index(track: dict[int, np.ndarray]) -> int:
    return next(reversed(track))


def _compute_mean_distance(hand: np.ndarray, other: np.ndarray) -> float:
    return float(np.linalg.norm((hand - other)[:, :2], axis=1).mean())
