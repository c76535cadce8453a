"""The options that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from gswap_core.jobs.source_validation import validate_consent, validate_photo_count
from gswap_core.options import Option
from gswap_core.presets import BLEND_FACTOR_BOUNDS, IDENTITY_STEP_BOUNDS, TRAIN_STEP_BOUNDS, PresetName

if TYPE_CHECKING:
    from gswap_core.avatar.data import Animation
else:
    # Importing the class would load torch, so `resolve_animation` checks the type instead.
    Animation = object

PathInput = str | Path
PathsInput = PathInput | Sequence[PathInput]
FrameRangeInput = str | tuple[int, int] | None
FaceInput = PathInput | int | Sequence[int | str] | None
AnimationInput = PathInput | Animation | None
DeviceName = Literal["auto", "cpu", "cuda"]


def make_path_option(help_text: str, metavar: str = "PATH") -> Option:
    """Return the `Option` of a parameter that takes one path."""
    return Option(help_text, metavar, cli_type=Path, is_path=True)


def to_paths(paths: PathsInput) -> list[Path]:
    """Return one path or a sequence of paths as a list."""
    return [Path(paths)] if isinstance(paths, str | Path) else [Path(path) for path in paths]


Plate = Annotated[PathInput, make_path_option("A video, or an image sequence such as plate.####.exr.", "PLATE")]
Shot = Annotated[PathInput, make_path_option("The shot directory.", "DIR")]
NewShot = Annotated[PathInput | None, make_path_option("The shot directory. By default, next to the output.", "DIR")]
Sources = Annotated[
    PathsInput,
    Option(
        "Photos of the person whose face is inserted.",
        "PHOTO [PHOTO ...]",
        cli_type=list[Path],
        is_path=True,
        validate=lambda paths: validate_photo_count(to_paths(paths)),
    ),
]
Consent = Annotated[
    str, Option("Your reference to both performers' signed releases.", "TEXT", validate=validate_consent)
]
Output = Annotated[PathInput, make_path_option("A video, or a sequence pattern such as out/####.png.")]
Frames = Annotated[FrameRangeInput, Option("An inclusive frame range. A video starts at frame 0.", "A-B", cli_type=str)]
Colorspace = Annotated[str | None, Option("The plate's OpenColorIO color space, such as ACEScg.", "NAME")]
Holdout = Annotated[PathInput | None, make_path_option("Roto as a sequence or video. White stays in front.", "MATTES")]
AutoHoldout = Annotated[bool, Option("Hold out hands, hair and props automatically.")]
Passes = Annotated[
    PathInput | None, make_path_option("Also write multi-layer EXRs, such as passes/####.exr.", "PATTERN")
]
Face = Annotated[
    FaceInput,
    Option("The performer, as numbers from {list_faces()} or as a photo.", "N|PHOTO", list[str], is_path=True),
]
Head = Annotated[PathInput | None, make_path_option("A FLAME model to use instead of the built-in head.", "FILE")]
Overwrite = Annotated[bool, Option("Replace an output that this shot did not write.")]
Preset = Annotated[PresetName, Option("The quality preset.")]
ShotPreset = Annotated[PresetName | None, Option("The quality preset. By default, the shot's most recent one.")]
TrainSteps = Annotated[int | None, Option("Override the preset's training step count.", "N", bounds=TRAIN_STEP_BOUNDS)]
IdentitySteps = Annotated[
    int | None, Option("Override the preset's identity step count.", "N", bounds=IDENTITY_STEP_BOUNDS)
]
Strength = Annotated[
    float | None,
    Option("The identity, from the performer (0) to the source (1, the default).", "0..1", bounds=BLEND_FACTOR_BOUNDS),
]
SkinTone = Annotated[
    float | None,
    Option("The skin tone, from the plate (0, the default) to the source (1).", "0..1", bounds=BLEND_FACTOR_BOUNDS),
]
WholeHead = Annotated[bool, Option("Replace the hair and ears too, as the paper does.")]
Keyframes = Annotated[AnimationInput, make_path_option("An .npz of keyframes that override the track.", "FILE")]
Background = Annotated[
    PathInput | None, Option("The background. Without one, the render has alpha.", "IMAGE|VIDEO|COLOR", cli_type=str)
]
Device = Annotated[DeviceName, Option("The compute device. auto selects a GPU if one is usable.")]
