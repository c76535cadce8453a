"""The commands that turn a plate into a comp: a whole swap, and the reuse of a finished avatar."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from gswap_core import progress
from gswap_core.errors import UserError
from gswap_core.jobs.commands import option_types as options
from gswap_core.jobs.commands.arguments import (
    find_and_report_networks,
    open_and_report_plate,
    resolve_device,
    resolve_preset,
    to_optional_path,
)
from gswap_core.jobs.commands.option_types import PathInput, make_path_option, to_paths
from gswap_core.messages import format_message
from gswap_core.options import Option, define_command

if TYPE_CHECKING:
    from gswap_core.jobs.composite import CompositeResult


@define_command
def swap_face(
    plate: options.Plate,
    *,
    sources: options.Sources,
    consent: options.Consent,
    output: options.Output,
    shot: options.NewShot = None,
    preset: options.Preset = "standard",
    frames: options.Frames = None,
    colorspace: options.Colorspace = None,
    holdout: options.Holdout = None,
    auto_holdout: options.AutoHoldout = True,
    passes: options.Passes = None,
    face: options.Face = None,
    head: options.Head = None,
    whole_head: options.WholeHead = False,
    strength: options.Strength = None,
    skin_tone: options.SkinTone = None,
    train_steps: options.TrainSteps = None,
    identity_steps: options.IdentitySteps = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    train_only: Annotated[bool, Option("Stop before compositing, so that a farm can composite in chunks.")] = False,
) -> CompositeResult:
    """Replace the face in a plate: track, train, transfer the identity and composite.

    Steps that are up to date in the shot are skipped. With `train_only`, the result lists no files.
    """
    from gswap_core.jobs.composite import CompositeResult, composite
    from gswap_core.jobs.swap import prepare
    from gswap_core.shot import open_shot
    from gswap_core.shot.layout import derive_shot_directory

    settings = resolve_preset(
        preset,
        auto_holdout=auto_holdout,
        face=face,
        train_steps=train_steps,
        identity_steps=identity_steps,
        strength=strength,
        skin_tone=skin_tone,
        whole_head=whole_head,
    )
    output, passes, torch_device = Path(output), to_optional_path(passes), resolve_device(device)
    opened_plate = open_and_report_plate(plate, frames, colorspace)
    shot_directory = to_optional_path(shot) or derive_shot_directory(output)
    with open_shot(shot_directory, create=True) as opened_shot:
        opened_shot.manifest.preset = preset
        prepare(
            opened_shot,
            opened_plate,
            to_paths(sources),
            consent,
            output,
            settings,
            find_and_report_networks(),
            head_file=to_optional_path(head),
            overwrite=overwrite,
            holdout=to_optional_path(holdout),
            passes=passes,
            device=torch_device,
        )
        if train_only:
            result = CompositeResult(files=[], unmodified_frames=[], missed_frames=[])
        else:
            result = composite(opened_shot, output, settings.composite, overwrite=overwrite, passes=passes)
    progress.log_message(("" if train_only else f"Wrote {output}. ") + f"The shot is in {shot_directory}.")
    return result


@define_command
def reuse_avatar(
    source_shot: Annotated[PathInput, make_path_option("The shot directory that has the swapped avatar.", "DIR")],
    plate: options.Plate,
    *,
    output: options.Output,
    shot: options.NewShot = None,
    consent: Annotated[
        str | None, Option("The consent reference. By default, that of the source shot.", "TEXT")
    ] = None,
    frames: options.Frames = None,
    face: options.Face = None,
    colorspace: options.Colorspace = None,
    holdout: options.Holdout = None,
    auto_holdout: options.AutoHoldout = True,
    passes: options.Passes = None,
    whole_head: options.WholeHead = False,
    overwrite: options.Overwrite = False,
) -> CompositeResult:
    """Composite a swapped avatar into another shot of the same performer, with tracking and relighting only."""
    from gswap_core.jobs.reuse import reuse
    from gswap_core.shot import open_shot
    from gswap_core.shot.layout import derive_shot_directory

    opened_plate = open_and_report_plate(plate, frames, colorspace)
    shot_directory = to_optional_path(shot) or derive_shot_directory(Path(output))
    if shot_directory.resolve() == Path(source_shot).resolve():
        raise UserError(format_message("{}: this is the source shot; set {shot} to another directory", shot_directory))
    with open_shot(source_shot, read_only=True) as opened_source, open_shot(shot_directory, create=True) as opened_shot:
        preset = opened_shot.manifest.preset = opened_source.manifest.preset
        settings = resolve_preset(preset, auto_holdout=auto_holdout, face=face, whole_head=whole_head)
        result = reuse(
            opened_shot,
            opened_source,
            opened_plate,
            Path(output),
            settings,
            find_and_report_networks(),
            consent=consent,
            overwrite=overwrite,
            holdout=to_optional_path(holdout),
            passes=to_optional_path(passes),
        )
    progress.log_message(f"Wrote {output}. The shot is in {shot_directory}.")
    return result
