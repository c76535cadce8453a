"""Loading of plates as movie clips, aligned to their source frame numbers, and of the core's output as images."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

import bpy

from ..errors import UserError
from ..shot import Plate

_PLACEHOLDER_PATTERN = re.compile(r"(.*)(?:(?<!#)#+|%\d{0,2}d)(.*)")
_NUMBERED_STEM_PATTERN = re.compile(r"(.*?)([0-9]+)([^0-9]*)")


def load_plate(plate: Plate) -> bpy.types.MovieClip:
    file = plate.path if plate.is_video else find_frame_file(plate.path, plate.frame_range[0])
    if not file.is_file():
        raise UserError(f"{plate.path} is missing")
    try:
        clip = bpy.data.movieclips.load(str(file), check_existing=False)
    except RuntimeError as error:
        raise UserError(f"{file}: Blender cannot read it") from error
    # The core's frame numbers for a video are zero-based.
    clip.frame_start = 0 if plate.is_video else plate.frame_range[0]
    # Blender raises TypeError for color space names that the core supports but its OpenColorIO config lacks.
    with suppress(TypeError):
        clip.colorspace_settings.name = plate.colorspace or clip.colorspace_settings.name
    make_path_relative(clip)
    return clip


def load_output_image(
    old_image: bpy.types.Image | None, path: Path, first_frame: int, last_frame: int
) -> bpy.types.Image:
    """Load the image, sequence or video at `path`, remap all users of `old_image` to it, and remove `old_image`."""
    image = bpy.data.images.load(str(path if path.is_file() else find_frame_file(path, first_frame)))
    if last_frame > first_frame and image.source == "FILE":
        image.source = "SEQUENCE"
    make_path_relative(image)
    if old_image:
        old_image.user_remap(image)
        bpy.data.images.remove(old_image)
    return image


def make_path_relative(data_block: bpy.types.MovieClip | bpy.types.Image) -> None:
    """Make the path of `data_block` relative to the .blend file, so that both can be moved together.

    The path is unchanged if the .blend file is unsaved or on a different drive.
    """
    if bpy.data.filepath and Path(data_block.filepath).anchor == Path(bpy.data.filepath).anchor:
        data_block.filepath = bpy.path.relpath(data_block.filepath)


def find_frame_file(sequence_path: Path, frame_number: int) -> Path:
    """Return the file for `frame_number` in an image sequence, or `sequence_path` if there is no match.

    As in the core, `sequence_path` may be a directory, a pattern or any frame's file.
    """
    if sequence_path.is_dir():
        directory = sequence_path
        prefix_pattern = r"[^.].*?(?<![0-9])|"
        suffix_pattern = r"[^0-9]*\.(?i:png|exr|dpx|tiff?|jpe?g)"
    elif not sequence_path.exists() and (match := _PLACEHOLDER_PATTERN.fullmatch(sequence_path.name)):
        directory, prefix_pattern, suffix_pattern = sequence_path.parent, re.escape(match[1]), re.escape(match[2])
    elif match := _NUMBERED_STEM_PATTERN.fullmatch(sequence_path.stem):
        directory = sequence_path.parent
        prefix_pattern = re.escape(match[1])
        suffix_pattern = re.escape(match[3] + sequence_path.suffix)
    else:
        return sequence_path
    file_name_pattern = re.compile(f"(?:{prefix_pattern})0*{frame_number}{suffix_pattern}")
    files = sorted(directory.iterdir()) if directory.is_dir() else []
    return next((file for file in files if file_name_pattern.fullmatch(file.name)), sequence_path)
