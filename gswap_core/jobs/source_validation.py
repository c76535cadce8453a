"""Validation of the consent reference and of the number of source photos. This module has no slow imports."""

from __future__ import annotations

from collections.abc import Sized

from gswap_core.errors import UserError
from gswap_core.messages import format_message

MAX_PHOTO_COUNT = 32


def validate_consent(consent: str) -> None:
    """Raise `UserError` if `consent` is blank or cannot be encoded as UTF-8."""
    if not consent.strip():
        raise UserError(format_message("{consent} is empty: give your reference to the performers' signed releases"))
    if not consent.isprintable() and consent.encode("utf-8", "ignore").decode() != consent:
        raise UserError(format_message("{consent} is not valid text"))


def validate_photo_count(photos: Sized) -> None:
    """Raise `UserError` unless there are 1 to `MAX_PHOTO_COUNT` `photos`."""
    if not 1 <= len(photos) <= MAX_PHOTO_COUNT:
        raise UserError(format_message("{sources} takes 1 to {} photos, not {}", MAX_PHOTO_COUNT, len(photos)))
