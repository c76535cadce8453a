"""The commands that import other programs' tracks and export standard formats."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from gswap_core import progress
from gswap_core.errors import UserError
from gswap_core.exchange.choices import ExportFormat, Stage
from gswap_core.jobs.commands import option_types as options
from gswap_core.jobs.commands.arguments import (
    find_and_report_networks,
    open_and_report_plate,
    resolve_animation,
    resolve_preset,
    to_optional_path,
)
from gswap_core.jobs.commands.option_types import PathInput, make_path_option
from gswap_core.messages import format_message
from gswap_core.networks.store import ModelPaths
from gswap_core.options import Option, define_command
from gswap_core.utils.frame_range import parse_frame_range


@define_command
def import_track(
    path: Annotated[PathInput, make_path_option("A tracker's file or directory, or a mesh sequence.")],
    *,
    shot: options.Shot,
    head: options.Head = None,
    plate: Annotated[
        PathInput | None, make_path_option("The clip that was tracked. Training needs it.", "PLATE")
    ] = None,
    frames: options.Frames = None,
    colorspace: options.Colorspace = None,
    preset: options.Preset = "standard",
    auto_holdout: options.AutoHoldout = True,
    crop: Annotated[PathInput | None, make_path_option("bbox.pt, or crop_ymin_ymax_xmin_xmax.npy.", "FILE")] = None,
    camera: Annotated[
        PathInput | None, make_path_option("A transforms.json, for a track with no camera.", "FILE")
    ] = None,
    camera_id: Annotated[str | None, Option("The ID of the plate's camera in a multi-camera track.", "ID")] = None,
    track_rate: Annotated[float | None, Option("The track's frame rate, if it cannot be inferred.", "FPS")] = None,
    overwrite: Annotated[bool, Option("Replace the track of a shot that has been trained.")] = False,
) -> None:
    """Create a shot from VHAP, GaussianAvatars, metrical-tracker, Pixel3DMM, plain parameters or meshes."""
    from gswap_core.exchange.data import Hints
    from gswap_core.jobs import importing
    from gswap_core.shot import open_shot

    if not plate and (frames or colorspace or crop or track_rate):
        raise UserError(format_message("{frames}, {colorspace}, {crop} and {track_rate} need {plate}"))
    opened_plate = open_and_report_plate(plate, frames, colorspace) if plate else None
    settings = resolve_preset(preset, auto_holdout=auto_holdout).track
    hints = Hints(to_optional_path(crop), to_optional_path(camera), camera_id, track_rate)
    with open_shot(shot, create=True) as opened_shot:
        opened_shot.manifest.preset = preset
        networks = find_and_report_networks() if plate else ModelPaths()
        importing.import_track(
            opened_shot, Path(path), to_optional_path(head), opened_plate, settings, networks, hints, overwrite
        )
    next_step = "The next step is {train_avatar()}." if plate else "Training needs {plate}."
    progress.log_message(format_message("The shot is in {}. " + next_step, shot))


@define_command
def export_shot(
    shot: options.Shot,
    *,
    format: Annotated[ExportFormat, Option("The posed head, world-space splats, or parameters and camera.")],
    output: Annotated[PathInput, make_path_option("A directory or a pattern such as head.####.obj; for npz, a file.")],
    stage: Annotated[
        Stage | None, Option("The step to export. By default the track, or for ply the last step.")
    ] = None,
    frames: options.Frames = None,
    animation: options.Keyframes = None,
    overwrite: options.Overwrite = False,
) -> list[Path]:
    """Write the head mesh, the splats or the parameters of every frame for other programs.

    Return the written files.
    """
    from gswap_core.jobs.export import export
    from gswap_core.shot import open_shot

    output = Path(output)
    if isinstance(animation, str | Path) and output.exists() and output.samefile(animation):
        raise UserError(f"{output}: would overwrite the input {animation}")
    with open_shot(shot, read_only=True) as opened_shot:
        keyframes = resolve_animation(animation, opened_shot)
        files = export(opened_shot, format, output, stage, parse_frame_range(frames), keyframes, overwrite)
    progress.log_message(f"Wrote {output}.")
    return files
