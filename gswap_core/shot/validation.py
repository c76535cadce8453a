"""Validation of loaded records against the schema. The kernels do no bounds checking, so they rely on it."""

from __future__ import annotations

import uuid
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np

from gswap_core.avatar.data import Avatar
from gswap_core.errors import UserError
from gswap_core.geometry import landmarks
from gswap_core.head.model import HeadModel
from gswap_core.plate.validation import check_image_size
from gswap_core.shot import schema
from gswap_core.track.tracks import HeadTrack, LandmarkTrack
from gswap_core.utils.serialization import record_to_json


def validate_head(path: Path, head: HeadModel) -> None:
    _validate_record(path, head, schema.HEAD_LAYOUT, {})


def validate_landmark_track(path: Path, landmark_track: LandmarkTrack) -> None:
    _validate_record(path, landmark_track, schema.LANDMARK_TRACK_LAYOUT, {"L": landmarks.COUNT})


def validate_track(path: Path, track: HeadTrack, head: HeadModel) -> None:
    arrays = _validate_record(path, track, schema.TRACK_LAYOUT, _get_dimension_sizes(head))
    check_image_size(path, int(arrays["camera.width"]), int(arrays["camera.height"]))


def validate_avatar(path: Path, avatar: Avatar, head: HeadModel, is_swapped: bool) -> None:
    _validate_record(path, avatar, schema.AVATAR_LAYOUT, _get_dimension_sizes(head))
    if is_swapped:
        try:
            uuid.UUID(avatar.consent_id)
        except ValueError as error:
            raise UserError(f"{path}: damaged (consent_id is not a UUID)") from error


def validate_animation(path: Path, animation_record: object, head: HeadModel) -> None:
    _validate_record(path, animation_record, schema.ANIMATION_LAYOUT, _get_dimension_sizes(head))


def _get_dimension_sizes(head: HeadModel) -> dict[str, int]:
    return {"V": len(head.template), "F": len(head.faces), "E": len(head.expression_names)}


def _validate_record(
    path: Path, record: object, layout: schema.Layout, dimension_sizes: dict[str, int]
) -> dict[str, np.ndarray]:
    """Return the arrays of `record` by stored key. Raise UserError, naming `path`, if they violate `layout`."""
    stored_values = record_to_json(record)
    try:
        arrays = {key: np.asarray(reduce(getitem, key.split("."), stored_values)) for key in layout}
        schema.validate_arrays(arrays, layout, dimension_sizes)
    except ValueError as error:
        raise UserError(f"{path}: invalid for this shot ({error})") from error
    return arrays
