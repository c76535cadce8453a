"""The commands that each run one step of a swap."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from gswap_core import progress
from gswap_core.errors import UserError
from gswap_core.jobs.commands import option_types as options
from gswap_core.jobs.commands.arguments import (
    find_and_report_networks,
    open_and_report_plate,
    resolve_animation,
    resolve_device,
    resolve_preset,
    to_optional_path,
)
from gswap_core.jobs.commands.option_types import PathInput, make_path_option, to_paths
from gswap_core.options import Option, define_command
from gswap_core.utils.frame_range import parse_frame_range

if TYPE_CHECKING:
    from gswap_core.jobs.composite import CompositeResult


@define_command
def track_shot(
    plate: options.Plate,
    *,
    shot: options.Shot,
    preset: options.Preset = "standard",
    frames: options.Frames = None,
    colorspace: options.Colorspace = None,
    holdout: options.Holdout = None,
    auto_holdout: options.AutoHoldout = True,
    face: options.Face = None,
    head: options.Head = None,
    overlay: Annotated[PathInput | None, make_path_option("Also write the wireframe over the plate.", "VIDEO")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Detect and matte the face in a plate, and fit the head model to it."""
    from gswap_core.jobs.holdout import update_holdout
    from gswap_core.jobs.track import check_plate_matches_shot, track, write_overlay
    from gswap_core.plate import Holdout, plan_output
    from gswap_core.plate.readers.image_reader import LOSSLESS_FORMATS
    from gswap_core.shot import open_shot
    from gswap_core.shot.outputs import validate_output_paths

    overlay = to_optional_path(overlay)
    if overlay and overlay.suffix.lower() in LOSSLESS_FORMATS:
        raise UserError(f"{overlay}: the overlay must be a video; use a name such as overlay.mp4")
    settings = resolve_preset(preset, auto_holdout=auto_holdout, face=face).track
    opened_plate = open_and_report_plate(plate, frames, colorspace)
    roto = Holdout(Path(holdout), opened_plate) if holdout else None
    with open_shot(shot, create=True) as opened_shot:
        if overlay:
            overlay_files = plan_output(overlay, opened_plate, roto.files if roto else []).files
            validate_output_paths(opened_shot.directory, overlay_files, overwrite)
        if not overwrite:
            check_plate_matches_shot(opened_shot, opened_plate)
        opened_shot.manifest.preset = preset
        track(opened_shot, opened_plate, settings, find_and_report_networks(), to_optional_path(head))
        update_holdout(opened_shot, roto)
        if overlay:
            write_overlay(opened_shot, overlay, overwrite)


@define_command
def train_avatar(
    shot: options.Shot,
    *,
    preset: options.ShotPreset = None,
    steps: options.TrainSteps = None,
    device: options.Device = "auto",
) -> None:
    """Train the performer's avatar on a tracked shot."""
    from gswap_core.jobs.train import train
    from gswap_core.shot import open_shot

    with open_shot(shot) as opened_shot:
        preset = opened_shot.manifest.preset = preset or opened_shot.manifest.preset
        train(opened_shot, resolve_preset(preset, train_steps=steps).avatar, device=resolve_device(device))


@define_command
def transfer_identity(
    shot: options.Shot,
    *,
    sources: options.Sources,
    consent: options.Consent,
    preset: options.ShotPreset = None,
    steps: options.IdentitySteps = None,
    strength: options.Strength = None,
    skin_tone: options.SkinTone = None,
    device: options.Device = "auto",
) -> None:
    """Transfer the identity of the source photos to a trained avatar."""
    from gswap_core.jobs.identity import Source, give_identity
    from gswap_core.shot import open_shot

    with open_shot(shot) as opened_shot:
        # This raises for an untrained shot, before any network is downloaded.
        opened_shot.get_cache_key("avatar")
        preset = opened_shot.manifest.preset = preset or opened_shot.manifest.preset
        settings = resolve_preset(preset, identity_steps=steps, strength=strength, skin_tone=skin_tone).identity
        torch_device = resolve_device(device)
        source = Source.read(to_paths(sources), consent, find_and_report_networks(), device=torch_device)
        give_identity(opened_shot, source, settings, device=torch_device)


@define_command
def composite_shot(
    shot: options.Shot,
    *,
    output: options.Output,
    frames: options.Frames = None,
    animation: options.Keyframes = None,
    holdout: options.Holdout = None,
    auto_holdout: options.AutoHoldout = True,
    passes: options.Passes = None,
    whole_head: options.WholeHead = False,
    overwrite: options.Overwrite = False,
    skip_finished: Annotated[bool, Option("Do nothing if these frames are already written and up to date.")] = False,
) -> CompositeResult:
    """Composite the swapped avatar over the plate."""
    from gswap_core.jobs.composite import composite
    from gswap_core.shot import open_shot

    with open_shot(shot, read_only=True) as opened_shot:
        settings = resolve_preset(opened_shot.manifest.preset, whole_head=whole_head).composite
        result = composite(
            opened_shot,
            Path(output),
            replace(settings, auto_holdout=auto_holdout),
            frames=parse_frame_range(frames),
            animation=resolve_animation(animation, opened_shot),
            overwrite=overwrite,
            holdout=to_optional_path(holdout),
            passes=to_optional_path(passes),
            skip_finished=skip_finished,
        )
    progress.log_message(f"The comp is {output}.")
    return result
