"""Import job: create a shot from another program's track."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from gswap_core.errors import UserError
from gswap_core.exchange.alignment import align_track_to_plate, convert_track
from gswap_core.exchange.data import Hints
from gswap_core.exchange.format_detection import read_track
from gswap_core.exchange.validation import project_landmark_track, validate_reprojection
from gswap_core.head.loader import load_head
from gswap_core.jobs.report import record_step_metrics
from gswap_core.messages import format_message
from gswap_core.networks.store import ModelPaths
from gswap_core.plate import Plate
from gswap_core.presets import TrackSettings
from gswap_core.shot import Shot, hash_inputs
from gswap_core.track.preprocess import compute_crop_size, extract_head_crops
from gswap_core.utils.serialization import are_records_close, hash_record

# The largest difference between two imports of one track, in meters, radians and basis coefficients.
_TRACK_TOLERANCE = 1e-4


def import_track(
    shot: Shot,
    path: Path,
    head_file: Path | None,
    plate: Plate | None,
    settings: TrackSettings,
    networks: ModelPaths,
    hints: Hints,
    overwrite: bool = False,
) -> None:
    """Import the track at `path` into `shot`.

    With `plate`, the track is aligned to the plate and the shot is ready for training. Without it, the track stays in
    the image coordinates of the external tracker.
    """
    head = load_head(head_file)
    shot.manifest.auto_holdout = settings.auto_holdout
    imported_track = read_track(path, head, hints)
    track = (
        align_track_to_plate(head, imported_track, plate, hints.crop) if plate else convert_track(head, imported_track)
    )
    # Mesh fitting and camera solving round differently between releases, which must not outdate a trained avatar.
    with suppress(UserError):
        if shot.is_up_to_date("avatar") and are_records_close(stored_track := shot.track(), track, _TRACK_TOLERANCE):
            track = stored_track
    fingerprint = plate.compute_fingerprint() if plate else ""
    cache_key = hash_inputs(head_file, hash_record(track), fingerprint, settings.crop_size, networks.rvm)
    if shot.is_up_to_date("track", cache_key) and (not plate or shot.is_up_to_date("footage", cache_key)):
        if plate:
            shot.set_plate(plate, fingerprint)
            shot.save_manifest()
        return
    if shot.is_up_to_date("avatar") and not overwrite:
        raise UserError(
            format_message(
                "{}: another track would discard the trained avatar; pass {overwrite} to do so", shot.directory
            )
        )

    with record_step_metrics(shot, "track") as metrics:
        metrics |= {"imported_from": imported_track.format_name, "frames": len(track.frame_numbers)}
        if plate:
            # A gap in an imported track does not imply that the performer is absent, so its frames count as missed.
            untracked_frames = torch.tensor(
                sorted(set(plate.frame_numbers) - set(track.frame_numbers.tolist())), dtype=torch.int64
            )
            landmark_track = replace(project_landmark_track(head, track), untracked_frames=untracked_frames)
            metrics["miss_in_face_heights"] = validate_reprojection(imported_track, landmark_track, plate)
            size = compute_crop_size(landmark_track, settings.crop_size)
            shot.set_plate(plate, fingerprint)
            shot.save_footage(
                cache_key, landmark_track, size, extract_head_crops(plate, landmark_track, size, networks.rvm)
            )
        else:
            shot.manifest.plate = None
            shot.manifest.steps.pop("footage", None)
        shot.save_track(cache_key, head, track)
