"""Clustering of tracklets by identity, and selection of the performer's cluster."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from pathlib import Path

import numpy as np

from gswap_core.errors import UserError
from gswap_core.messages import format_message
from gswap_core.track.detection import compute_face_roi, compute_landmark_box_distance
from gswap_core.track.embedding import MATCH_THRESHOLD, STRICT_MATCH_THRESHOLD, MeanEmbedding
from gswap_core.track.face_tracker import DETECTION_INTERVAL, OVERLAP_DISTANCE, FaceTracks, Tracklet
from gswap_core.utils.frame_range import format_frame_ranges

# A cluster is selectable only if its frame count reaches this value or half that of the longest cluster.
_MIN_FRAME_COUNT = 8
# Minimum margin in embedding distance between a reference photo's best match and any person who shares a frame with
# that match.
_PHOTO_MATCH_MARGIN = 0.06


@dataclass(eq=False)
class Person:
    """A cluster of tracklets with the same identity."""

    tracklets: list[Tracklet]
    """The cluster's tracklets. No two of them share a frame."""

    @cached_property
    def landmarks(self) -> dict[int, np.ndarray]:
        """The landmarks of all tracklets, keyed by frame number in ascending order."""
        return dict(sorted(item for tracklet in self.tracklets for item in tracklet.landmarks.items()))

    @cached_property
    def embedding(self) -> MeanEmbedding:
        return sum((tracklet.embedding for tracklet in self.tracklets[1:]), self.tracklets[0].embedding)

    @property
    def thumbnail(self) -> np.ndarray:
        """The thumbnail of the tracklet with the most frontal view. Short tracklets are down-weighted."""
        best_tracklet = max(
            self.tracklets, key=lambda tracklet: tracklet.thumbnail_weight * min(len(tracklet.landmarks), 12)
        )
        return best_tracklet.thumbnail

    def overlaps_in_time(self, other: Person) -> bool:
        return not self.landmarks.keys().isdisjoint(other.landmarks)


@dataclass(frozen=True)
class FaceClusters:
    """All people detected in a plate."""

    path: Path
    """Path of the plate, for error messages."""
    face_tracks: FaceTracks
    people: list[Person]
    """Selectable clusters, sorted by first frame and then from left to right. Face numbers are 1-based indices."""
    short_tracks: list[Person] = field(default_factory=list)
    """Clusters with too few frames to be selectable."""

    def describe_person(self, face_number: int) -> str:
        """Return a description of the frame ranges and the initial position of the person `face_number`."""
        landmarks = self.people[face_number - 1].landmarks
        region = compute_face_roi(next(iter(landmarks.values())))
        frame_ranges = format_frame_ranges(list(landmarks)).split(", ")
        if len(frame_ranges) > 4:
            frame_ranges = [*frame_ranges[:2], "...", frame_ranges[-1]]
        relative_x = region.x / self.face_tracks.plate_size[0]
        return f"frames {', '.join(frame_ranges)}; starts at x = {relative_x:.0%} of the image width"

    def select_performer(self, face_numbers: Sequence[int]) -> Person:
        """Return the clusters `face_numbers` merged into one, or the only person if `face_numbers` is empty."""
        if not face_numbers and len(self.people) > 1:
            raise self._make_selection_error(f"{self.path}: ")
        if invalid_numbers := [face_number for face_number in face_numbers if not 1 <= face_number <= len(self.people)]:
            raise self._make_selection_error(f"{self.path}: there is no face {invalid_numbers[0]}; ")
        unique_numbers = sorted(set(face_numbers)) or [1]
        for first, second in combinations(unique_numbers, 2):
            if self.people[first - 1].overlaps_in_time(self.people[second - 1]):
                raise UserError(
                    f"{self.path}: faces {first} and {second} appear in the same frame, so they are different people"
                )
        selected_people = [self.people[face_number - 1] for face_number in unique_numbers]
        return Person([tracklet for person in selected_people for tracklet in person.tracklets])

    def identify_person(self, embedding: MeanEmbedding, photo_path: Path) -> int:
        """Return the face number of the person who matches `embedding`, the embedding of the photo at `photo_path`."""
        distances = [person.embedding.compute_distance(embedding) for person in self.people]
        best_index, *other_indices = np.argsort(distances).tolist()
        if distances[best_index] > MATCH_THRESHOLD:
            raise self._make_selection_error(f"{photo_path}: no face in {self.path.name} matches this photo; ")
        for other_index in other_indices:
            is_concurrent = self.people[other_index].overlaps_in_time(self.people[best_index])
            threshold = distances[best_index] + _PHOTO_MATCH_MARGIN if is_concurrent else MATCH_THRESHOLD
            if distances[other_index] < threshold:
                raise self._make_selection_error(
                    f"{photo_path}: faces {best_index + 1} and {other_index + 1} both match this photo; "
                )
        return best_index + 1

    def _make_selection_error(self, prefix: str) -> UserError:
        """Return an error whose message is `prefix` followed by a list of the selectable faces."""
        descriptions = [
            f"{face_number} ({self.describe_person(face_number)})"
            for face_number in range(1, min(len(self.people), 5) + 1)
        ]
        face_list = ", ".join(descriptions) + (" and more" if len(self.people) > len(descriptions) else "")
        template = "{}choose with {face} among the {} found: {}. {list_faces()} shows them"
        return UserError(format_message(template, prefix, len(self.people), face_list))


def cluster_tracklets(path: Path, face_tracks: FaceTracks) -> FaceClusters:
    """Cluster the tracklets of `face_tracks` by identity. Raise `UserError` if there are none."""
    if not face_tracks.tracklets:
        frame_numbers = face_tracks.frame_numbers
        raise UserError(f"{path}: no face was found in frames {frame_numbers[0]}-{frame_numbers[-1]}")
    clusters = _merge_similar_clusters([Person([tracklet]) for tracklet in face_tracks.tracklets], face_tracks)
    clusters = _merge_gap_tracklets(clusters, face_tracks)
    min_frame_count = min(_MIN_FRAME_COUNT, max(len(cluster.landmarks) for cluster in clusters) / 2)
    clusters.sort(
        key=lambda cluster: next(
            (frame_number, landmarks[:, 0].mean()) for frame_number, landmarks in cluster.landmarks.items()
        )
    )
    people = [cluster for cluster in clusters if len(cluster.landmarks) >= min_frame_count]
    return FaceClusters(path, face_tracks, people, [cluster for cluster in clusters if cluster not in people])


def _is_continuation(first: Tracklet, second: Tracklet, face_tracks: FaceTracks) -> bool:
    """Return whether `second` starts near the position and frame at which `first` ends, with no cut between them."""
    end, start = max(first.landmarks), min(second.landmarks)
    if not 0 < start - end <= 2 * DETECTION_INTERVAL or any(end < cut <= start for cut in face_tracks.cuts):
        return False
    return compute_landmark_box_distance(first.landmarks[end], second.landmarks[start]) < OVERLAP_DISTANCE


def _merge_similar_clusters(clusters: list[Person], face_tracks: FaceTracks) -> list[Person]:
    """Merge `clusters` agglomeratively by embedding distance, the most similar pair first.

    Clusters that share a frame are never merged. A pair with spatiotemporal continuity uses the looser threshold.
    """

    def compute_merge_cost(first: Person, second: Person) -> float:
        distance = first.embedding.compute_distance(second.embedding)
        if distance > MATCH_THRESHOLD or first.overlaps_in_time(second):
            return np.inf
        pairs = ((a, b) for a in first.tracklets for b in second.tracklets)
        is_continuous = any(
            _is_continuation(a, b, face_tracks) or _is_continuation(b, a, face_tracks) for a, b in pairs
        )
        return distance - (MATCH_THRESHOLD if is_continuous else STRICT_MATCH_THRESHOLD)

    merge_costs = {pair: cost for pair in combinations(clusters, 2) if (cost := compute_merge_cost(*pair)) < 0}
    while merge_costs:
        first, second = min(merge_costs, key=merge_costs.__getitem__)
        merged = Person(first.tracklets + second.tracklets)
        clusters = [cluster for cluster in clusters if cluster not in (first, second)]
        merge_costs = {pair: cost for pair, cost in merge_costs.items() if first not in pair and second not in pair}
        merge_costs |= {
            (cluster, merged): cost for cluster in clusters if (cost := compute_merge_cost(cluster, merged)) < 0
        }
        clusters.append(merged)
    return clusters


def _merge_gap_tracklets(clusters: list[Person], face_tracks: FaceTracks) -> list[Person]:
    """Merge each short single-tracklet cluster into the cluster whose temporal gap it fills.

    Blur or an occluding hand corrupts the embedding, so such a tracklet is assigned by continuity alone.
    """
    for short_track in sorted(clusters, key=lambda cluster: len(cluster.landmarks)):
        if (
            short_track not in clusters
            or len(short_track.tracklets) > 1
            or len(short_track.landmarks) > 2 * DETECTION_INTERVAL
        ):
            continue
        (tracklet,) = short_track.tracklets
        predecessors = {
            cluster
            for cluster in clusters
            if any(_is_continuation(other, tracklet, face_tracks) for other in cluster.tracklets)
        }
        successors = {
            cluster
            for cluster in clusters
            if any(_is_continuation(tracklet, other, face_tracks) for other in cluster.tracklets)
        }
        merge_targets = [
            cluster for cluster in predecessors | successors if len(cluster.landmarks) > 2 * DETECTION_INTERVAL
        ]
        if (
            len(merge_targets) == 1
            and (merge_target := merge_targets[0]) in predecessors & successors
            and not merge_target.overlaps_in_time(short_track)
        ):
            clusters = [cluster for cluster in clusters if cluster not in (merge_target, short_track)]
            clusters.append(Person([*merge_target.tracklets, tracklet]))
    return clusters
