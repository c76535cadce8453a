"""Multi-face tracking through a plate. A tracklet ends wherever an identity switch is possible."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import combinations

import cv2
import numpy as np
import scipy.ndimage

from gswap_core import progress
from gswap_core.networks.landmarker import Landmarker, SquareRoi
from gswap_core.plate import Frame, Plate
from gswap_core.track.detection import (
    FaceDetection,
    compute_box_distance,
    compute_face_roi,
    detect_faces,
    detect_landmarks,
    is_inverted_duplicate,
    is_nested_detection,
)
from gswap_core.track.embedding import MATCH_THRESHOLD, FaceEmbedder, MeanEmbedding

# Interval in frames between detector runs. A new face is then tracked backward through the preceding frames.
DETECTION_INTERVAL = 6
# Two tracklets closer than this many face sizes are duplicates.
DUPLICATE_DISTANCE = 0.45
# An identity switch is possible between two tracklets closer than this many face sizes.
OVERLAP_DISTANCE = 1.1
_THUMBNAIL_SIZE = 160
_BLACK_THRESHOLD = 6
# A cut has a mean absolute difference of display values above the first threshold, and a correlation below the second.
_MIN_CUT_DIFFERENCE, _MAX_CUT_CORRELATION = 0.05, 0.6
# Below this correlation with the previous frame, a face patch may belong to a different person.
_MIN_FACE_CORRELATION = 0.75
# The networks give false positives on smooth blobs, whose contrast is about 0.002. A face has about 0.1, or 0.04 under
# heavy blur.
_MIN_CONTRAST = 0.01


@dataclass
class Tracklet:
    """The track of one face over consecutive frames."""

    landmarks: dict[int, np.ndarray]
    embedding: MeanEmbedding
    thumbnail: np.ndarray
    """The most frontal view of the face, as display RGB."""
    thumbnail_weight: float


@dataclass
class FaceTracks:
    """The tracklets, cuts and unmatched detections of a plate."""

    frame_numbers: range
    plate_size: tuple[int, int]
    tracklets: list[Tracklet] = field(default_factory=list)
    cuts: list[int] = field(default_factory=list)
    """Number of the first frame after each cut."""
    unmatched_detections: dict[int, list[SquareRoi]] = field(default_factory=dict)
    """Regions in which a face was detected but landmark detection failed, keyed by frame number."""


def track_faces(plate: Plate) -> FaceTracks:
    """Track every face in `plate`, and detect its cuts."""
    face_tracks = FaceTracks(plate.frame_numbers, (plate.width, plate.height))
    with Landmarker() as landmarker:
        tracker = _FaceTracker(landmarker, face_tracks)
        for frame in progress.report_progress(plate.read_frames(), "Detecting faces", len(plate.frame_numbers)):
            tracker.process_frame(frame)
    return face_tracks


class _FaceTracker:
    def __init__(self, landmarker: Landmarker, face_tracks: FaceTracks) -> None:
        self._landmarker, self._face_tracks, self._embed_face = landmarker, face_tracks, FaceEmbedder()
        self._active_tracklets: list[tuple[Tracklet, FaceDetection]] = []
        self._lost_regions: list[tuple[int, SquareRoi]] = []
        self._recent_frames: deque[Frame] = deque(maxlen=DETECTION_INTERVAL)
        self._previous_proxy: np.ndarray | None = None
        self._last_detection_frame = face_tracks.frame_numbers[0] - DETECTION_INTERVAL

    def process_frame(self, frame: Frame) -> None:
        frame_number = frame.frame_number
        proxy = cv2.resize(frame.make_proxy(128), (24, 24), interpolation=cv2.INTER_AREA)
        if is_cut := self._previous_proxy is not None and _is_cut(self._previous_proxy, proxy):
            self._face_tracks.cuts.append(frame_number)
            if self._last_detection_frame < frame_number - 1:
                self._detect_new_faces(self._recent_frames.pop())
            self._active_tracklets, self._lost_regions = [], []
            self._recent_frames.clear()
        self._previous_proxy = proxy

        previous_active_count = len(self._active_tracklets)
        self._extend_tracklets(frame)
        self._lost_regions = [
            (lost_frame_number, region)
            for lost_frame_number, region in self._lost_regions
            if frame_number - lost_frame_number <= DETECTION_INTERVAL
        ]
        for _, region in self._lost_regions:
            self._start_tracklet(frame, region)
        is_detection_due = (
            frame_number - self._last_detection_frame >= DETECTION_INTERVAL
            or frame_number == self._face_tracks.frame_numbers[-1]
        )
        if is_cut or is_detection_due or len(self._active_tracklets) < previous_active_count:
            self._detect_new_faces(frame)
        self._recent_frames.append(frame)

    def _extend_tracklets(self, frame: Frame) -> None:
        """Extend each active tracklet into `frame`, or terminate it."""
        matches = []
        for tracklet, previous in self._active_tracklets:
            region = compute_face_roi(previous.landmarks)
            if current := detect_landmarks(self._landmarker, frame, region):
                matches.append((tracklet, previous, current))
            else:
                self._lost_regions.append((frame.frame_number, region))

        nearest_distances = [np.inf] * len(matches)
        regions = [compute_face_roi(current.landmarks) for *_, current in matches]
        for (i, first), (j, second) in combinations(enumerate(regions), 2):
            distance = compute_box_distance(first, second)
            nearest_distances[i] = min(nearest_distances[i], distance)
            nearest_distances[j] = min(nearest_distances[j], distance)
        self._active_tracklets = []
        for (tracklet, previous, current), nearest_distance in zip(matches, nearest_distances, strict=True):
            is_ambiguous = nearest_distance < OVERLAP_DISTANCE or _has_appearance_changed(previous, current)
            if nearest_distance > DUPLICATE_DISTANCE and self._verify_and_update_embedding(
                tracklet, current, frame.frame_number, is_ambiguous
            ):
                tracklet.landmarks[frame.frame_number] = current.landmarks
                self._active_tracklets.append((tracklet, current))
            else:
                self._lost_regions.append((frame.frame_number, compute_face_roi(current.landmarks)))

    def _verify_and_update_embedding(
        self, tracklet: Tracklet, detection: FaceDetection, frame_number: int, is_ambiguous: bool
    ) -> bool:
        """Return whether `detection` matches the identity of `tracklet`, and update its embedding and thumbnail if so.

        The embedding is computed if `is_ambiguous`, and otherwise only every `DETECTION_INTERVAL` frames.
        """
        if not is_ambiguous and frame_number % DETECTION_INTERVAL:
            return True
        embedding = self._embed_face(detection)
        # Embeddings of profile views, which have a low weight, are unreliable.
        should_verify = is_ambiguous or embedding.weight > 0.5
        if should_verify and embedding.compute_distance(tracklet.embedding) > MATCH_THRESHOLD:
            return False
        tracklet.embedding += embedding
        if embedding.weight > tracklet.thumbnail_weight:
            tracklet.thumbnail, tracklet.thumbnail_weight = _make_thumbnail(detection), embedding.weight
        return True

    def _detect_new_faces(self, frame: Frame) -> None:
        self._last_detection_frame = frame.frame_number
        plate_width = self._face_tracks.plate_size[0]
        for region in detect_faces(self._landmarker, frame, plate_width, exhaustive=not self._active_tracklets):
            if not self._is_region_tracked(frame.frame_number, region) and not self._start_tracklet(frame, region):
                self._face_tracks.unmatched_detections.setdefault(frame.frame_number, []).append(region)

    def _start_tracklet(self, frame: Frame, region: SquareRoi) -> bool:
        """Start a tracklet on the face in `region` unless it is tracked. Return False if landmark detection fails."""
        if self._is_region_tracked(frame.frame_number, region):
            return True
        if not (initial_detection := detect_landmarks(self._landmarker, frame, region)):
            return False
        # Detect again in a crop centered on the initial landmarks, for consistency with all later frames.
        if not (detection := detect_landmarks(self._landmarker, frame, compute_face_roi(initial_detection.landmarks))):
            return False
        region = compute_face_roi(detection.landmarks)
        if _measure_contrast(detection) > _MIN_CONTRAST and not self._is_region_tracked(frame.frame_number, region):
            embedding = self._embed_face(detection)
            tracklet = Tracklet(
                {frame.frame_number: detection.landmarks}, embedding, _make_thumbnail(detection), embedding.weight
            )
            self._extend_tracklet_backward(tracklet, detection, reversed(self._recent_frames))
            self._face_tracks.tracklets.append(tracklet)
            self._active_tracklets.append((tracklet, detection))
        return True

    def _extend_tracklet_backward(
        self, tracklet: Tracklet, later_detection: FaceDetection, frames: Iterable[Frame]
    ) -> None:
        for frame in frames:
            detection = detect_landmarks(self._landmarker, frame, compute_face_roi(later_detection.landmarks))
            if not detection:
                return
            region = compute_face_roi(detection.landmarks)
            if self._is_region_tracked(frame.frame_number, region):
                return
            is_ambiguous = self._is_region_tracked(frame.frame_number, region, OVERLAP_DISTANCE)
            is_ambiguous |= _has_appearance_changed(later_detection, detection)
            if not self._verify_and_update_embedding(tracklet, detection, frame.frame_number, is_ambiguous):
                return
            tracklet.landmarks[frame.frame_number], later_detection = detection.landmarks, detection

    def _is_region_tracked(
        self, frame_number: int, region: SquareRoi, max_distance: float = DUPLICATE_DISTANCE
    ) -> bool:
        tracked_regions = (
            compute_face_roi(tracklet.landmarks[frame_number])
            for tracklet in self._face_tracks.tracklets
            if frame_number in tracklet.landmarks
        )
        return any(
            compute_box_distance(region, other) < max_distance
            or is_inverted_duplicate(region, other)
            or is_nested_detection(region, other)
            for other in tracked_regions
        )


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    a, b = (image - image.mean((0, 1)) for image in (first, second))
    return float((a * b).sum() / (np.sqrt((a * a).sum() * (b * b).sum()) + 1e-6))


def _has_appearance_changed(first: FaceDetection, second: FaceDetection) -> bool:
    return _compute_correlation(_extract_aligned_patch(first), _extract_aligned_patch(second)) < _MIN_FACE_CORRELATION


def _is_cut(previous: np.ndarray, current: np.ndarray) -> bool:
    # Exclude letterbox bars, which would raise the correlation between any two images.
    non_black_mask = np.maximum(previous, current).max(2) > _BLACK_THRESHOLD
    for axis in (0, 1):
        content_mask = scipy.ndimage.binary_erosion(non_black_mask.any(1 - axis))
        previous, current = previous.compress(content_mask, axis), current.compress(content_mask, axis)
    is_changed = previous.size > 0 and cv2.absdiff(previous, current).mean() > 255 * _MIN_CUT_DIFFERENCE
    return bool(is_changed) and _compute_correlation(previous, current) < _MAX_CUT_CORRELATION


def _crop_upright_face(detection: FaceDetection, scale: float, size: int) -> np.ndarray:
    """Return the central `scale` fraction of the face region, rotated upright and resampled to `size` pixels."""
    region = compute_face_roi(detection.crop_landmarks)
    matrix = cv2.getRotationMatrix2D((region.x, region.y), np.degrees(region.roll), size / (scale * region.side))
    matrix[:, 2] = matrix[:, 2] + (size / 2 - region.x, size / 2 - region.y)
    return cv2.warpAffine(detection.crop, matrix, (size, size), borderMode=cv2.BORDER_REPLICATE)


def _extract_aligned_patch(detection: FaceDetection) -> np.ndarray:
    return cv2.resize(_crop_upright_face(detection, 0.5, 96), (24, 24), interpolation=cv2.INTER_AREA)


def _measure_contrast(detection: FaceDetection) -> float:
    """Return the contrast at the spatial scale of the eyes and mouth, as a fraction of the mean brightness."""
    gray = _extract_aligned_patch(detection).mean(2)
    return float((gray - cv2.GaussianBlur(gray, (0, 0), 1.5))[3:-3, 3:-3].std() / (gray.mean() + 1))


def _make_thumbnail(detection: FaceDetection) -> np.ndarray:
    supersampled = _crop_upright_face(detection, 1.1, 2 * _THUMBNAIL_SIZE)
    return cv2.resize(supersampled, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
