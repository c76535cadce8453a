"""Composite job: write the plate with the swapped face."""

from __future__ import annotations

from bisect import insort
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path

from gswap_core import __version__, progress
from gswap_core.avatar.data import Animation
from gswap_core.composite.blending import HoldoutMatte, blend_patch
from gswap_core.composite.compositor import Compositor
from gswap_core.composite.passes import REGIONS, PassRenderer, View
from gswap_core.errors import ExitStatus, UserError
from gswap_core.jobs.animation_file import AnimationRecord
from gswap_core.jobs.report import record_step_metrics
from gswap_core.plate import Frame, Holdout, Matte, Output, Plate, make_provenance_tags, plan_output, plan_passes_output
from gswap_core.presets import CompositeSettings
from gswap_core.shot import Shot, hash_inputs
from gswap_core.shot.outputs import are_outputs_up_to_date, record_outputs
from gswap_core.utils.frame_range import format_frame_ranges
from gswap_core.utils.parallel import limit_torch_threads, map_ordered
from gswap_core.utils.serialization import hash_record


@dataclass(frozen=True)
class CompositeResult:
    """The files that a composite wrote, and the frames in which the face was not replaced."""

    files: list[Path]
    unmodified_frames: list[int]
    """Numbers of the frames that were copied unmodified because the face was not tracked in them."""
    missed_frames: list[int]
    """Numbers of the frames in which the performer's original face may be visible."""

    @property
    def status(self) -> ExitStatus:
        return ExitStatus.MISSED_FRAMES if self.missed_frames else ExitStatus.DONE


def composite(
    shot: Shot,
    out: Path,
    settings: CompositeSettings,
    frames: tuple[int, int] | None = None,
    animation: Animation | None = None,
    overwrite: bool = False,
    holdout: Path | None = None,
    passes: Path | None = None,
    audio: Path | None = None,
    skip_finished: bool = False,
) -> CompositeResult:
    """Composite the swapped avatar over the plate, and write the comp to `out` and optional passes to `passes`.

    `animation` overrides the tracked performance and camera in the frames that it contains. `holdout` overrides the
    shot's roto, and `audio` overrides the plate's audio. With `skip_finished`, files that an identical call has already
    written are not written again.
    """
    swapped_avatar, track, plate = shot.swapped(), shot.track(), shot.plate(frames)
    tracked_range = (
        range(plate_entry.frames[0], plate_entry.frames[1] + 1) if (plate_entry := shot.manifest.plate) else None
    )
    roto = Holdout(path, plate, tracked_range) if (path := holdout or shot.find_holdout_path()) else None
    outputs = plan_outputs(out, passes, plate, roto.files if roto else [], audio)
    files = [file for output in outputs for file in output.files]
    animations = [Animation.tracked(track), *([animation] if animation else [])]
    frame_indices = {frame_number: frame_index for frame_index, frame_number in enumerate(track.frame_numbers.tolist())}
    keyframe_lookup = {
        frame_number: (keyframes, frame_index)
        for keyframes in animations
        for frame_index, frame_number in enumerate(keyframes.frame_numbers.tolist())
    }
    unmodified_frames = [frame_number for frame_number in plate.frame_numbers if frame_number not in frame_indices]
    head_crops = shot.footage()
    missed_frames = sorted(set(unmodified_frames).intersection(head_crops.landmark_track.untracked_frames.tolist()))
    dependencies = (
        shot.get_cache_key("swapped"),
        swapped_avatar.consent_id,
        roto and roto.compute_fingerprint(),
        audio,
        __version__,
    )
    # A file of an image sequence is independent of the frame range, so only a single-file output hashes the range.
    hashed_range = plate.frame_numbers if out in files else None
    animation_hash = animation and hash_record(AnimationRecord.from_animation(animation))
    output_cache_key = hash_inputs(*dependencies, settings, animation_hash, hashed_range, outputs[0].is_signed)
    if skip_finished and are_outputs_up_to_date(shot.directory, files, output_cache_key):
        progress.log_message(f"Frames {plate.frame_numbers[0]}-{plate.frame_numbers[-1]} are already up to date.")
        return CompositeResult(files, unmodified_frames, missed_frames)

    segment_ids = dict(
        zip(
            head_crops.landmark_track.frame_numbers.tolist(),
            head_crops.landmark_track.segment_ids.tolist(),
            strict=True,
        )
    )

    def get_view(frame_number: int) -> View:
        keyframes, frame_index = keyframe_lookup[frame_number]
        return keyframes.performance[[frame_index]], keyframes.cameras[frame_index]

    def composite_frame(inputs: tuple[Frame, Matte | None]) -> tuple[Frame, bool]:
        """Composite one frame, and return it with a flag that is true if the face was rendered into it."""
        frame, matte = inputs
        frame_number = frame.frame_number
        if frame_number not in frame_indices or not (
            patch := compositor.render_patch(frame, frame_indices[frame_number], *get_view(frame_number))
        ):
            return frame, False
        holdout_matte = HoldoutMatte.from_head_crops(
            head_crops, frame_indices[frame_number], matte, settings.auto_holdout
        )
        blend_patch(frame, patch, holdout_matte)
        frame.flatten_layers()
        if pass_renderer:
            # A neighbor across a cut or a tracking gap is replaced by the current frame, which gives zero motion.
            neighbor_numbers = [
                neighbor if segment_ids.get(neighbor) == segment_ids[frame_number] else frame_number
                for neighbor in range(frame_number - 1, frame_number + 2)
            ]
            frame.passes = pass_renderer.render_passes(
                patch, holdout_matte, frame_indices[frame_number], [get_view(neighbor) for neighbor in neighbor_numbers]
            )
        return frame, True

    with (
        record_step_metrics(shot, "composite") as metrics,
        record_outputs(shot.directory, files, overwrite, output_cache_key) as write_context,
        ExitStack() as stack,
    ):
        provenance_tags = make_provenance_tags(swapped_avatar.consent_id)
        writers = [stack.enter_context(output.open_writer(provenance_tags, write_context)) for output in outputs]
        performer_avatar, mattes = shot.avatar(), roto.read_mattes() if roto else repeat(None)
        with limit_torch_threads():
            pass_renderer = PassRenderer(shot.head(), track, performer_avatar, swapped_avatar) if passes else None
            compositor = Compositor(shot.head(), head_crops, track, performer_avatar, swapped_avatar, settings)
        results = stack.enter_context(
            closing(map_ordered(composite_frame, zip(plate.read_frames(), mattes, strict=False)))
        )
        for frame, is_rendered in progress.report_progress(results, "Compositing", len(plate.frame_numbers)):
            if frame.frame_number in frame_indices and not is_rendered:
                # The animation has moved the head to a position where it cannot be rendered.
                insort(missed_frames, frame.frame_number)
            for write_frame in writers:
                write_frame(frame)
        metrics |= {"untouched_frames": unmodified_frames, "missed_frames": missed_frames}
        metrics |= {"out": str(out.absolute()), "frames": [plate.frame_numbers[0], plate.frame_numbers[-1]]}
        metrics["swapped"] = shot.get_cache_key("swapped")
    if unmodified_frames:
        frame_ranges = format_frame_ranges(unmodified_frames)
        progress.log_message(f"No face was tracked in these frames, which are copied unmodified: {frame_ranges}")
    if missed_frames:
        progress.log_message(f"The performer's face may be visible in frames {format_frame_ranges(missed_frames)}")
    return CompositeResult(files, unmodified_frames, missed_frames)


def plan_outputs(
    out: Path, passes: Path | None, plate: Plate, input_files: Sequence[Path], audio: Path | None = None
) -> list[Output]:
    """Return the output plan of the comp and, if `passes` is set, of the passes. They must not share files."""
    comp_output = plan_output(out, plate, input_files, audio)
    if passes is None:
        return [comp_output]
    passes_output = plan_passes_output(passes, plate, REGIONS, input_files)
    if not {file.resolve() for file in comp_output.files}.isdisjoint(file.resolve() for file in passes_output.files):
        raise UserError(f"{passes}: the passes and the comp would be the same files")
    return [comp_output, passes_output]
