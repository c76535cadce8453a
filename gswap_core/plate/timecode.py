"""SMPTE timecode arithmetic."""

from __future__ import annotations

import re
from fractions import Fraction

_TIMECODE_PATTERN = re.compile(r"(\d\d):(\d\d):(\d\d)([:;.])(\d{2,3})")
# SMPTE ST 12 stores each timecode digit in four bits, with flags in the unused bits of the tens digits.
_DIGIT_MASK, _DROP_FRAME_FLAG = 0x3F7F7F3F, 0x40


def advance_timecode(timecode: str, frame_offset: int, frame_rate: Fraction) -> str:
    """Return `timecode` advanced by `frame_offset` frames, or unchanged if it is not a valid timecode.

    A semicolon separator indicates drop-frame timecode.
    """
    match = _TIMECODE_PATTERN.fullmatch(timecode)
    if match is None:
        return timecode
    hour, minute, second, frame = (int(match[group]) for group in (1, 2, 3, 5))
    nominal_rate = max(round(frame_rate), 1)
    # Drop-frame timecode skips this many frame numbers at the start of each minute, except every tenth minute.
    dropped_per_minute = 0 if match[4] == ":" else nominal_rate // 15
    total_minutes = hour * 60 + minute
    frame_count = (
        (total_minutes * 60 + second) * nominal_rate
        + frame
        - dropped_per_minute * (total_minutes - total_minutes // 10)
        + frame_offset
    )
    ten_minute_count, remaining_frame_count = divmod(frame_count, 600 * nominal_rate - 9 * dropped_per_minute)
    nominal_frame_count = frame_count + dropped_per_minute * (
        9 * ten_minute_count
        + max(remaining_frame_count - dropped_per_minute, 0) // (60 * nominal_rate - dropped_per_minute)
    )
    total_seconds, frame = divmod(nominal_frame_count, nominal_rate)
    return (
        f"{total_seconds // 3600 % 24:02d}:{total_seconds // 60 % 60:02d}:{total_seconds % 60:02d}{match[4]}{frame:02d}"
    )


def pack_timecode(timecode: str) -> int | None:
    """Pack `timecode` as EXR and DPX store it. Return None if it is invalid or its frame field exceeds 39."""
    match = _TIMECODE_PATTERN.fullmatch(timecode)
    if match is None or (digits := int("".join(match.group(1, 2, 3, 5)), 16)) & ~_DIGIT_MASK or len(match[5]) > 2:
        return None
    return digits | (0 if match[4] == ":" else _DROP_FRAME_FLAG)


def unpack_timecode(packed_timecode: int) -> str | None:
    digits = f"{packed_timecode & _DIGIT_MASK:08x}"
    timecode = (
        f"{digits[:2]}:{digits[2:4]}:{digits[4:6]}{';' if packed_timecode & _DROP_FRAME_FLAG else ':'}{digits[6:]}"
    )
    return timecode if digits.isdecimal() else None
