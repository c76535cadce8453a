"""Conversion of the commands' arguments to the values that the jobs take."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gswap_core import progress
from gswap_core.errors import UserError, format_install_hint
from gswap_core.jobs.commands.option_types import AnimationInput, DeviceName, FaceInput, FrameRangeInput, PathInput
from gswap_core.messages import format_message
from gswap_core.networks.store import ModelPaths, find_networks
from gswap_core.presets import PRESETS, Preset, PresetName
from gswap_core.utils.frame_range import parse_frame_range

if TYPE_CHECKING:
    import torch

    from gswap_core.avatar.data import Animation
    from gswap_core.plate import Plate
    from gswap_core.shot import Shot


def to_optional_path(path: PathInput | None) -> Path | None:
    return None if path is None else Path(path)


def resolve_preset(
    name: PresetName,
    *,
    auto_holdout: bool = True,
    face: FaceInput = None,
    train_steps: int | None = None,
    identity_steps: int | None = None,
    strength: float | None = None,
    skin_tone: float | None = None,
    whole_head: bool = False,
) -> Preset:
    """Return the preset called `name` with the given options applied. None keeps the preset's value."""
    preset = PRESETS[name]
    return Preset(
        _apply_overrides(preset.track, auto_holdout=auto_holdout, face=_parse_face(face)),
        _apply_overrides(preset.avatar, steps=train_steps),
        _apply_overrides(preset.identity, steps=identity_steps, strength=strength, skin_tone=skin_tone),
        _apply_overrides(preset.composite, whole_head=whole_head or None),
    )


def _apply_overrides[Settings: Any](settings: Settings, **overrides: object) -> Settings:
    return replace(settings, **{name: value for name, value in overrides.items() if value is not None})


def _parse_face(face: FaceInput) -> tuple[int, ...] | Path:
    """Return `face` as face numbers or as the path of one photo."""
    if isinstance(face, Path):
        return face
    values = [str(value) for value in ([face] if isinstance(face, str | int) else face or [])]
    if all(re.fullmatch("[0-9]{1,6}", value) for value in values):
        return tuple(map(int, values))
    if len(values) > 1:
        raise UserError(format_message("{face} takes face numbers or one photo, not {}", " ".join(values)))
    return Path(values[0])


def resolve_device(name: DeviceName) -> torch.device | None:
    """Return the device called `name`, or None for "auto", which lets each step select its own."""
    import torch

    from gswap_core.splat import select_device

    if name == "cuda" and select_device().type != "cuda":
        template = "{device} is cuda, but no NVIDIA GPU is usable; check the driver and {}"
        raise UserError(format_message(template, format_install_hint("cuda")))
    return None if name == "auto" else torch.device(name)


def resolve_animation(animation: AnimationInput, shot: Shot) -> Animation | None:
    """Return `animation`, reading it and validating it against `shot` if it is a path."""
    from gswap_core.avatar.data import Animation
    from gswap_core.jobs.animation_file import read_animation

    if isinstance(animation, str | Path):
        return read_animation(Path(animation), shot)
    if not isinstance(animation, Animation | None):
        raise UserError(
            format_message("{animation} is a {}; expected a path or an Animation", type(animation).__name__)
        )
    return animation


def open_and_report_plate(path: PathInput, frames: FrameRangeInput, colorspace: str | None) -> Plate:
    """Open the plate, and log its detected color space if that is not sRGB or the files are DPX."""
    from gswap_core.plate import open_plate

    plate = open_plate(Path(path), parse_frame_range(frames), colorspace)
    if not colorspace and (plate.color_space.name != "sRGB" or plate.files[0].suffix.lower() == ".dpx"):
        template = "The plate is read as {}. Set {colorspace} to use another color space."
        progress.log_message(format_message(template, plate.color_space.name))
    return plate


def find_and_report_networks() -> ModelPaths:
    """Return the available networks, downloading missing ones, and log which they are."""
    networks = find_networks()
    progress.log_message(networks.format_summary())
    return networks
