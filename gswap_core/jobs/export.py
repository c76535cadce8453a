"""Export job: write a shot's head meshes, splats or parameters in formats that other programs read."""

from __future__ import annotations

import io
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from gswap_core import progress
from gswap_core.avatar.data import Animation
from gswap_core.errors import UserError
from gswap_core.exchange.choices import ExportFormat, Stage
from gswap_core.exchange.exporters import encode_obj_frames, encode_ply_frames
from gswap_core.exchange.flame_npz import build_parameter_arrays
from gswap_core.messages import format_message
from gswap_core.plate import make_provenance_tags
from gswap_core.plate.sequence_pattern import SequencePattern
from gswap_core.plate.validation import check_output_paths
from gswap_core.shot import Shot
from gswap_core.shot.outputs import record_outputs
from gswap_core.utils.atomic_write import write_atomically


def export(
    shot: Shot,
    export_format: ExportFormat,
    out: Path,
    stage: Stage | None = None,
    frames: tuple[int, int] | None = None,
    animation: Animation | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Export the shot to `out` in `export_format`, and return the written files.

    Without `stage`, splats come from the swapped avatar if there is one, and meshes and parameters from the track.
    """
    head, track = shot.head(), shot.track()
    stage = stage or ("track" if export_format != "ply" else "swapped" if shot.is_up_to_date("swapped") else "avatar")
    if (export_format, stage == "track") in (("ply", True), ("npz", False)):
        raise UserError(
            format_message(
                "{stage} {} cannot be exported as {}: ply needs an avatar, and npz the track", stage, export_format
            )
        )
    avatar = None if stage == "track" else shot.swapped() if stage == "swapped" else shot.avatar()
    tags = make_provenance_tags(avatar.consent_id, over_plate=False) if avatar and stage == "swapped" else {}
    keyframes = _select_frame_range(shot, animation or Animation.tracked(track), frames)
    files = _resolve_output_paths(out, export_format, keyframes.frame_numbers.tolist())
    check_output_paths(files, list(shot.directory.glob("*.np[yz]")))

    contents: Iterable[bytes]
    if export_format == "npz":
        arrays = build_parameter_arrays(head, track.identity, track.neutral_vertices, keyframes)
        if shot.manifest.plate:
            arrays["fps"] = np.divide(*shot.manifest.plate.rate)
        np.savez_compressed(buffer := io.BytesIO(), allow_pickle=False, **arrays)
        contents = [buffer.getvalue()]
    elif avatar and export_format == "ply":
        contents = encode_ply_frames(head, avatar, keyframes.performance, track.camera, tags)
    else:
        contents = encode_obj_frames(
            avatar.rig(head) if avatar else replace(head, template=track.neutral_vertices), keyframes.performance, tags
        )
    with record_outputs(shot.directory, files, overwrite) as write_context, ExitStack() as stack:
        for file, content in zip(progress.report_progress(files, "Exporting"), contents, strict=True):
            stack.enter_context(write_atomically(file, write_context)).write_bytes(content)
    return files


def _select_frame_range(shot: Shot, keyframes: Animation, frame_range: tuple[int, int] | None) -> Animation:
    if frame_range is None:
        return keyframes
    in_range = (keyframes.frame_numbers >= frame_range[0]) & (keyframes.frame_numbers <= frame_range[1])
    if not in_range.any():
        raise UserError(f"{shot.directory}: the shot has no frame in the range {frame_range[0]}-{frame_range[1]}")
    return keyframes[in_range]


def _resolve_output_paths(out: Path, export_format: ExportFormat, frame_numbers: list[int]) -> list[Path]:
    """Return the output paths for `frame_numbers`. `out` is a file, a pattern such as head.####.obj, or a directory."""
    if out.suffix.lower() != f".{export_format}":
        if export_format == "npz" or (out.suffix and not out.is_dir()) or SequencePattern.from_placeholder(out):
            raise UserError(f"{out}: the name must end in .{export_format}")
        out = out / f"####.{export_format}"
    if export_format != "npz" and (pattern := SequencePattern.from_placeholder(out)):
        return [pattern.format_path(frame_number) for frame_number in frame_numbers]
    if export_format != "npz" and len(frame_numbers) > 1:
        raise UserError(
            f"{out}: one file name for {len(frame_numbers)} frames; use a directory or ####.{export_format}"
        )
    return [out]
