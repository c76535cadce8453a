"""Render job: write the swapped avatar without its plate."""

from __future__ import annotations

import math
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import torch

from gswap_core import progress
from gswap_core.avatar.data import Animation
from gswap_core.errors import UserError
from gswap_core.image.alpha import composite_over
from gswap_core.messages import format_message
from gswap_core.networks.matting import load_matting_model
from gswap_core.networks.store import find_networks
from gswap_core.plate import Canvas, Plate, make_provenance_tags, plan_output
from gswap_core.plate.base import VideoTiming
from gswap_core.plate.validation import check_frame_count, select_frame_range
from gswap_core.render.backgrounds import Background
from gswap_core.render.orbit import apply_orbit
from gswap_core.render.renderer import AvatarRenderer
from gswap_core.shot import Shot
from gswap_core.shot.outputs import record_outputs
from gswap_core.splat import select_device
from gswap_core.utils.frame_range import format_frame_ranges

_MAX_BODY_ORBIT_DEGREES = 45


@dataclass(frozen=True)
class Staging:
    """The background, camera orbit and body settings of a render."""

    background: str | Path | None = None
    """A color, an image, a video or an image sequence. With None, the render has an alpha channel."""
    orbit: tuple[float, float] = (0.0, 0.0)
    """The camera's orbit angle around the head at the first and the last frame, in degrees, positive to its right."""
    body: bool = False
    """Whether to include the performer's body, extracted from the plate."""

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, self.orbit)):
            raise UserError(format_message("{orbit} is not a finite number"))
        if self.body and max(map(abs, self.orbit)) > _MAX_BODY_ORBIT_DEGREES:
            raise UserError(
                format_message("{body} is a flat card, so {orbit} is limited to {} degrees", _MAX_BODY_ORBIT_DEGREES)
            )


_DEFAULT_STAGING = Staging()


def render(
    shot: Shot,
    out: Path,
    staging: Staging = _DEFAULT_STAGING,
    frames: tuple[int, int] | None = None,
    animation: Animation | None = None,
    audio: Path | None = None,
    overwrite: bool = False,
    *,
    device: torch.device | None = None,
) -> list[Path]:
    """Render the swapped avatar to `out`, and return the written files.

    `animation` overrides the track, and may be longer than the shot.
    """
    swapped_avatar, head, track, plate_entry = shot.swapped(), shot.head(), shot.track(), shot.manifest.plate
    keyframes = animation or Animation.tracked(track)
    first_frame, last_frame = (
        plate_entry.frames if plate_entry and not animation else keyframes.frame_numbers[[0, -1]].tolist()
    )
    check_frame_count(shot.directory, last_frame - first_frame + 1)
    frame_numbers = select_frame_range(shot.directory, range(first_frame, last_frame + 1), frames)
    plate = _open_shot_plate(shot, frame_numbers, required=staging.body)
    background = None if staging.background is None else Background.from_path_or_color(staging.background)
    frame_rate = Fraction(*plate_entry.rate) if plate_entry else Fraction(24)
    width, height = track.camera.width, track.camera.height

    # The plate's audio is in sync only with the tracked performance.
    audio_plate = plate if plate and not (animation or audio) else None
    canvas = _CanvasWithAudio(audio_plate) if audio_plate else Canvas(width, height, frame_numbers, frame_rate)
    output = plan_output(
        out, canvas, [*(plate.files if plate else []), *(background.files if background else [])], audio
    )
    if not background and out.suffix.lower() in (".mp4", ".mkv"):
        progress.log_message(f"{out.suffix} has no alpha, so the background is black. A .mov, .png or .exr keeps it.")

    with record_outputs(shot.directory, output.files, overwrite) as write_context, ExitStack() as stack:
        orbit_animation = apply_orbit(swapped_avatar.rig(head), keyframes, *staging.orbit)
        avatar_renderer = AvatarRenderer(head, swapped_avatar, track, orbit_animation, device or select_device())
        if plate and staging.body:
            images = avatar_renderer.render_heads_with_bodies(
                plate.read_frames(), stack.enter_context(load_matting_model(find_networks().rvm))
            )
        else:
            images = avatar_renderer.render_heads(frame_numbers)
        if background:
            background_images = background.iterate_images(width, height, frame_rate, frame_numbers[0] - first_frame)
            images = (composite_over(*pair) for pair in zip(images, background_images, strict=False))
        provenance_tags = make_provenance_tags(swapped_avatar.consent_id, over_plate=staging.body)
        write_frame = stack.enter_context(output.open_writer(provenance_tags, write_context))
        for frame_number, image in zip(progress.report_progress(frame_numbers, "Rendering"), images, strict=True):
            write_frame(canvas.make_frame(frame_number, image.numpy()))
    if empty_frames := sorted(set(frame_numbers) - set(keyframes.frame_numbers.tolist())):
        progress.log_message(f"These frames have no pose, and show no avatar: {format_frame_ranges(empty_frames)}")
    return output.files


def _open_shot_plate(shot: Shot, frame_numbers: range, required: bool) -> Plate | None:
    """Open the shot's plate, restricted to `frame_numbers` if it contains all of them.

    Unless `required` is true, an unavailable plate gives None, because the head can be rendered without it.
    """
    if required:
        return shot.plate((frame_numbers[0], frame_numbers[-1]))
    with suppress(UserError):
        full_plate = shot.plate()
        return (
            shot.plate((frame_numbers[0], frame_numbers[-1]))
            if set(frame_numbers) <= set(full_plate.frame_numbers)
            else full_plate
        )
    return None


class _CanvasWithAudio(Canvas):
    """A canvas with the plate's audio tracks and frame timing."""

    def __init__(self, plate: Plate) -> None:
        super().__init__(plate.width, plate.height, plate.frame_numbers, plate.frame_rate)
        self.audio_tracks, self._timing = plate.audio_tracks, plate.get_timing()

    def get_timing(self) -> VideoTiming:
        return self._timing
