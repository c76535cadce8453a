"""File name patterns of image sequences."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize


@dataclass(frozen=True)
class SequencePattern:
    directory: Path
    prefix: str
    min_digit_count: int
    """Minimum number of digits, to which frame numbers are zero-padded."""
    suffix: str

    @staticmethod
    def from_placeholder(path: Path) -> SequencePattern | None:
        """Parse the last `####` or `%04d` placeholder in the name of `path`, or return None if there is none."""
        match = re.fullmatch(r"(.*)(?:(?<!#)(#+)|%(\d{0,2})d)(.*)", path.name)
        if match is None:
            return None
        prefix, hashes, width, suffix = match.groups()
        return SequencePattern(path.parent, prefix, len(hashes) if hashes else int(width or 1), suffix)

    @staticmethod
    def from_frame_path(path: Path) -> SequencePattern | None:
        """Derive the pattern from one frame's `path`, whose last group of digits is the frame number."""
        match = re.fullmatch(r"(.*?)([0-9]+)([^0-9]*)", path.stem)
        if match is None:
            return None
        return SequencePattern(path.parent, match[1], len(match[2]), match[3] + path.suffix)

    def format_path(self, frame_number: int) -> Path:
        return self.directory / f"{self.prefix}{frame_number:0{self.min_digit_count}d}{self.suffix}"

    def list_existing_frames(self) -> list[tuple[int, Path]]:
        """Return the frame numbers and paths of the matching files, with any zero padding, in numeric order."""
        # Normalize to NFC: macOS stores accented characters decomposed, while keyboard input is precomposed.
        name_regex = re.compile(normalize("NFC", f"{re.escape(self.prefix)}([0-9]+){re.escape(self.suffix)}"))
        matches = ((name_regex.fullmatch(normalize("NFC", file.name)), file) for file in self.directory.iterdir())
        return sorted((int(match[1]), file) for match, file in matches if match)


def has_matching_file(path: Path) -> bool:
    """Return whether `path` exists or is a pattern that matches an existing frame."""
    pattern = SequencePattern.from_placeholder(path)
    return path.exists() or bool(pattern and pattern.directory.is_dir() and pattern.list_existing_frames())
