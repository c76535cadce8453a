"""Output options and output writing that the reenactment and lip sync jobs share."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import torch

from gswap_core import progress
from gswap_core.animate.audio import AudioClip
from gswap_core.animate.timeline import BaseAnimation, make_ping_pong_animation, make_plate_animation
from gswap_core.avatar.data import Animation
from gswap_core.errors import UserError
from gswap_core.jobs.animation_file import AnimationRecord
from gswap_core.jobs.composite import composite
from gswap_core.jobs.render import Staging, render
from gswap_core.messages import format_message
from gswap_core.plate.sequence_pattern import SequencePattern
from gswap_core.plate.validation import check_frame_count, check_output_paths, select_frame_range
from gswap_core.presets import PRESETS
from gswap_core.shot import Shot
from gswap_core.shot.outputs import record_outputs, validate_output_paths
from gswap_core.utils.serialization import save_record

_DEFAULT_FRAME_RATE = Fraction(24)


@dataclass(frozen=True)
class OutputOptions:
    """The output path and the rendering options for a new performance."""

    out: Path
    """Output path: a video, a sequence pattern, or an .npz file that stores only the animation."""
    over_plate: bool = False
    """If true, composite over the plate with its head pose and length. Otherwise render only the avatar."""
    frames: tuple[int, int] | None = None
    """Inclusive range of the shot's frames to use. The new performance starts at the first frame of the range."""
    background: str | Path | None = None
    overwrite: bool = False
    device: torch.device | None = None
    """The device for a render. The default is the result of `select_device`."""

    @property
    def is_animation_file(self) -> bool:
        return self.out.suffix.lower() == ".npz"


def get_frame_rate(shot: Shot) -> Fraction:
    return Fraction(*shot.manifest.plate.rate) if shot.manifest.plate else _DEFAULT_FRAME_RATE


def validate_output_options(shot: Shot, output_options: OutputOptions, input_files: Sequence[Path]) -> None:
    """Validate `output_options` against `shot` and `input_files` before any expensive computation starts."""
    shot.get_cache_key("track" if output_options.is_animation_file else "swapped")
    _get_frame_numbers(shot, output_options)
    if output_options.background and (output_options.over_plate or output_options.is_animation_file):
        raise UserError(format_message("{background} cannot be combined with {over_plate} or with an .npz {output}"))
    pattern = SequencePattern.from_placeholder(output_options.out)
    existing_files = (
        [file for _, file in pattern.list_existing_frames()] if pattern and pattern.directory.is_dir() else []
    )
    check_output_paths([output_options.out, *existing_files], [*input_files, *shot.directory.glob("*.np[yz]")])
    validate_output_paths(shot.directory, [output_options.out], output_options.overwrite)


def build_base_animation(shot: Shot, output_options: OutputOptions, duration: float) -> BaseAnimation:
    """Return the base animation onto which a performance of `duration` seconds is applied."""
    frame_numbers, frame_rate = _get_frame_numbers(shot, output_options), get_frame_rate(shot)
    if not output_options.over_plate:
        check_frame_count(output_options.out, round(duration * frame_rate))
        return make_ping_pong_animation(shot.track(), frame_numbers, frame_rate, duration)
    if (excess_seconds := duration - len(frame_numbers) / frame_rate) > 1 / frame_rate:
        progress.log_message(f"The performance is {excess_seconds:.1f} s longer than the plate, and is truncated.")
    return make_plate_animation(shot.track(), frame_numbers, frame_rate)


def write_animation_output(
    shot: Shot, output_options: OutputOptions, animation: Animation, audio_clip: AudioClip | None
) -> list[Path]:
    """Save, composite or render `animation` as `output_options` specifies, and return the written files."""
    if output_options.is_animation_file:
        with record_outputs(shot.directory, [output_options.out], output_options.overwrite) as write_context:
            save_record(output_options.out, AnimationRecord.from_animation(animation), write_context)
        return [output_options.out]
    with tempfile.TemporaryDirectory(prefix="gswap-audio-") as directory:
        audio = audio_clip.path if audio_clip else None
        # Writers read audio from time 0, so a clip with a later start is first written to a temporary file.
        if audio_clip and audio_clip.start:
            frame_count = max(len(animation), len(_get_frame_numbers(shot, output_options))) + 1
            audio_clip.write_audio_stream(audio := Path(directory, "audio.mov"), frame_count / get_frame_rate(shot))
        if output_options.over_plate:
            settings = PRESETS[shot.manifest.preset].composite
            return composite(
                shot,
                output_options.out,
                settings,
                output_options.frames,
                animation,
                output_options.overwrite,
                audio=audio,
            ).files
        return render(
            shot,
            output_options.out,
            Staging(output_options.background),
            animation=animation,
            audio=audio,
            overwrite=output_options.overwrite,
            device=output_options.device,
        )


def _get_frame_numbers(shot: Shot, output_options: OutputOptions) -> range:
    tracked_frames = shot.track().frame_numbers.tolist()
    first_frame, last_frame = (
        shot.manifest.plate.frames if shot.manifest.plate else (tracked_frames[0], tracked_frames[-1])
    )
    frame_numbers = select_frame_range(shot.directory, range(first_frame, last_frame + 1), output_options.frames)
    if not any(frame_number in frame_numbers for frame_number in tracked_frames):
        raise UserError(f"{shot.directory}: no face was tracked in frames {frame_numbers[0]}-{frame_numbers[-1]}")
    return frame_numbers
