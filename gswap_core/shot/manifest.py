"""The schema of shot.json, which records a shot's input files and the cache key of each step."""

from __future__ import annotations

import codecs
import dataclasses
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, cast

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from gswap_core import __version__
from gswap_core.errors import UserError
from gswap_core.presets import PresetName
from gswap_core.shot.schema import FORMAT_VERSION, Step
from gswap_core.utils.atomic_write import write_atomically
from gswap_core.utils.stored_keys import get_stored_fields


class _StoredModel(BaseModel):
    """A part of shot.json. Each field's alias is its JSON key, which never changes once it is released."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class InputEntry(_StoredModel):
    """A reference to an input file outside the shot directory, with a hash of its contents."""

    path: Annotated[str, Field(alias="path")]
    """The path with forward slashes, relative to the shot directory if possible."""
    absolute_path: Annotated[str, Field(alias="absolute_path")]
    """The last known absolute path, used if the shot directory was moved without the input."""
    fingerprint: Annotated[str, Field(alias="fingerprint")]


class PlateEntry(InputEntry):
    frames: Annotated[tuple[int, int], Field(alias="frames")]
    """The first and last frame numbers, inclusive."""
    rate: Annotated[tuple[PositiveInt, PositiveInt], Field(alias="rate")]
    """The frame rate in frames per second, as numerator and denominator."""
    width: Annotated[PositiveInt, Field(alias="width")]
    height: Annotated[PositiveInt, Field(alias="height")]
    is_movie: Annotated[bool, Field(alias="is_movie")]
    colorspace: Annotated[str | None, Field(alias="colorspace")] = None
    """The OpenColorIO color space name, if the user specified one."""
    stamp: Annotated[str, Field(alias="stamp")] = ""
    """A hash of the files' sizes and timestamps. While it matches, `fingerprint` is not recomputed from their contents.
    """


class _VersionHeader(_StoredModel):
    format: Annotated[int, Field(alias="format")]


class Manifest(_VersionHeader):
    format: Annotated[int, Field(alias="format")] = FORMAT_VERSION
    tool: Annotated[str, Field(alias="tool")] = f"GaussianSwap {__version__}"
    plate: Annotated[PlateEntry | None, Field(alias="plate")] = None
    holdout: Annotated[InputEntry | None, Field(alias="holdout")] = None
    """The artist-supplied roto, if any."""
    auto_holdout: Annotated[bool, Field(alias="auto_holdout")] = True
    """Whether automatic occluder detection is enabled."""
    face: Annotated[list[int], Field(alias="face")] = []
    """The face numbers that identify the performer in the plate. Empty if the user made no selection."""
    sources: Annotated[list[InputEntry], Field(alias="sources")] = []
    """The source photos of the most recent identity transfer."""
    preset: Annotated[PresetName, Field(alias="preset")] = "standard"
    """The most recently used preset, which is the default for later steps."""
    consent: Annotated[str, Field(alias="consent")] = ""
    consent_id: Annotated[str, Field(alias="consent_id")] = ""
    """A random identifier that replaces the `consent` text in output metadata."""
    earlier_consents: Annotated[dict[str, str], Field(alias="earlier_consents")] = {}
    """Previous consent texts by consent ID, so that earlier outputs remain traceable."""
    steps: Annotated[dict[Step, str], Field(alias="steps")] = {}
    """The cache key (input hash) of each completed step. The files of unlisted steps are ignored."""


def hash_inputs(*inputs: object) -> str:
    """Return the SHA-256 hex digest of `inputs`, from the file contents of a Path and the text of other values."""
    digest = hashlib.sha256()
    for value in inputs:
        if isinstance(value, Path):
            with value.open("rb") as file:
                value = hashlib.file_digest(file, "sha256").hexdigest()
        digest.update(_format_input(value).encode() + b"\0")
    return digest.hexdigest()


def _format_input(value: Any) -> str:
    """Return the text that is hashed for `value`. It never depends on the name of a class or of a field."""
    if not dataclasses.is_dataclass(value):
        if not _is_literal(value):
            raise TypeError(f"a {type(value).__name__} has no stable representation for a cache key")
        return repr(value)
    entries = [
        f"{key.name}={getattr(value, field.name)!r}"
        for field, key, _ in get_stored_fields(type(value))
        if not (key.optional and getattr(value, field.name) == field.default)
    ]
    return f"{cast(Any, value).CACHE_NAME}({', '.join(entries)})"


def _is_literal(value: object) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_literal, cast(Sequence[object], value)))
    return value is None or isinstance(value, str | int | float | range)


def read_manifest(path: Path) -> Manifest:
    try:
        content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        if (format_version := _VersionHeader.model_validate_json(content).format) > FORMAT_VERSION:
            raise UserError(
                f"{path}: written by a newer GaussianSwap (format {format_version}; the maximum is {FORMAT_VERSION})"
            )
        return Manifest.model_validate_json(content)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        raise UserError(f"{path}: damaged ({location}{location and ': '}{first_error['msg']})") from error


def write_manifest(path: Path, manifest: Manifest) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(manifest.model_dump_json(indent=2), "utf-8")
