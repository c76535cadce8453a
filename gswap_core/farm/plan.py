"""Conversion of a batch file entry to `gswap` command lines."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gswap_core.farm.batch_file import ShotEntry
from gswap_core.options import format_flag
from gswap_core.plate import open_plate
from gswap_core.plate.readers.image_reader import LOSSLESS_FORMATS
from gswap_core.utils.frame_range import parse_frame_range

# The parameters of a swap that its composite commands also need. The shot records the others.
_COMPOSITE_PARAMETERS = ("output", "passes", "whole_head")

Command = tuple[str, ...]
"""The command-line arguments that follow `gswap`."""


@dataclass(frozen=True)
class ShotPlan:
    training_command: Command
    chunk_commands: list[Command]
    """The composite commands. They can run concurrently and in any order after `training_command` has finished."""


def plan_shot(entry: ShotEntry, overwrite: bool) -> ShotPlan:
    """Return the training and composite commands for `entry`.

    A video cannot be written in parts, so a video output is a single chunk.
    """
    options: dict[str, Any] = entry.arguments | {"shot": entry.shot_directory}
    plate_path = options.pop("plate")
    plate = open_plate(plate_path, parse_frame_range(options.get("frames")), options.get("colorspace"))
    is_sequence = options["output"].suffix.lower() in LOSSLESS_FORMATS
    chunk_size = entry.chunk_frame_count if is_sequence else len(plate.frame_numbers)
    composite_options = {name: options[name] for name in _COMPOSITE_PARAMETERS if name in options}
    if overwrite:
        options["overwrite"] = composite_options["overwrite"] = True

    chunk_commands: list[Command] = []
    for start_index in range(0, len(plate.frame_numbers), chunk_size):
        chunk = plate.frame_numbers[start_index : start_index + chunk_size]
        chunk_options = _format_options(frames=f"{chunk[0]}-{chunk[-1]}", **composite_options, skip_finished=True)
        chunk_commands.append(("composite", str(entry.shot_directory), *chunk_options))
    return ShotPlan(("swap", str(plate_path), *_format_options(**options, train_only=True)), chunk_commands)


def _format_options(**options: object) -> list[str]:
    """Format `options`, which are keyed by parameter name and differ from their defaults, as command-line arguments."""
    arguments = []
    for name, value in options.items():
        if isinstance(value, bool):
            arguments.append(format_flag(name if value else f"no_{name}"))
        elif isinstance(value, list):
            arguments += [format_flag(name), *map(str, value)] if value else []
        else:
            # The `=` form prevents a value that starts with a dash from being parsed as an option.
            arguments.append(f"{format_flag(name)}={value}")
    return arguments
