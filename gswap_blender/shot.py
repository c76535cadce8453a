"""A reader for the core's shot directory that depends only on numpy. All values use the core's axes and units."""

from __future__ import annotations

import hashlib
import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_type_hints

import numpy as np

from .errors import UserError

# `build.py` copies the core's schema into this package, because importing `gswap_core` would load torch.
if TYPE_CHECKING:
    from gswap_core.shot import schema
else:
    from . import schema

JOINT_NAMES = ("root", "neck", "jaw", "left_eye", "right_eye")
JOINT_PARENTS = (-1, 0, 1, 1, 1)


@dataclass(frozen=True)
class Plate:
    path: Path
    """The path of a video, or of an image sequence as the user specified it. It may no longer exist."""
    frame_range: tuple[int, int]
    frame_rate: Fraction
    is_video: bool
    colorspace: str
    """The color space name that the user specified, or an empty string."""


@dataclass(frozen=True)
class Manifest:
    plate: Plate | None
    steps: frozenset[str]
    """The names of the completed steps: a subset of the keys of `schema.STEP_FILES`."""
    preset: str
    holdout: Path | None
    auto_holdout: bool
    face_numbers: tuple[int, ...]
    consent_id: str


# In the following records, the string in each annotation is the stored key of the field.
@dataclass(frozen=True)
class Head:
    faces: Annotated[np.ndarray, "faces"]
    uvs: Annotated[np.ndarray, "uvs"]
    expression_basis: Annotated[np.ndarray, "expression_basis"]
    expression_names: Annotated[np.ndarray, "expression_names"]
    expression_limits: Annotated[np.ndarray, "expression_limits"]
    control_names: Annotated[np.ndarray, "control_names"]
    control_weights: Annotated[np.ndarray, "control_weights"]
    pose_basis: Annotated[np.ndarray, "pose_basis"]
    joint_regressor: Annotated[np.ndarray, "joint_regressor"]
    skin_weights: Annotated[np.ndarray, "skin_weights"]


@dataclass(frozen=True)
class Performance:
    frame_numbers: Annotated[np.ndarray, "numbers"]
    expression: Annotated[np.ndarray, "performance.expression"]
    pose: Annotated[np.ndarray, "performance.pose"]
    translation: Annotated[np.ndarray, "performance.translation"]


@dataclass(frozen=True)
class HeadTrack(Performance):
    neutral_vertices: Annotated[np.ndarray, "neutral"]
    camera_from_world: Annotated[np.ndarray, "camera.camera_from_world"]
    focal_px: Annotated[np.ndarray, "camera.focal_px"]
    principal_point: Annotated[np.ndarray, "camera.centre_px"]
    width: Annotated[np.ndarray, "camera.width"]
    height: Annotated[np.ndarray, "camera.height"]

    @cached_property
    def digest(self) -> str:
        """Return the SHA-256 digest of the track's arrays, which identifies the track that a rig was built from.

        It is saved in .blend files, so the set and order of the fields must not change.
        """
        return hashlib.sha256(b"".join(array.tobytes() for array in astuple(self))).hexdigest()


@dataclass(frozen=True)
class Avatar:
    triangles: Annotated[np.ndarray, "gaussians.triangles"]
    means: Annotated[np.ndarray, "gaussians.means"]
    quats: Annotated[np.ndarray, "gaussians.quats"]
    log_scales: Annotated[np.ndarray, "gaussians.log_scales"]
    opacity_logits: Annotated[np.ndarray, "gaussians.opacity_logits"]
    sh: Annotated[np.ndarray, "gaussians.sh"]
    face_weights: Annotated[np.ndarray, "face"]
    neutral_vertices: Annotated[np.ndarray, "neutral"]
    expression_basis: Annotated[np.ndarray, "expression_basis"]


@dataclass(frozen=True)
class Shot:
    directory: Path
    plate: Plate | None
    is_swapped: bool
    consent_id: str
    head: Head
    track: HeadTrack
    avatar: Avatar | None
    """The swapped avatar if it exists, or else the performer's avatar. None if the shot is untrained."""
    untracked_frames: np.ndarray
    """The numbers of the frames that have no track but in which the performer may be visible."""

    @property
    def neutral_vertices(self) -> np.ndarray:
        return (self.avatar or self.track).neutral_vertices

    @property
    def expression_basis(self) -> np.ndarray:
        return (self.avatar or self.head).expression_basis

    @property
    def frame_range(self) -> tuple[int, int]:
        if self.plate:
            return self.plate.frame_range
        return int(self.track.frame_numbers[0]), int(self.track.frame_numbers[-1])


def read_manifest(directory: Path) -> Manifest:
    path = directory / schema.MANIFEST_FILE
    if not path.is_file():
        raise UserError(f"{directory}: not a shot directory (it has no {schema.MANIFEST_FILE})")
    with _wrap_read_errors(path):
        fields = json.loads(path.read_bytes())
        if fields["format"] > schema.FORMAT_VERSION:
            raise UserError(
                f"{path}: format {fields['format']} is newer than the supported format {schema.FORMAT_VERSION}; "
                "update the extension"
            )
        return Manifest(
            plate=fields["plate"] and _parse_plate(directory, fields["plate"]),
            steps=frozenset(fields["steps"]),
            preset=str(fields["preset"]),
            holdout=_resolve_input_path(directory, fields["holdout"]) if fields.get("holdout") else None,
            auto_holdout=bool(fields.get("auto_holdout", True)),
            face_numbers=tuple(map(int, fields.get("face", ()))),
            consent_id=str(fields.get("consent_id", "")),
        )


def read_shot(directory: Path) -> Shot:
    """Read the shot in `directory` and validate its arrays, because out-of-range indices crash Blender."""
    manifest = read_manifest(directory)
    if "track" not in manifest.steps:
        raise UserError(f"{directory}: this shot has not been tracked yet")
    dimension_sizes: dict[str, int] = {}
    head_file, track_file = schema.STEP_FILES["track"]
    head = _read_record(directory / head_file, Head, schema.HEAD_LAYOUT, dimension_sizes)
    track = _read_record(directory / track_file, HeadTrack, schema.TRACK_LAYOUT, dimension_sizes)
    is_swapped, avatar = "swapped" in manifest.steps, None
    if is_swapped or "avatar" in manifest.steps:
        (avatar_file,) = schema.STEP_FILES["swapped" if is_swapped else "avatar"]
        avatar = _read_record(directory / avatar_file, Avatar, schema.AVATAR_LAYOUT, dimension_sizes)
    untracked_frames = _read_untracked_frames(directory) if "footage" in manifest.steps else np.zeros(0, int)
    return Shot(directory, manifest.plate, is_swapped, manifest.consent_id, head, track, avatar, untracked_frames)


def read_performance(path: Path, expression_count: int) -> Performance:
    """Read the performance from an animation file written by the core, with `expression_count` coefficients."""
    return _read_record(path, Performance, schema.ANIMATION_LAYOUT, {"E": expression_count})


def _read_untracked_frames(directory: Path) -> np.ndarray:
    path = directory / schema.STEP_FILES["footage"][0]
    with _wrap_read_errors(path), np.load(path, allow_pickle=False) as file:
        return np.ravel(file.get("missed", ())).astype(int)


def _parse_plate(directory: Path, entry: dict[str, Any]) -> Plate:
    first_frame, last_frame = map(int, entry["frames"])
    return Plate(
        path=_resolve_input_path(directory, entry),
        frame_range=(first_frame, last_frame),
        frame_rate=Fraction(*entry["rate"]),
        is_video=bool(entry["is_movie"]),
        colorspace=str(entry.get("colorspace") or ""),
    )


def _resolve_input_path(directory: Path, entry: dict[str, Any]) -> Path:
    """Resolve the input path in a manifest `entry`, trying the shot-relative path before the absolute path.

    This supports inputs that were moved together with the shot and inputs that were not.
    """
    candidate_paths = Path(os.path.normpath(directory.resolve() / entry["path"])), Path(entry["absolute_path"])
    existing_paths = [path for path in candidate_paths if path.exists()]
    # A sequence pattern is not an existing file, so fall back to testing its parent directory.
    existing_paths += [path for path in candidate_paths if path.parent.is_dir()]
    return (*existing_paths, candidate_paths[1])[0]


def _read_record[Record](
    path: Path, record_type: type[Record], layout: schema.Layout, dimension_sizes: dict[str, int]
) -> Record:
    """Read a `record_type` from the .npz file at `path`. Raise `UserError` if its arrays violate `layout`."""
    with _wrap_read_errors(path), np.load(path, allow_pickle=False) as file:
        arrays = {key: file[key] for key in layout}
        schema.validate_arrays(arrays, layout, dimension_sizes)
    annotations = get_type_hints(record_type, include_extras=True)
    return record_type(**{name: arrays[get_args(annotation)[1]] for name, annotation in annotations.items()})


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        EOFError,
        KeyError,
        TypeError,
        ValueError,
        ArithmeticError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise UserError(f"{path}: missing or damaged ({error})") from error
