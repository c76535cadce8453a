"""The commands that render a swapped avatar or give it a new performance."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from gswap_core import progress
from gswap_core.jobs.commands import option_types as options
from gswap_core.jobs.commands.arguments import (
    resolve_animation,
    resolve_device,
    to_optional_path,
)
from gswap_core.jobs.commands.option_types import FrameRangeInput, PathInput, make_path_option
from gswap_core.options import Option, define_command
from gswap_core.utils.frame_range import parse_frame_range

PerformanceOutput = Annotated[
    PathInput, make_path_option("A video, a pattern such as out/####.png, or an .npz for the keyframes alone.")
]
PerformanceFrames = Annotated[
    FrameRangeInput, Option("The shot's frames to use. The performance starts at the first.", "A-B", cli_type=str)
]
OverPlate = Annotated[bool, Option("Composite over the plate, keeping its head pose and length, as for a dub.")]


@define_command
def render_avatar(
    shot: options.Shot,
    *,
    output: options.Output,
    background: options.Background = None,
    orbit: Annotated[float, Option("Orbit the camera around the head, to its right.", "DEGREES")] = 0.0,
    orbit_end: Annotated[float | None, Option("Sweep the camera from {orbit} to this angle.", "DEGREES")] = None,
    body: Annotated[bool, Option("Include the performer's body, matted from the plate.")] = False,
    frames: options.Frames = None,
    animation: options.Keyframes = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> list[Path]:
    """Render the swapped avatar's head, hair and neck, alone or over a new background.

    Return the written files.
    """
    from gswap_core.jobs.render import Staging, render
    from gswap_core.shot import open_shot

    staging = Staging(background, (orbit, orbit if orbit_end is None else orbit_end), body)
    with open_shot(shot, read_only=True) as opened_shot:
        files = render(
            opened_shot,
            Path(output),
            staging,
            frames=parse_frame_range(frames),
            animation=resolve_animation(animation, opened_shot),
            overwrite=overwrite,
            device=resolve_device(device),
        )
    progress.log_message(f"Wrote {output}.")
    return files


@define_command
def reenact_performance(
    shot: options.Shot,
    *,
    driver: Annotated[
        PathInput, make_path_option("A clip, a shot, an ARKit CSV, a tracker's output or meshes.", "CLIP")
    ],
    output: PerformanceOutput,
    over_plate: OverPlate = False,
    expression: Annotated[bool, Option("Transfer the driver's expression.")] = True,
    jaw: Annotated[bool, Option("Transfer the driver's jaw motion.")] = True,
    gaze: Annotated[bool, Option("Transfer the driver's gaze.")] = True,
    head: Annotated[bool, Option("Transfer the driver's head rotation.")] = True,
    camera: Annotated[bool, Option("Move the camera to follow the driver's framing.")] = True,
    frames: PerformanceFrames = None,
    driver_frames: Annotated[
        FrameRangeInput, Option("The frames of the driver clip to use.", "A-B", cli_type=str)
    ] = None,
    driver_rate: Annotated[float | None, Option("The driver's frame rate, if its file has none.", "FPS")] = None,
    audio: Annotated[PathInput | None, make_path_option("Audio to use instead of the driver's.", "FILE")] = None,
    background: options.Background = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> list[Path]:
    """Drive the avatar with another performer's expression, jaw, gaze, head rotation and camera.

    Return the written files.
    """
    from gswap_core.animate.reenact import Transfer
    from gswap_core.jobs.animation_output import OutputOptions
    from gswap_core.jobs.reenact import reenact
    from gswap_core.shot import open_shot

    output_options = OutputOptions(
        Path(output), over_plate, parse_frame_range(frames), background, overwrite, resolve_device(device)
    )
    with open_shot(shot, read_only=True) as opened_shot:
        files = reenact(
            opened_shot,
            Path(driver),
            output_options,
            Transfer(expression, jaw, gaze, head, camera),
            driver_frames=parse_frame_range(driver_frames, "driver_frames"),
            driver_rate=driver_rate,
            audio=to_optional_path(audio),
        )
    progress.log_message(f"Wrote {output}.")
    return files


@define_command
def sync_lips(
    shot: options.Shot,
    *,
    audio: Annotated[PathInput, make_path_option("An audio file, or a video with audio.", "FILE")],
    output: PerformanceOutput,
    over_plate: OverPlate = False,
    model: Annotated[
        PathInput | None, Option("An audio-to-ARKit .onnx, or another wav2vec2 model.", "FILE|NAME", cli_type=str)
    ] = None,
    calibrate: Annotated[bool, Option("Fit the mouth to the speech in the plate.")] = True,
    blinks: Annotated[bool, Option("Add blinks to the performer's own.")] = True,
    frames: PerformanceFrames = None,
    background: options.Background = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> list[Path]:
    """Animate the avatar's mouth from audio, and add that audio to the video.

    Return the written files.
    """
    from gswap_core.jobs.animation_output import OutputOptions
    from gswap_core.jobs.speak import speak
    from gswap_core.shot import open_shot

    output_options = OutputOptions(
        Path(output), over_plate, parse_frame_range(frames), background, overwrite, resolve_device(device)
    )
    with open_shot(shot, read_only=True) as opened_shot:
        files = speak(opened_shot, Path(audio), output_options, str(model) if model else None, calibrate, blinks)
    progress.log_message(f"Wrote {output}.")
    return files
