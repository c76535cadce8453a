"""Gaps in the performer's track: interpolation of short ones, and detection of untracked appearances."""

from __future__ import annotations

from bisect import bisect_right
from itertools import pairwise

import numpy as np

from gswap_core.track.clustering import FaceClusters, Person
from gswap_core.track.detection import compute_box_distance, compute_face_box, compute_landmark_box_distance
from gswap_core.track.face_tracker import DETECTION_INTERVAL, OVERLAP_DISTANCE, FaceTracks

MAX_INTERPOLATED_GAP = 5
# Above this embedding distance, a face is classified as a different identity.
_MISMATCH_THRESHOLD = 0.7


def interpolate_gaps(clusters: FaceClusters, performer: Person) -> dict[int, np.ndarray]:
    """Return linearly interpolated landmarks for the short gaps in the track of `performer`, by frame number.

    A gap is not interpolated if it spans a cut or if another face is nearby.
    """
    tracked_landmarks, other_people = performer.landmarks, _list_other_people(clusters, performer)
    interpolated_landmarks: dict[int, np.ndarray] = {}
    for end, start in pairwise(tracked_landmarks):
        if not 1 < start - end <= MAX_INTERPOLATED_GAP + 1 or start not in _get_scene_range(clusters.face_tracks, end):
            continue
        end_landmarks, start_landmarks = tracked_landmarks[end], tracked_landmarks[start]
        gap_landmarks = {
            frame_number: end_landmarks + (start_landmarks - end_landmarks) * ((frame_number - end) / (start - end))
            for frame_number in range(end + 1, start)
        }
        has_nearby_face = any(
            compute_landmark_box_distance(landmarks, other.landmarks[nearby_frame]) < OVERLAP_DISTANCE
            for frame_number, landmarks in gap_landmarks.items()
            for other in other_people
            for nearby_frame in range(frame_number - DETECTION_INTERVAL, frame_number + DETECTION_INTERVAL + 1)
            if nearby_frame in other.landmarks
        )
        if not has_nearby_face and compute_landmark_box_distance(end_landmarks, start_landmarks) < OVERLAP_DISTANCE:
            interpolated_landmarks |= gap_landmarks
    return interpolated_landmarks


def find_untracked_frames(
    clusters: FaceClusters, performer: Person, tracked_landmarks: dict[int, np.ndarray]
) -> list[int]:
    """Return the numbers of the untracked frames in which `performer` may be visible, including ambiguous frames."""
    face_tracks, untracked_frames = clusters.face_tracks, set[int]()
    # A face that is lost between two cuts is assumed to remain visible, unless its trajectory exits the image.
    for frame_number in tracked_landmarks:
        for direction in (-1, 1):
            if frame_number + direction not in tracked_landmarks:
                untracked_frames.update(
                    _find_frames_until_exit(face_tracks, tracked_landmarks, frame_number, direction)
                )
    for short_track in clusters.short_tracks:
        embedding_distance = short_track.embedding.compute_distance(performer.embedding)
        if embedding_distance < _MISMATCH_THRESHOLD and not short_track.overlaps_in_time(performer):
            untracked_frames.update(short_track.landmarks)
    # A face with two detections but no landmarks may be the performer's, unless another person is untracked there.
    other_people, unmatched_detections = _list_other_people(clusters, performer), face_tracks.unmatched_detections
    for frame_number, regions in unmatched_detections.items():
        scene = _get_scene_range(face_tracks, frame_number)
        nearby_frames = [
            n
            for n in range(frame_number - 2 * DETECTION_INTERVAL, frame_number + 2 * DETECTION_INTERVAL + 1)
            if n in scene
        ]
        nearby_detections = [
            region for n in nearby_frames if n != frame_number for region in unmatched_detections.get(n, [])
        ]
        repeated_detection_count = sum(
            any(compute_box_distance(region, other) < OVERLAP_DISTANCE for other in nearby_detections)
            for region in regions
        )
        lost_person_count = sum(
            frame_number not in other.landmarks and not other.landmarks.keys().isdisjoint(scene)
            for other in other_people
        )
        if repeated_detection_count > lost_person_count:
            untracked_frames.update(n for n in nearby_frames if abs(n - frame_number) < DETECTION_INTERVAL)
    return sorted(untracked_frames - tracked_landmarks.keys())


def _list_other_people(clusters: FaceClusters, performer: Person) -> list[Person]:
    performer_tracklet_ids = {id(tracklet) for tracklet in performer.tracklets}
    return [
        person
        for person in clusters.people + clusters.short_tracks
        if id(person.tracklets[0]) not in performer_tracklet_ids
    ]


def _get_scene_range(face_tracks: FaceTracks, frame_number: int) -> range:
    """Return the range of frame numbers between the cuts before and after `frame_number`."""
    boundaries = [face_tracks.frame_numbers.start, *face_tracks.cuts, face_tracks.frame_numbers.stop]
    index = bisect_right(boundaries, frame_number)
    return range(boundaries[index - 1], boundaries[index])


def _find_frames_until_exit(
    face_tracks: FaceTracks, tracked_landmarks: dict[int, np.ndarray], last_frame: int, direction: int
) -> list[int]:
    """Return the frame numbers that follow `last_frame` until the face is tracked again or exits the image.

    `direction` is 1 to search forward in time and -1 to search backward.
    """
    scene, face_box = _get_scene_range(face_tracks, last_frame), compute_face_box(tracked_landmarks[last_frame], 1)
    lookback = next(
        k
        for k in range(DETECTION_INTERVAL, -1, -1)
        if last_frame - k * direction in tracked_landmarks and last_frame - k * direction in scene
    )
    earlier_box = compute_face_box(tracked_landmarks[last_frame - lookback * direction], 1)
    center, plate_size = np.array([face_box.x, face_box.y]), np.array(face_tracks.plate_size)
    velocity = (center - (earlier_box.x, earlier_box.y)) / max(lookback, 1)
    is_at_edge = np.minimum(center, plate_size - center).min() < face_box.side
    frame_numbers = []
    for frame_number in range(last_frame + direction, scene.stop if direction > 0 else scene.start - 1, direction):
        center = center + velocity * is_at_edge
        if frame_number in tracked_landmarks or np.minimum(center, plate_size - center).min() < -face_box.side / 2:
            break
        frame_numbers.append(frame_number)
    return frame_numbers
