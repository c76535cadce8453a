"""Format detection for track files and directories."""

from __future__ import annotations

import zipfile
from dataclasses import replace
from pathlib import Path

from gswap_core.errors import UserError
from gswap_core.exchange.data import Hints, ImportedTrack
from gswap_core.exchange.flame_npz import read_flame_parameters, read_vhap_camera, read_vhap_export
from gswap_core.exchange.frame_files import read_frame_files
from gswap_core.exchange.mesh_sequence import read_mesh_files, read_vertex_array
from gswap_core.head.model import HeadModel
from gswap_core.messages import format_message
from gswap_core.plate.sequence_pattern import SequencePattern
from gswap_core.utils.array_reader import wrap_read_errors

# Glob patterns for each tracker's track file within its output directory. The first pattern that matches is used.
_TRACK_FILE_PATTERNS = (
    "transforms.json",
    "tracked_flame_params*.npz",
    "flame_param.npz",
    "checkpoint/*.frame",
    "*.frame",
    "*/tracked_flame_params*.npz",
    "point_cloud/*/flame_param.npz",
    "*[0-9].[oO][bB][jJ]",
    "*[0-9].[pP][lL][yY]",
    "meshes/*[0-9].obj",
)
TRACK_SUFFIXES = (".json", ".npz", ".npy", ".frame", ".obj", ".ply")


def read_track(path: Path, head: HeadModel, hints: Hints) -> ImportedTrack:
    """Read a track from `path`: a track file, one of its frame files, a #### pattern or an output directory."""
    with wrap_read_errors(path):
        file = find_track_file(path)
    if file is None:
        raise UserError(f"{path}: contains no meshes and no VHAP, GaussianAvatars, metrical-tracker or Pixel3DMM track")
    track = _read_track_file(file, head, hints)
    if hints.camera:
        track = replace(track, cameras=read_vhap_camera(hints.camera, hints.camera_id, len(track.frame_numbers)))
    if hints.crop and not track.crop_format:
        template = "{}: {crop} applies only to metrical-tracker and Pixel3DMM tracks, and the format is {}"
        raise UserError(format_message(template, path, track.format_name))
    frame_rate = track.frame_rate if hints.rate is None else hints.rate
    if frame_rate is not None and not 1 <= frame_rate <= 1000:
        raise UserError(f"{path}: the frame rate {frame_rate:g} is outside the range 1 to 1000")
    return replace(track, frame_rate=frame_rate)


def find_track_file(path: Path) -> Path | None:
    """Resolve `path` to the track file or to one file of its sequence, or return None if there is no match."""
    if not path.exists() and (pattern := SequencePattern.from_placeholder(path)):
        return next((file for _, file in pattern.list_existing_frames()), None)
    if not path.is_dir():
        return path
    for glob_pattern in _TRACK_FILE_PATTERNS:
        # Select the latest run and its last epoch. Comparing name lengths first orders unpadded numbers correctly.
        if matches := [file for file in path.glob(glob_pattern) if not file.name.startswith(".")]:
            return max(matches, key=lambda file: (len(file.parent.name), file.parent.name, len(file.name), file.name))
    return None


def _read_track_file(file: Path, head: HeadModel, hints: Hints) -> ImportedTrack:
    with wrap_read_errors(file), file.open("rb") as stream:
        header = stream.read(4096)
        archive_members = zipfile.ZipFile(stream).namelist() if header.startswith(b"PK") else []
    if header.startswith(b"\x80") or any(name.endswith("/data.pkl") for name in archive_members):
        return read_frame_files(_list_sequence_files(file), head)
    if archive_members:
        return read_flame_parameters(file, head)
    if header.startswith(b"\x93NUMPY"):
        return read_vertex_array(file, head)
    if header.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
        return read_vhap_export(file, head, hints.camera_id)
    if header.startswith(b"ply") or file.suffix.lower() == ".obj":
        return read_mesh_files(_list_sequence_files(file), head)
    raise UserError(f"{file}: not a track in a known format")


def _list_sequence_files(file: Path) -> list[tuple[int, Path]]:
    pattern = SequencePattern.from_frame_path(file)
    return pattern.list_existing_frames() if pattern else [(0, file)]
