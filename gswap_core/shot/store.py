"""Storage of a shot's step results, with cache invalidation and atomic writes."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from gswap_core.avatar.data import Avatar
from gswap_core.errors import UserError
from gswap_core.head.model import HeadModel
from gswap_core.messages import Reference, format_message
from gswap_core.plate import Holdout, Plate, open_plate
from gswap_core.plate.sequence_pattern import has_matching_file
from gswap_core.shot import locks, validation
from gswap_core.shot.frame_arrays import open_frame_array, write_frame_array
from gswap_core.shot.input_files import compute_plate_stat_hash, find_plate, get_candidate_paths, make_input_entry
from gswap_core.shot.layout import HOLDOUT_FILE, PREVIEW_FILE, REPORT_FILE, RESERVED_FILES
from gswap_core.shot.manifest import Manifest, PlateEntry, hash_inputs, read_manifest, write_manifest
from gswap_core.shot.schema import MANIFEST_FILE, STEP_FILES, Step
from gswap_core.track.tracks import HeadCrops, HeadTrack, LandmarkTrack
from gswap_core.utils.atomic_write import TEMPORARY_PREFIX, write_atomically
from gswap_core.utils.serialization import load_record, save_record

_COMMAND_BY_STEP: dict[Step, str] = {
    "footage": "track_shot",
    "track": "track_shot",
    "avatar": "train_avatar",
    "swapped": "transfer_identity",
}


@contextmanager
def open_shot(directory: str | Path, create: bool = False, read_only: bool = False) -> Iterator[Shot]:
    """Open the shot in `directory` and lock it for the duration of the block. Only `read_only` jobs can share a shot.

    A read-only job may still write output files and report sections. A newly created shot is removed if no manifest was
    saved.
    """
    directory = Path(directory)
    if not (directory / MANIFEST_FILE).is_file():
        if not create:
            raise UserError(f"{directory}: not a shot directory (it has no {MANIFEST_FILE})")
        if directory.exists() and not directory.is_dir():
            raise UserError(f"{directory}: is a file; a shot must be a directory")
        if conflicting_names := [name for name in RESERVED_FILES if (directory / name).exists()]:
            raise UserError(f"{directory}: not a shot directory, and its {conflicting_names[0]} would be overwritten")
    created_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    (directory / locks.LOCK_DIRECTORY).mkdir(parents=True, exist_ok=True)
    try:
        with locks.acquire_lock(directory, "reader" if read_only else "writer"):
            if not read_only:
                for temporary_path in directory.glob(f"{TEMPORARY_PREFIX}{'[0-9a-f]' * 12}.*"):
                    temporary_path.unlink()
            manifest = read_manifest(directory / MANIFEST_FILE) if (directory / MANIFEST_FILE).is_file() else Manifest()
            yield Shot(directory, manifest, read_only)
    finally:
        if not (directory / MANIFEST_FILE).exists():
            with suppress(OSError):
                locks.remove_lock_directory(directory)
                for created_directory in created_directories:
                    created_directory.rmdir()


class Shot:
    """An open shot directory. Changes to `manifest` are written by `save_manifest` or when the next step is saved."""

    def __init__(self, directory: Path, manifest: Manifest, read_only: bool = False) -> None:
        self.directory = directory
        self.manifest = manifest
        self._read_only = read_only
        self._head: HeadModel | None = None

    @property
    def preview_path(self) -> Path:
        return self.directory / PREVIEW_FILE

    def is_up_to_date(self, step: Step, cache_key: str | None = None) -> bool:
        """Return whether `step` is complete and, if `cache_key` is given, was computed with that key."""
        is_complete = step in self.manifest.steps and all(
            (self.directory / name).is_file() for name in STEP_FILES[step]
        )
        return is_complete and cache_key in (None, self.manifest.steps[step])

    def get_cache_key(self, step: Step) -> str:
        """Return the cache key of `step`. Raise UserError if the manifest does not list the step."""
        if step not in self.manifest.steps:
            raise UserError(
                format_message(
                    "{}: run {} on this shot first", self.directory, Reference("command", _COMMAND_BY_STEP[step])
                )
            )
        return self.manifest.steps[step]

    def get_training_input_key(self) -> str:
        """Return the cache key of the last step before `avatar`: `occluders` if it is complete, otherwise `track`."""
        return self.get_cache_key("occluders" if self.is_up_to_date("occluders") else "track")

    def plate(self, frames: tuple[int, int] | None = None) -> Plate:
        """Open the tracked frame range of the plate, or its inclusive subrange `frames`."""
        entry = self.manifest.plate
        if entry is None:
            raise UserError(f"{self.directory}: this shot has no plate")
        plate = find_plate(self.directory, entry)
        if frames and not entry.frames[0] <= frames[0] <= frames[1] <= entry.frames[1]:
            requested_range, tracked_range = ("-".join(map(str, bounds)) for bounds in (frames, entry.frames))
            raise UserError(f"{self.directory}: frames {requested_range} are not within the shot's {tracked_range}")
        return open_plate(plate.path, frames, entry.colorspace) if frames else plate

    def set_plate(self, plate: Plate, fingerprint: str) -> None:
        self.manifest.plate = PlateEntry(
            **make_input_entry(self.directory, plate.path, fingerprint).model_dump(),
            frames=(plate.frame_numbers[0], plate.frame_numbers[-1]),
            rate=plate.frame_rate.as_integer_ratio(),
            width=plate.width,
            height=plate.height,
            is_movie=plate.is_video,
            colorspace=plate.color_space_override,
            stamp=compute_plate_stat_hash(plate),
        )

    def find_holdout_path(self) -> Path | None:
        """Return the current path of the roto, or None if the shot has no roto."""
        if self.manifest.holdout is None:
            return None
        primary_path, fallback_path = get_candidate_paths(self.directory, self.manifest.holdout)
        return primary_path if has_matching_file(primary_path) else fallback_path

    def set_holdout(self, holdout: Holdout | None, compute_crops: Callable[[], np.ndarray]) -> None:
        """Set or clear the shot's roto, and invalidate the avatar if the roto changed.

        `compute_crops` returns the roto mask of each head crop. It is called only if those masks are not stored yet.
        """
        old_entry = self.manifest.holdout
        new_entry = make_input_entry(self.directory, holdout.path, holdout.compute_fingerprint()) if holdout else None
        if (old_entry and old_entry.fingerprint) != (new_entry and new_entry.fingerprint) or (
            new_entry and not (self.directory / HOLDOUT_FILE).is_file()
        ):
            self.manifest.holdout = None
            if new_entry:
                with write_atomically(self.directory / HOLDOUT_FILE) as temporary_path:
                    np.save(temporary_path, compute_crops())
                    self._invalidate_from("avatar")
            else:
                self._invalidate_from("avatar")
        self.manifest.holdout = new_entry
        self.save_manifest()

    def footage(self) -> HeadCrops:
        """Load the head crops with their landmarks, and with the roto and occluder mattes if present."""
        landmarks_path, crops_path = self._get_step_paths("footage")
        landmark_track = load_record(landmarks_path, LandmarkTrack)
        validation.validate_landmark_track(landmarks_path, landmark_track)
        crops = open_frame_array(crops_path, len(landmark_track.frame_numbers), 4)
        roto = open_frame_array(self.directory / HOLDOUT_FILE, len(crops), 3) if self.manifest.holdout else None
        occluders = (
            open_frame_array(self._get_step_paths("occluders")[0], len(crops), 3)
            if "occluders" in self.manifest.steps
            else None
        )
        return HeadCrops(landmark_track, crops, roto, occluders)

    def head(self) -> HeadModel:
        """Return the shot's head model, which is loaded once and cached."""
        if self._head is None:
            head = load_record(path := self._get_step_paths("track")[0], HeadModel)
            validation.validate_head(path, head)
            self._head = head
        return self._head

    def track(self) -> HeadTrack:
        """Load the tracked camera, shape and performance."""
        track = load_record(path := self._get_step_paths("track")[1], HeadTrack)
        validation.validate_track(path, track, self.head())
        return track

    def avatar(self) -> Avatar:
        """Load the performer's avatar, before identity transfer."""
        return self._load_avatar("avatar")

    def swapped(self) -> Avatar:
        """Load the avatar that has the source's identity."""
        return self._load_avatar("swapped")

    def find_source_photos(self) -> list[Path]:
        """Return the paths of the swapped avatar's source photos. Raise UserError if one is missing or modified."""
        if not self.manifest.sources:
            raise UserError(format_message("{}: the source photos are not recorded; set {sources}", self.directory))
        photo_paths = []
        for entry in self.manifest.sources:
            matching_paths = [
                path
                for path in get_candidate_paths(self.directory, entry)
                if path.is_file() and hash_inputs(path) == entry.fingerprint
            ]
            if not matching_paths:
                raise UserError(
                    format_message("{}: the source photo has moved or changed; set {sources}", entry.absolute_path)
                )
            photo_paths.append(matching_paths[0])
        return photo_paths

    def set_sources(self, photo_paths: Sequence[Path]) -> None:
        self.manifest.sources = [
            make_input_entry(self.directory, photo_path, hash_inputs(photo_path)) for photo_path in photo_paths
        ]

    def save_footage(
        self, cache_key: str, landmark_track: LandmarkTrack, size: int, crops: Iterable[np.ndarray]
    ) -> None:
        with write_atomically(self.directory / STEP_FILES["footage"][1]) as temporary_path:
            write_frame_array(temporary_path, "<f2", (len(landmark_track.frame_numbers), size, size, 4), crops)
            self.manifest.holdout = None
            self._invalidate_from("footage")
        self._commit_step("footage", cache_key, [landmark_track])

    def save_track(self, cache_key: str, head: HeadModel, track: HeadTrack) -> None:
        self._head = None
        self._commit_step("track", cache_key, [head, track])

    def save_occluders(self, cache_key: str, frame_count: int, size: int, mattes: Iterable[np.ndarray]) -> None:
        with write_atomically(self.directory / STEP_FILES["occluders"][0]) as temporary_path:
            write_frame_array(temporary_path, "|u1", (frame_count, size, size), mattes)
            self._invalidate_from("occluders")
        self._commit_step("occluders", cache_key, [])

    def invalidate_occluders(self) -> None:
        if "occluders" in self.manifest.steps:
            self._invalidate_from("occluders")

    def save_avatar(self, cache_key: str, avatar: Avatar) -> None:
        self._commit_step("avatar", cache_key, [avatar])

    def save_swapped_avatar(self, cache_key: str, avatar: Avatar) -> None:
        if self.manifest.consent_id not in ("", avatar.consent_id):
            self.manifest.earlier_consents[self.manifest.consent_id] = self.manifest.consent
        self.manifest.consent, self.manifest.consent_id = avatar.consent, avatar.consent_id
        self._commit_step("swapped", cache_key, [avatar])

    def save_manifest(self) -> None:
        if self._read_only:
            raise ValueError(f"{self.directory} was opened read-only")
        write_manifest(self.directory / MANIFEST_FILE, self.manifest)

    def write_report_section(self, section: str, metrics: Mapping[str, Any]) -> None:
        """Replace `section` of report.json with `metrics`."""
        with locks.acquire_mutex(self.directory), write_atomically(self.directory / REPORT_FILE) as temporary_path:
            temporary_path.write_text(json.dumps({**self.read_report(), section: dict(metrics)}, indent=2))

    def read_report(self) -> dict[str, dict[str, Any]]:
        """Return the sections of report.json. No step depends on them, so a corrupt file is treated as empty."""
        with suppress(FileNotFoundError, ValidationError):
            return TypeAdapter(dict[str, dict[str, Any]]).validate_json((self.directory / REPORT_FILE).read_bytes())
        return {}

    def _load_avatar(self, step: Step) -> Avatar:
        avatar = load_record(path := self._get_step_paths(step)[0], Avatar)
        validation.validate_avatar(path, avatar, self.head(), is_swapped=step == "swapped")
        return avatar

    def _get_step_paths(self, step: Step) -> list[Path]:
        self.get_cache_key(step)
        return [self.directory / name for name in STEP_FILES[step]]

    def _invalidate_from(self, step: Step) -> None:
        """Remove `step` and all later steps from the manifest. Call this before modifying any of their files."""
        step_order = list(STEP_FILES)
        for outdated_step in step_order[step_order.index(step) :]:
            self.manifest.steps.pop(outdated_step, None)
        self.save_manifest()

    def _commit_step(self, step: Step, cache_key: str, records: list[Any]) -> None:
        self._invalidate_from(step)
        for name, record in zip(STEP_FILES[step], records, strict=False):
            save_record(self.directory / name, record)
        self.manifest.steps[step] = cache_key
        self.save_manifest()
