"""Explicit keys for dataclass fields that are written to files or hashed, so that renaming a field changes neither."""

from __future__ import annotations

import dataclasses
import typing
from typing import Any, NamedTuple


@dataclasses.dataclass(frozen=True)
class Key:
    """The stored name of a field, declared as `Annotated[Tensor, Key("name")]`. A released name never changes."""

    name: str
    optional: bool = False
    """True for a field that was added after its file format or cache key was released.

    A file may lack it, and a cache key omits it while it has its default value, so existing shots stay up to date.
    """


class StoredField(NamedTuple):
    field: dataclasses.Field[Any]
    key: Key
    value_type: Any


def get_stored_fields(record_type: Any) -> list[StoredField]:
    """Return the fields of the dataclass `record_type` with their keys. Raise TypeError if a field has no `Key`."""
    hints, stored_fields = typing.get_type_hints(record_type, include_extras=True), []
    for field in dataclasses.fields(record_type):
        match typing.get_args(hints[field.name]):
            case (value_type, Key() as key):
                stored_fields.append(StoredField(field, key, value_type))
            case _:
                raise TypeError(f"{record_type.__name__}.{field.name} is stored, so its annotation needs a Key")
    return stored_fields
