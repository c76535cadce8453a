"""The settings of each pipeline step, and the presets that combine them. This module has no slow imports."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from gswap_core.options import validate_range
from gswap_core.utils.stored_keys import Key

Method = Literal["default", "paper"]
PresetName = Literal["draft", "standard", "final", "paper", "smoke"]
TRAIN_STEP_BOUNDS, IDENTITY_STEP_BOUNDS, BLEND_FACTOR_BOUNDS = (1, 10_000_000), (0, 10_000_000), (0, 1)


@dataclass(frozen=True)
class TrackSettings:
    crop_size: int
    """The maximum side length, in pixels, of the square head crops used for tracking and training."""
    photometric: bool = True
    """Whether to refine the landmark-based fit with a photometric loss."""
    auto_holdout: bool = True
    """Whether to detect hands, hair and props in front of the face and exclude them from training."""
    face: tuple[int, ...] | Path = ()
    """The person to track: face numbers from `list_faces`, or the path of a photo.

    The default is the shot's previous selection, or the only person in the plate.
    """


@dataclass(frozen=True)
class AvatarSettings:
    CACHE_NAME: ClassVar[str] = "AvatarSettings"

    steps: Annotated[int, Key("steps")]
    gaussians: Annotated[int, Key("gaussians")]
    """The maximum Gaussian count after densification."""
    frames: Annotated[int, Key("frames")] = 200
    """The maximum number of training frames. The most dissimilar frames are selected."""
    method: Annotated[Method, Key("method")] = "default"
    seed: Annotated[int, Key("seed")] = 0

    def __post_init__(self) -> None:
        validate_range("AvatarSettings.steps", self.steps, TRAIN_STEP_BOUNDS)


@dataclass(frozen=True)
class IdentitySettings:
    CACHE_NAME: ClassVar[str] = "IdentitySettings"

    steps: Annotated[int, Key("steps")]
    """The number of optimization steps on the identity loss. With 0, the photo is only fitted and projected."""
    face_gaussians: Annotated[int, Key("face_gaussians")] = 100_000
    """The number of Gaussians that represent the swapped face."""
    strength: Annotated[float, Key("strength")] = 1.0
    """The identity blend factor, from 0 (the performer) to 1 (the source)."""
    skin_tone: Annotated[float, Key("skin_tone")] = 0.0
    """The skin tone blend factor, from 0 (the plate) to 1 (the source)."""
    method: Annotated[Method, Key("method")] = "default"
    seed: Annotated[int, Key("seed")] = 0

    def __post_init__(self) -> None:
        validate_range("IdentitySettings.steps", self.steps, IDENTITY_STEP_BOUNDS)
        validate_range("IdentitySettings.strength", self.strength, BLEND_FACTOR_BOUNDS)
        validate_range("IdentitySettings.skin_tone", self.skin_tone, BLEND_FACTOR_BOUNDS)


@dataclass(frozen=True)
class CompositeSettings:
    CACHE_NAME: ClassVar[str] = "CompositeSettings"

    whole_head: Annotated[bool, Key("whole_head")] = False
    """Whether to replace the hair, ears and neck as well as the face."""
    match_plate: Annotated[bool, Key("match_plate")] = True
    """Whether to match the face to each frame's lighting and to the plate's sharpness and grain."""
    auto_holdout: Annotated[bool, Key("auto_holdout")] = True
    """Whether to keep the detected hands, hair and props in front of the swapped face."""


@dataclass(frozen=True)
class Preset:
    track: TrackSettings
    avatar: AvatarSettings
    identity: IdentitySettings
    composite: CompositeSettings = CompositeSettings()


PRESETS: dict[PresetName, Preset] = {
    "draft": Preset(TrackSettings(384), AvatarSettings(900, 30_000), IdentitySettings(100, 70_000)),
    "standard": Preset(TrackSettings(512), AvatarSettings(2500, 50_000), IdentitySettings(150, 120_000)),
    "final": Preset(TrackSettings(768), AvatarSettings(10_000, 120_000, 300), IdentitySettings(1500, 300_000)),
    "paper": Preset(
        TrackSettings(512),
        AvatarSettings(600_000, 1_000_000, 1000, "paper"),
        IdentitySettings(120_000, method="paper"),
        CompositeSettings(whole_head=True, match_plate=False),
    ),
    "smoke": Preset(TrackSettings(256, photometric=False), AvatarSettings(30, 12_000), IdentitySettings(2, 15_000)),
}
