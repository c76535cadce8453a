"""Messages that name parameters and commands, which each interface spells in its own way.

The library writes `overwrite` and `track_shot`. The command line shows `--overwrite` and `gswap track`, and Blender
shows the labels of its fields and buttons.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from string import Formatter
from typing import Literal, NamedTuple, Self


class Reference(NamedTuple):
    """The name of a function of the top-level API, or of one of its parameters."""

    kind: Literal["parameter", "command"]
    name: str


class Message(str):
    """A string in the Python API's spelling that also records which of its `parts` are references."""

    parts: tuple[str | Reference, ...]

    @classmethod
    def from_parts(cls, parts: Iterable[str | Reference]) -> Self:
        """Concatenate `parts`. A part that is itself a `Message` keeps its references."""
        flattened = tuple(item for part in parts for item in (part.parts if isinstance(part, Message) else [part]))
        message = cls("".join(f"`{part.name}`" if isinstance(part, Reference) else part for part in flattened))
        message.parts = flattened
        return message


def format_message(template: str, *values: object) -> Message:
    """Fill `template`, in which `{}` is the next of `values`, `{name}` a parameter and `{name()}` a command.

    Paths and other user text belong in `values`, which are never searched for references.
    """
    formatter, remaining_values = Formatter(), iter(values)
    parts: list[str | Reference] = []
    for literal, name, format_spec, conversion in formatter.parse(template):
        parts.append(literal)
        if name:
            parts.append(Reference("command", name[:-2]) if name.endswith("()") else Reference("parameter", name))
        elif name is not None:
            value = formatter.convert_field(next(remaining_values), conversion)
            parts.append(value if isinstance(value, Message | Reference) else format(value, format_spec or ""))
    return Message.from_parts(part for part in parts if part)


def replace_references(text: str, replace: Callable[[Reference], str | Reference]) -> Message:
    """Return `text` with each of its references replaced by the result of `replace`. A plain string has none."""
    parts = Message.from_parts([text]).parts
    return Message.from_parts(replace(part) if isinstance(part, Reference) else part for part in parts)
