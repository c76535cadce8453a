"""Reader for ARKit blendshape curves in CSV files saved by Live Link Face or a spreadsheet."""

from __future__ import annotations

import csv
import math
import re
from pathlib import Path

import numpy as np
import roma
import torch

from gswap_core.animate.arkit import arkit_to_performance
from gswap_core.animate.reenact import Driver
from gswap_core.errors import UserError
from gswap_core.head.model import NECK, HeadModel
from gswap_core.messages import format_message
from gswap_core.utils.array_reader import wrap_read_errors

_DEFAULT_FRAME_RATE, _TIMECODE_FRAME_RATES = 60, (24, 25, 30, 48, 50, 60, 120)
_TIMECODE_PATTERN = re.compile(r"(\d{1,2}):(\d\d):(\d\d)[:;](\d{1,3}(?:[.,]\d+)?)")
_SECONDS_PER_DAY = 24 * 3600
_DELIMITERS = ",;\t"
# Name prefixes of the curve columns. The contents of other columns are not validated.
_CURVE_PREFIXES = ("brow", "cheek", "eye", "head", "jaw", "mouth", "nose", "tongue")
_MAX_BLENDSHAPE_WEIGHT, _MAX_ANGLE = 2, math.tau

# A CSV row: its line number in the file, and its cells keyed by column name.
_Row = tuple[int, dict[str, str]]


def read_livelink_csv(path: Path, head: HeadModel, frame_rate: float | None) -> Driver:
    """Read the CSV file at `path` as a driver for `head`.

    If `frame_rate` is set, it determines the time of each row, and the timecodes are ignored.
    """
    column_names, table = _read_table(path)
    curve_names = [name for name in column_names if name.startswith(_CURVE_PREFIXES)]
    # Rows recorded while face tracking was lost have no curve values.
    row_indices = [row_index for row_index, (_, cells) in enumerate(table) if any(map(cells.get, curve_names))]
    if not row_indices:
        raise UserError(f"{path}: no row contains curve values")
    rows = [table[row_index] for row_index in row_indices]
    curves = {name: torch.tensor([_parse_curve_value(path, row, name) for row in rows]) for name in curve_names}

    performance = arkit_to_performance(head, curves)
    pitch, yaw, roll = (curves.get(f"head{axis}", torch.zeros(len(rows))) for axis in ("pitch", "yaw", "roll"))
    performance.pose[:, NECK] = roma.euler_to_rotvec("xyz", [-pitch, -yaw, roll])
    times = (
        _compute_row_times(path, rows)
        if "timecode" in column_names and not frame_rate
        else np.array(row_indices) / (frame_rate or _DEFAULT_FRAME_RATE)
    )
    # Timecodes can repeat, so keep only the rows whose time strictly increases.
    increasing_indices = torch.from_numpy(np.flatnonzero(np.diff(np.maximum.accumulate(times), prepend=-np.inf) > 0))
    return Driver(
        torch.from_numpy(times)[increasing_indices], performance[increasing_indices], head.template, is_absolute=True
    )


def _read_table(path: Path) -> tuple[list[str], list[_Row]]:
    """Return the column names, lowercased and without spaces or underscores, and the non-blank data rows."""
    with wrap_read_errors(path):
        lines = path.read_text("utf-8-sig").splitlines()
        for delimiter in _DELIMITERS:
            reader = csv.reader(lines, delimiter=delimiter)
            for header in reader:
                if "jawopen" in (column_names := [re.sub(r"[\s_]", "", name).lower() for name in header]):
                    rows = ((reader.line_num, map(str.strip, row)) for row in reader if row)
                    return column_names, [
                        (line_number, dict(zip(column_names, cells, strict=False))) for line_number, cells in rows
                    ]
    raise UserError(f"{path}: truncated, or not ARKit curves (no JawOpen column)")


def _parse_curve_value(path: Path, row: _Row, column_name: str) -> float:
    """Parse the cell of `row` in column `column_name`, and validate its range.

    Valid values are below 1000, so a comma is always a decimal separator.
    """
    line_number, cell = row[0], row[1].get(column_name, "")
    try:
        value = float(cell.replace(",", "."))
    except ValueError:
        value = math.nan
    is_angle = column_name.startswith("head")
    if not abs(value) <= (_MAX_ANGLE if is_angle else _MAX_BLENDSHAPE_WEIGHT):
        expected = "angle in radians" if is_angle else "number from 0 to 1"
        raise UserError(f"{path}: line {line_number}: {column_name[:40]!r} is {cell[:40]!r}, not a finite {expected}")
    return value


def _compute_row_times(path: Path, rows: list[_Row]) -> np.ndarray:
    """Return the time of each row in seconds, relative to the first row.

    The file does not store the timecode's frame rate, so it is inferred from the largest frame field.
    """
    hours, minutes, whole_seconds, frame_fields = np.array([_parse_timecode(path, row) for row in rows]).T
    seconds_of_day = hours * 3600 + minutes * 60 + whole_seconds
    # Wrap the difference, since a recording may cross midnight.
    half_day = _SECONDS_PER_DAY / 2
    whole_seconds = (seconds_of_day - seconds_of_day[0] + half_day) % _SECONDS_PER_DAY - half_day
    rate_lower_bound = frame_fields.max() if whole_seconds.any() else max(frame_fields.max(), _DEFAULT_FRAME_RATE - 1)
    frame_rate = next((rate for rate in _TIMECODE_FRAME_RATES if rate > rate_lower_bound), int(rate_lower_bound) + 1)
    times = whole_seconds + (frame_fields - frame_fields[0]) / frame_rate
    if (is_decreasing := times < np.maximum.accumulate(times) - 2 / frame_rate).any():
        line_number = rows[is_decreasing.argmax()][0]
        template = "{}: line {}: the timecode decreases; sort the rows, or pass {driver_rate}"
        raise UserError(format_message(template, path, line_number))
    return times


def _parse_timecode(path: Path, row: _Row) -> list[float]:
    """Return the hours, minutes, seconds and frames fields of the timecode in `row`."""
    line_number, cell = row[0], row[1].get("timecode", "")
    if not (match := _TIMECODE_PATTERN.fullmatch(cell)):
        template = "{}: line {}: {!r} is not a timecode; pass the frame rate in {driver_rate}"
        raise UserError(format_message(template, path, line_number, cell[:40]))
    return [float(field.replace(",", ".")) for field in match.groups()]
