"""Tracking job: preprocess a plate and fit the head model to it."""

from __future__ import annotations

from pathlib import Path

from gswap_core import progress
from gswap_core.errors import UserError
from gswap_core.head.loader import hash_head_files, load_head
from gswap_core.jobs.faces import identify_faces, match_photo_in_plate
from gswap_core.jobs.holdout import update_auto_holdout
from gswap_core.jobs.report import record_step_metrics
from gswap_core.messages import format_message
from gswap_core.networks.store import ModelPaths
from gswap_core.plate import Plate, plan_output, write_video
from gswap_core.presets import TrackSettings
from gswap_core.shot import Shot, hash_inputs
from gswap_core.shot.input_files import get_candidate_paths
from gswap_core.shot.outputs import record_outputs
from gswap_core.track.fit import track_head
from gswap_core.track.overlay import render_wireframe_frames
from gswap_core.track.preprocess import build_landmark_track, compute_crop_size, extract_head_crops
from gswap_core.utils.frame_range import format_frame_ranges


def track(
    shot: Shot,
    plate: Plate,
    settings: TrackSettings,
    networks: ModelPaths,
    head_file: Path | None = None,
    reference_shot: Shot | None = None,
) -> None:
    """Preprocess `plate`, fit the head model to it, and update the automatic holdout.

    `head_file` is a FLAME model, and defaults to the built-in head. `reference_shot` is another shot of the same
    performer, whose head model and identity shape are reused.
    """
    head, reference_track = (
        (reference_shot.head(), reference_shot.track()) if reference_shot else (load_head(head_file), None)
    )
    shot.manifest.auto_holdout = settings.auto_holdout
    preprocess_plate(shot, plate, settings, networks)
    head_hash = head_file and hash_head_files(head_file)
    reference_vertices = reference_track and reference_track.neutral_vertices.tolist()
    cache_key = hash_inputs(shot.get_cache_key("footage"), head_hash, settings.photometric, reference_vertices)
    if not shot.is_up_to_date("track", cache_key):
        with record_step_metrics(shot, "track"):
            shot.save_track(
                cache_key,
                head,
                track_head(head, shot.footage(), photometric=settings.photometric, reference_track=reference_track),
            )
    update_auto_holdout(shot)


def check_plate_matches_shot(shot: Shot, plate: Plate) -> None:
    """Raise `UserError` if the shot has a trained avatar and `plate` differs from its plate in both path and content.

    A new version at the same path may invalidate the avatar, but a different file is more likely a user error.
    """
    plate_entry = shot.manifest.plate
    if (
        not plate_entry
        or not shot.is_up_to_date("avatar")
        or plate.path.resolve() in map(Path.resolve, get_candidate_paths(shot.directory, plate_entry))
    ):
        return
    if plate.compute_fingerprint() != plate_entry.fingerprint:
        template = "{}: another plate would discard the trained avatar; use another {shot}, or pass {overwrite}"
        raise UserError(format_message(template, shot.directory))


def preprocess_plate(shot: Shot, plate: Plate, settings: TrackSettings, networks: ModelPaths) -> None:
    """Track the selected face's landmarks in `plate` and save the head crops, unless they are up to date."""
    fingerprint, previous_entry, face_clusters = plate.compute_fingerprint(), shot.manifest.plate, None
    if isinstance(settings.face, Path):
        face_clusters, face_numbers = match_photo_in_plate(plate, settings.face)
    else:
        is_same_plate = previous_entry is not None and previous_entry.fingerprint == fingerprint
        face_numbers = sorted(set(settings.face)) or (shot.manifest.face if is_same_plate else [])
    cache_key = hash_inputs(fingerprint, settings.crop_size, networks.rvm, *face_numbers)
    if shot.is_up_to_date("footage", cache_key):
        shot.set_plate(plate, fingerprint)
        shot.save_manifest()
        return
    with record_step_metrics(shot, "footage") as metrics:
        landmark_track = build_landmark_track(face_clusters or identify_faces(plate), face_numbers)
        size = compute_crop_size(landmark_track, settings.crop_size)
        shot.set_plate(plate, fingerprint)
        shot.manifest.face = face_numbers
        shot.save_footage(
            cache_key, landmark_track, size, extract_head_crops(plate, landmark_track, size, networks.rvm)
        )
        metrics |= {
            "frames": len(plate.frame_numbers),
            "frames_with_the_face": len(landmark_track.frame_numbers),
            "crop_size": size,
            "bridged_frames": landmark_track.interpolated_frames.tolist(),
            "missed_frames": landmark_track.untracked_frames.tolist(),
        }
    if untracked_ranges := format_frame_ranges(landmark_track.untracked_frames.tolist()):
        progress.log_message(f"The performer may be visible but is not tracked in frames {untracked_ranges}")


def write_overlay(shot: Shot, path: Path, overwrite: bool = False) -> None:
    """Write a video to `path` that shows the tracked head as a wireframe."""
    plate = shot.plate()
    with record_outputs(shot.directory, plan_output(path, plate).files, overwrite) as write_context:
        frames = render_wireframe_frames(shot.head(), shot.footage(), shot.track())
        write_video(path, frames, plate.frame_rate, write_context=write_context)
