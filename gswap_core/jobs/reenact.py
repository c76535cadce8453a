"""Reenactment job: drive a shot's avatar with another performance."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path

from gswap_core import progress
from gswap_core.animate import reenact as reenactment
from gswap_core.animate.audio import AudioClip
from gswap_core.animate.face_controls import FaceControls
from gswap_core.animate.livelink import read_livelink_csv
from gswap_core.animate.reenact import Driver, Transfer
from gswap_core.errors import UserError
from gswap_core.exchange.alignment import convert_track
from gswap_core.exchange.data import FrameNumbering, Hints
from gswap_core.exchange.format_detection import TRACK_SUFFIXES, find_track_file, read_track
from gswap_core.exchange.retiming import DEFAULT_TRACKER_FRAME_RATE
from gswap_core.jobs.animation_output import (
    OutputOptions,
    build_base_animation,
    get_frame_rate,
    validate_output_options,
    write_animation_output,
)
from gswap_core.jobs.track import track
from gswap_core.messages import format_message
from gswap_core.networks.store import ModelPaths
from gswap_core.plate import Plate, open_plate
from gswap_core.presets import TrackSettings
from gswap_core.shot import Shot, open_shot
from gswap_core.track.tracks import HeadTrack

# No avatar is trained on the driver, so small crops and the built-in matting model are sufficient.
_DRIVER_SETTINGS = TrackSettings(crop_size=256, auto_holdout=False)


def reenact(
    shot: Shot,
    driver: Path,
    output_options: OutputOptions,
    transfer: Transfer,
    driver_frames: tuple[int, int] | None = None,
    driver_rate: float | None = None,
    audio: Path | None = None,
) -> list[Path]:
    """Retarget the performance in `driver` to the shot's avatar, and return the written files.

    `driver` is a clip, a tracked shot, an ARKit CSV file, or any input that `import_track` reads.
    """
    if driver_rate is not None and not 1 <= driver_rate <= 1000:
        raise UserError(format_message("{driver_rate} is {:g}; expected a value from 1 to 1000", driver_rate))
    clip = open_plate(driver, driver_frames) if _is_driver_clip(driver) else None
    if driver_frames and not clip:
        raise UserError(format_message("{}: {driver_frames} applies only to a clip", driver))
    validate_output_options(shot, output_options, [driver, *(clip.files if clip else []), *filter(None, [audio])])
    audio_clip = AudioClip.from_file(audio) if audio else None
    if clip and clip.audio_tracks and not (audio_clip or driver_rate):
        timing = clip.get_timing()
        audio_clip = AudioClip(clip.path, timing.start_time + int(timing.frame_boundaries[0]) * timing.time_base)

    driver_motion = _track_driver_clip(shot, clip, driver_rate) if clip else _read_driver(shot, driver, driver_rate)
    frame_duration = float(driver_motion.times.diff().median()) if len(driver_motion.times) > 1 else 0
    base_animation = build_base_animation(shot, output_options, float(driver_motion.times[-1]) + frame_duration)
    transfer = replace(transfer, head=False, camera=False) if output_options.over_plate else transfer
    animation = reenactment.retarget_performance(
        FaceControls(shot.head(), shot.track().neutral_vertices), base_animation, driver_motion, transfer
    )
    return write_animation_output(shot, output_options, animation, audio_clip)


def _is_driver_clip(path: Path) -> bool:
    if path.is_dir():
        return not (path / "shot.json").is_file() and find_track_file(path) is None
    return path.suffix.lower() not in (".csv", *TRACK_SUFFIXES)


def _track_driver_clip(shot: Shot, clip: Plate, frame_rate: float | None) -> Driver:
    with (
        tempfile.TemporaryDirectory(prefix="gswap-driver-") as directory,
        open_shot(Path(directory), create=True) as driver_shot,
    ):
        track(driver_shot, clip, _DRIVER_SETTINGS, ModelPaths(), shot.directory / "head.npz")
        head_track = driver_shot.track()
    if missing_frame_count := len(clip.frame_numbers) - len(head_track.frame_numbers):
        progress.log_message(
            f"The driver's face was not found in {missing_frame_count} frames, which are interpolated."
        )
    return _track_to_driver(head_track, clip.frame_numbers[0], frame_rate or float(clip.frame_rate))


def _read_driver(shot: Shot, path: Path, frame_rate: float | None) -> Driver:
    head = shot.head()
    if path.suffix.lower() == ".csv":
        return read_livelink_csv(path, head, frame_rate)
    if (path / "shot.json").is_file():
        with open_shot(path, read_only=True) as driver_shot:
            if not driver_shot.head().expression_basis.equal(head.expression_basis):
                raise UserError(f"{path}: its head model differs from that of {shot.directory}; use its clip instead")
            head_track, plate_entry = driver_shot.track(), driver_shot.manifest.plate
            return _track_to_driver(
                head_track,
                plate_entry.frames[0] if plate_entry else int(head_track.frame_numbers[0]),
                frame_rate or float(get_frame_rate(driver_shot)),
            )
    imported_track = read_track(path, head, Hints(rate=frame_rate))
    if (frame_rate := imported_track.frame_rate) is None:
        frame_rate = (
            DEFAULT_TRACKER_FRAME_RATE
            if imported_track.numbering is FrameNumbering.POSSIBLY_RESAMPLED
            else float(get_frame_rate(shot))
        )
        progress.log_message(
            format_message("The driver's frame rate is assumed to be {:g}. Set {driver_rate} to change it.", frame_rate)
        )
    return _track_to_driver(convert_track(head, imported_track), int(imported_track.frame_numbers[0]), frame_rate)


def _track_to_driver(head_track: HeadTrack, first_frame: int, frame_rate: float) -> Driver:
    return Driver(
        (head_track.frame_numbers - first_frame).double() / frame_rate,
        head_track.performance,
        head_track.neutral_vertices,
        head_track.camera,
    )
