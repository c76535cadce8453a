"""The commands that analyze a plate or a comp."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from gswap_core import progress
from gswap_core.jobs.commands import option_types as options
from gswap_core.jobs.commands.arguments import (
    open_and_report_plate,
    to_optional_path,
)
from gswap_core.jobs.commands.option_types import PathInput, PathsInput, make_path_option, to_paths
from gswap_core.options import Option, define_command
from gswap_core.utils.frame_range import format_frame_ranges, parse_frame_range

if TYPE_CHECKING:
    from gswap_core.jobs.evaluate import Evaluation


@define_command
def list_faces(
    plate: options.Plate,
    *,
    output: Annotated[
        PathInput | None, make_path_option("Also write an image of each face with its number.", "PNG")
    ] = None,
    frames: options.Frames = None,
    colorspace: options.Colorspace = None,
    overwrite: Annotated[bool, Option("Replace the image if it exists.")] = False,
) -> dict[int, str]:
    """List the people in a plate, with the face numbers that other commands take for the same frames.

    Return the description of each person by face number.
    """
    from gswap_core.jobs.faces import identify_faces

    clusters = identify_faces(open_and_report_plate(plate, frames, colorspace), to_optional_path(output), overwrite)
    descriptions = {number: clusters.describe_person(number) for number in range(1, len(clusters.people) + 1)}
    for face_number, description in descriptions.items():
        progress.print_result(f"Face {face_number}: {description}")
    if output:
        progress.report_preview_path(Path(output))
    return descriptions


@define_command
def evaluate_shot(
    shot: options.Shot,
    *,
    result: Annotated[PathInput | None, make_path_option("A video or sequence. By default, the last comp.")] = None,
    sources: Annotated[
        PathsInput,
        Option("The source photos. By default, the shot's.", "PHOTO [PHOTO ...]", tuple[Path, ...], is_path=True),
    ] = (),
    output: Annotated[
        PathInput | None, make_path_option("A .json. By default, evaluation.json in the shot.", "FILE")
    ] = None,
    frames: options.Frames = None,
    encoder: Annotated[
        PathInput | None, make_path_option("An ONNX face recognizer to use instead of SFace.", "FILE")
    ] = None,
    landmarker: Annotated[
        PathInput | None, make_path_option("A MediaPipe .task, for pose and expression.", "FILE")
    ] = None,
    overwrite: options.Overwrite = False,
) -> Evaluation:
    """Score a comp's identity, pose, expression and temporal stability, as JSON and a contact sheet."""
    from gswap_core.jobs.evaluate import evaluate
    from gswap_core.shot import open_shot

    output = to_optional_path(output) or Path(shot, "evaluation.json")
    with open_shot(shot, read_only=True) as opened_shot:
        evaluation = evaluate(
            opened_shot,
            output,
            result=to_optional_path(result),
            photos=to_paths(sources),
            frames=parse_frame_range(frames),
            encoder=to_optional_path(encoder),
            landmarker=to_optional_path(landmarker),
            overwrite=overwrite,
        )
    _report_evaluation(evaluation)
    progress.log_message(f"Wrote {output} and {output.with_suffix('.png')}.")
    return evaluation


def _report_evaluation(evaluation: Evaluation) -> None:
    from gswap_core.jobs.evaluate import describe_networks

    progress.print_result(describe_networks(evaluation))
    for name, metric in evaluation.measures.items():
        if metric.mean is not None:
            suffix = "" if name.startswith("plate") else f"   worst frames: {', '.join(map(str, metric.worst_frames))}"
            progress.print_result(f"{name:<30}{metric.mean:8.2f}{suffix}")
    metrics = evaluation.reconstruction
    progress.print_result(
        f"Reconstruction: face {metrics.face_psnr:.1f} dB, head {metrics.head_psnr:.1f} dB, "
        f"SSIM {metrics.head_ssim:.3f}"
    )
    if evaluation.faces_lost:
        frame_ranges = format_frame_ranges(evaluation.faces_lost)
        progress.print_result(f"No face was found in these frames of the result: {frame_ranges}")
