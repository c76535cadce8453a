"""Parsing and validation of the TOML file that lists the shots of a batch."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gswap_core.errors import UserError
from gswap_core.messages import Reference, format_message, replace_references
from gswap_core.options import Option, Parameter, get_option_name
from gswap_core.shot.layout import derive_shot_directory

_MAX_FILE_BYTES = 16_000_000
# The batch sets these parameters of the swap itself, so they are not keys of the file.
_RESERVED_PARAMETERS = ("overwrite", "train_only")
_CHUNK_FRAMES = Parameter(
    "chunk_frames", int, Option("The frame count of one composite task.", bounds=(1, 10**9)), 50, is_positional=False
)


@dataclass(frozen=True)
class ShotEntry:
    """One shot of a batch file."""

    arguments: dict[str, Any]
    """The arguments of `swap_face` that differ from their defaults, by parameter name. Paths are absolute."""
    chunk_frame_count: int

    @property
    def shot_directory(self) -> Path:
        return self.arguments.get("shot") or derive_shot_directory(self.arguments["output"])


def read_batch_file(path: Path, swap_parameters: Mapping[str, Parameter]) -> list[ShotEntry]:
    """Read the shot entries of the batch file at `path`, and validate them against `swap_parameters`.

    Keys above the first `[[shots]]` are defaults for every shot. Relative paths are resolved against the directory of
    `path`.
    """
    defaults, tables = _read_tables(path)
    parameters = {
        _get_key(parameter): parameter
        for parameter in (*swap_parameters.values(), _CHUNK_FRAMES)
        if parameter.name not in _RESERVED_PARAMETERS
    }
    entries = []
    shot_numbers_by_output: dict[Path, int] = {}
    for shot_number, table in enumerate(tables, 1):
        try:
            entry = _parse_entry(_normalize_keys(defaults) | _normalize_keys(table), parameters, path.absolute().parent)
        except UserError as error:
            raise UserError(
                format_message("{}: shot {}: {}", path, shot_number, format_for_batch(error.message))
            ) from error
        for output_path in filter(
            None, (entry.arguments["output"], entry.arguments.get("passes"), entry.shot_directory)
        ):
            first_shot_number = shot_numbers_by_output.setdefault(output_path.resolve(), shot_number)
            if first_shot_number != shot_number:
                raise UserError(f"{path}: shots {first_shot_number} and {shot_number} would both write {output_path}")
        entries.append(entry)
    return entries


def format_for_batch(text: str) -> str:
    """Return `text` with its references to the parameters of a swap spelled as keys of the batch file."""

    def format_reference(reference: Reference) -> str | Reference:
        is_key = reference.kind == "parameter" and reference.name not in _RESERVED_PARAMETERS
        return f"'{get_option_name(reference.name)}'" if is_key else reference

    return replace_references(text, format_reference)


def _read_tables(path: Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the top-level keys of the batch file, and its `[[shots]]` tables."""
    with path.open("rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise UserError(f"{path}: exceeds the limit of {_MAX_FILE_BYTES // 10**6} MB for a batch file")
    try:
        defaults = tomllib.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not TOML in UTF-8 ({error})") from error
    tables = defaults.pop("shots", None)
    if not (tables and isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise UserError(f"{path}: it lists no shots; start each with a line [[shots]]")
    return defaults, tables


def _get_key(parameter: Parameter) -> str:
    """Return the key of `parameter`. An option that defaults to True is negated, as it is on the command line."""
    return ("no_" if parameter.default is True else "") + get_option_name(parameter.name)


def _normalize_keys(table: dict[str, Any]) -> dict[str, Any]:
    """Return `table` with hyphens in its keys replaced by underscores, so `skin-tone` is accepted for `skin_tone`."""
    return {key.replace("-", "_"): value for key, value in table.items()}


def _parse_entry(table: Mapping[str, Any], parameters: Mapping[str, Parameter], directory: Path) -> ShotEntry:
    # An unknown key is reported first, because a misspelled key is the likely cause of a missing one.
    if unknown_keys := [key for key in table if key not in parameters]:
        raise UserError(f"{unknown_keys[0]!r}: no such key")
    arguments = {}
    for key, parameter in parameters.items():
        if key not in table:
            if parameter.is_required:
                raise UserError(f"{key!r} is required")
            continue
        value = parameter.validate_value(table[key])
        value = not value if parameter.default is True else _resolve_value(key, value, parameter.option, directory)
        if value != parameter.default:
            arguments[parameter.name] = value
    chunk_frame_count = arguments.pop(_CHUNK_FRAMES.name, _CHUNK_FRAMES.default)
    return ShotEntry(arguments, chunk_frame_count)


def _resolve_value(key: str, value: Any, option: Option, directory: Path) -> Any:
    """Return `value` with its paths resolved against `directory`. Reject text that a command line cannot hold."""
    if isinstance(value, list):
        return [_resolve_value(key, item, option, directory) for item in value]
    if not isinstance(value, str):
        return value
    if not option.is_path:
        if "\0" in value:
            raise UserError(f"{key!r} contains a null character")
        return value
    if not value.isprintable():
        raise UserError(f"{key!r} contains a control character; write Windows paths in 'single quotes'")
    path = Path(value)
    return directory / (path.expanduser() if path.parts[:1] == ("~",) else path)
