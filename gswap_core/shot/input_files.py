"""Path resolution and change detection for a shot's plate, roto and source photos."""

from __future__ import annotations

import os
from pathlib import Path

from gswap_core.errors import UserError
from gswap_core.plate import Plate, open_plate
from gswap_core.shot.manifest import InputEntry, PlateEntry, hash_inputs


def make_input_entry(shot_directory: Path, path: Path, fingerprint: str) -> InputEntry:
    """Return the manifest entry for `path`, with both its shot-relative and its absolute form."""
    directory, path = shot_directory.resolve(), path.parent.resolve() / path.name
    relative_path = Path(os.path.relpath(path, directory) if path.anchor == directory.anchor else path)
    return InputEntry(path=relative_path.as_posix(), absolute_path=path.as_posix(), fingerprint=fingerprint)


def get_candidate_paths(shot_directory: Path, entry: InputEntry) -> tuple[Path, Path]:
    """Return the path of `entry` resolved relative to `shot_directory`, and its recorded absolute path."""
    return Path(os.path.normpath(shot_directory.resolve() / entry.path)), Path(entry.absolute_path)


def compute_plate_stat_hash(plate: Plate) -> str:
    """Hash the color space name of `plate` and the inode, size, mtime and ctime of each of its files.

    The ctime and the inode reveal a change even if a copy has preserved the mtime.
    """
    file_stats = [
        (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, plate.files)
    ]
    return hash_inputs(plate.color_space.name, file_stats)


def find_plate(shot_directory: Path, entry: PlateEntry) -> Plate:
    """Open the plate of `entry`, and raise UserError if it has changed since it was tracked.

    The absolute path is tried only if the shot-relative path cannot be opened, not if the plate there has changed.
    """
    primary_path, fallback_path = get_candidate_paths(shot_directory, entry)
    try:
        plate = open_plate(primary_path, entry.frames, entry.colorspace)
    except UserError:
        if primary_path == fallback_path:
            raise
        plate = open_plate(fallback_path, entry.frames, entry.colorspace)
    if compute_plate_stat_hash(plate) != entry.stamp and plate.compute_fingerprint() != entry.fingerprint:
        raise UserError(
            f"{plate.path}: changed since it was tracked (or $OCIO assigns another color space); track it again"
        )
    return plate
