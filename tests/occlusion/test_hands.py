from itertools import islice

import av
import cv2
import numpy as np
import pytest

from gswap_core.networks.hands import open_hand_tracker
from gswap_core.occlusion import detector
from gswap_core.occlusion.analysis_image import ANALYSIS_SIZE
from gswap_core.occlusion.hand_tracks import compute_hand_scale, smooth_hand_tracks, track_bidirectionally
from gswap_core.track.tracks import HeadCrops

from .occluders import score_mattes


def make_open_hand(x=0.0):
    """Return the landmarks of an upright open hand, offset by `x`, with its fingers over the lower face."""
    fingers = [
        [(x + 128 + offset_x * (1 + 0.2 * k), 185 - 19 * k, 0) for k in range(4)] for offset_x in (-21, -7, 7, 21)
    ]
    thumb = [(x + 110 - 12 * k, 232 - 14 * k, 0) for k in range(4)]
    return np.array([(x + 128, 245, 0), *thumb, *(joint for finger in fingers for joint in finger)], np.float32)


def test_hand_is_tracked_backward_from_first_detection():
    tracker_state = {"frame_index": -9, "is_tracking": False}

    def detect_hands(frame_index):
        """Detect the hand only in frame 9, and track it between adjacent frames from 4 to 11."""
        is_adjacent = abs(frame_index - tracker_state["frame_index"]) == 1
        is_tracked = tracker_state["is_tracking"] and is_adjacent and 4 <= frame_index <= 11
        tracker_state.update(is_tracking=frame_index == 9 or is_tracked, frame_index=frame_index)
        return [make_open_hand()] * tracker_state["is_tracking"]

    hands_by_frame = track_bidirectionally(detect_hands, 20)
    assert [frame_index for frame_index, hands in enumerate(hands_by_frame) if hands] == list(range(4, 12))


def test_smoothing_interpolates_gaps_and_discards_short_tracks():
    hands_by_frame = [
        [make_open_hand(5.0 * frame_index)] if frame_index in (0, 1, 2, 6, 7, 15) else [] for frame_index in range(17)
    ]
    hands_by_frame[1].insert(0, make_open_hand(-90))
    smoothed_hands = smooth_hand_tracks(hands_by_frame)
    assert [len(hands) for hands in smoothed_hands] == [1] * 8 + [0] * 9
    np.testing.assert_allclose(
        [hands[0] for hands in smoothed_hands[:8]], [make_open_hand(5.0 * frame_index) for frame_index in range(8)]
    )


@pytest.mark.parametrize("is_in_front", [True, False])
def test_skin_colored_hand_is_held_out_only_in_front_of_face(unoccluded, monkeypatch, is_in_front):
    """Offset the landmarks by two pixels, to simulate the network's localization error."""
    crops = np.array(unoccluded.head_crops.crops)
    expected_masks = np.zeros_like(unoccluded.face_masks)
    hand = make_open_hand()
    hand_mask = np.zeros((ANALYSIS_SIZE, ANALYSIS_SIZE), np.uint8)
    for finger in hand[1:, :2].reshape(5, 4, 2).astype(np.int32):
        cv2.polylines(hand_mask, [np.vstack([(128, 245), finger])], False, 1, 10)
    expected_masks[3:] = is_in_front and hand_mask > 0
    crops[expected_masks, :3] = 1.15 * np.median(crops[unoccluded.face_masks, :3], 0)
    monkeypatch.setattr(detector, "track_hands", lambda _: [[]] * 3 + [[make_open_hand(2)]] * 7)
    head_crops = HeadCrops(unoccluded.head_crops.landmark_track, crops)
    mattes = np.stack(list(detector.detect_occluders(unoccluded.head, head_crops, unoccluded.track)))
    recall, false_positive_rate = score_mattes(mattes, expected_masks, unoccluded.face_masks)
    assert not is_in_front or recall > 0.97
    assert false_positive_rate < 0.02


def test_network_detects_real_hand_over_face(shared_directory):
    with av.open(shared_directory / "clips" / "hand_over_face.mp4") as container:
        images = [
            frame.to_ndarray(format="rgb24")[:, 230:590] for frame in islice(container.decode(video=0), 0, 181, 90)
        ]
    with open_hand_tracker() as track_landmarks:
        hands_before, _, hands_during = (track_landmarks(np.ascontiguousarray(image)) for image in images)
    assert not hands_before
    # The face is about 215 pixels high in this clip, and 116 pixels high in a head crop.
    assert compute_hand_scale(hands_during[0] * 116 / 215) == pytest.approx(1, abs=0.35)
