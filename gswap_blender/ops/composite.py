"""Operators that configure Blender's compositor and render final frames with the core."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import bpy
from bpy.props import EnumProperty

from .. import prefs
from ..errors import UserError
from ..props import GSWAP_PG_settings, parse_path_or_literal, to_absolute_path, to_optional_path
from ..scene.bake import save_animation
from ..scene.compositor import build_compositor
from ..scene.media import load_output_image
from ..scene.setup import match_plate_settings
from ..shot import Shot, read_manifest, read_shot
from ..worker.job import JobPlan
from ..worker.process import Command
from .base import JobOperator, RigOperator, find_rig_by_id, require_active_rig, use_scene


@dataclass(frozen=True)
class OutputOptions:
    """The output paths and flags of a core command. Each field name is a command-line option."""

    out: Path
    passes: Path | None
    overwrite: bool
    whole_head: bool

    @staticmethod
    def for_frame_range(settings: GSWAP_PG_settings, directory: Path, plate_path: Path) -> OutputOptions:
        output_path = resolve_output_path(settings.output, directory / "delivery", _get_frame_pattern(plate_path))
        passes_directory_name = f"{output_path.name.partition('.')[0].strip('#_-')}_passes".lstrip("_")
        passes_path = output_path.parent / passes_directory_name / "passes.####.exr" if settings.use_passes else None
        return OutputOptions(output_path, passes_path, settings.overwrite, settings.whole_head)

    @staticmethod
    def for_single_frame(settings: GSWAP_PG_settings, directory: Path, plate_path: Path) -> OutputOptions:
        """Return options that write a preview frame to `delivery/single`, never to the configured output path."""
        output_path = directory / "delivery" / "single" / _get_frame_pattern(plate_path)
        return OutputOptions(output_path, passes=None, overwrite=False, whole_head=settings.whole_head)


def resolve_output_path(selected_path: str, versions_directory: Path, frame_pattern: str) -> Path:
    """Return `selected_path`, with `frame_pattern` appended if it is a directory.

    If `selected_path` is empty, return `frame_pattern` in the next unused version directory of `versions_directory`.
    """
    if not selected_path:
        return find_next_version_path(versions_directory) / frame_pattern
    path = to_absolute_path(selected_path)
    return path / frame_pattern if path.is_dir() or not path.suffix else path


def find_next_version_path(directory: Path) -> Path:
    version_paths = (directory / f"v{version_number:03}" for version_number in itertools.count(1))
    return next(version_path for version_path in version_paths if not version_path.exists())


def _get_frame_pattern(plate_path: Path) -> str:
    """Return the output file pattern: EXR or DPX for a plate in that format, to preserve its range, or else PNG."""
    first_file = next(iter(sorted(plate_path.glob("[!.]*"))), plate_path) if plate_path.is_dir() else plate_path
    return "comp.####" + (first_file.suffix if first_file.suffix.lower() in (".exr", ".dpx") else ".png")


class GSWAP_OT_build_compositor(RigOperator):
    """Configure the compositor and color management so that F12 composites the rendered face over the plate"""

    bl_idname = "gswap.build_compositor"
    bl_label = "Set Up Compositor"

    def run_operation(self, context: bpy.types.Context) -> None:
        configure_plate_compositing(context, require_active_rig(context))


class GSWAP_OT_deliver(JobOperator):
    """Render final frames in the core with the scene's keyframes and camera, relit and with the old face removed"""

    bl_idname = "gswap.deliver"
    bl_label = "Render Delivery"

    frames: EnumProperty(
        name="Frames",
        items=(
            ("CURRENT", "This Frame", "The current frame, into the shot directory"),
            ("RANGE", "Frame Range", "The scene's frame range, to the output"),
        ),
        options={"SKIP_SAVE"},
    )

    @classmethod
    def check_preconditions(cls, context: bpy.types.Context) -> None:
        super().check_preconditions(context)
        check_rig_swapped(context)

    def create_plan(self, context: bpy.types.Context) -> JobPlan:
        scene, rig = context.scene, require_active_rig(context)
        directory = Path(rig.gswap.directory)
        if not (plate := read_manifest(directory).plate):
            raise UserError(f"{directory}: this shot has no plate")
        if self.frames == "CURRENT":
            output_options = OutputOptions.for_single_frame(scene.gswap, directory, plate.path)
            frame_range = scene.frame_current, scene.frame_current
        else:
            output_options = OutputOptions.for_frame_range(scene.gswap, directory, plate.path)
            frame_range = scene.frame_start, scene.frame_end
        return create_composite_plan(context, rig, output_options, frame_range)


class GSWAP_OT_render_avatar(JobOperator):
    """Render the whole head without the plate, using the scene's keyframes, camera and frame range"""

    bl_idname = "gswap.render_avatar"
    bl_label = "Render Avatar"

    @classmethod
    def check_preconditions(cls, context: bpy.types.Context) -> None:
        super().check_preconditions(context)
        check_rig_swapped(context)

    def create_plan(self, context: bpy.types.Context) -> JobPlan:
        scene, settings, rig = context.scene, context.scene.gswap, require_active_rig(context)
        shot, frame_range = read_shot(Path(rig.gswap.directory)), (scene.frame_start, scene.frame_end)
        frame_range = clamp_frame_range(shot, frame_range) if settings.use_body else frame_range
        output_path = resolve_output_path(settings.render_output, shot.directory / "render", "avatar.####.png")
        temporary_directory, animation_path = bake_temporary_animation(
            context, rig, shot, range(frame_range[0], frame_range[1] + 1)
        )
        orbit, orbit_end = (round(math.degrees(angle), 3) for angle in settings.orbit)
        options = {"out": output_path, "animation": animation_path, "orbit": orbit, "orbit_end": orbit_end}
        options |= {"background": parse_path_or_literal(settings.background), "body": settings.use_body}
        command = prefs.build_core_command(
            "Rendering", "render", shot.directory, overwrite=settings.overwrite, **options
        )
        load_output = partial(attach_output_image, path=output_path, frame_range=frame_range, is_over_plate=False)
        return _run_and_load_output(
            command, temporary_directory, scene.session_uid, rig.session_uid, output_path, load_output
        )


class GSWAP_OT_view_delivery(RigOperator):
    """Display the most recent output in an Image Editor"""

    bl_idname = "gswap.view_delivery"
    bl_label = "View Delivery"

    @classmethod
    def check_preconditions(cls, context: bpy.types.Context) -> None:
        if not require_active_rig(context).gswap.delivery:
            raise UserError("Render a delivery first")

    def run_operation(self, context: bpy.types.Context) -> None:
        _show_output_image(context, require_active_rig(context))


def check_rig_swapped(context: bpy.types.Context) -> None:
    if not require_active_rig(context).gswap.is_swapped:
        raise UserError("Swap the face first")


def get_holdout_options(settings: GSWAP_PG_settings) -> dict[str, object]:
    return {"holdout": to_optional_path(settings.holdout), "no_auto_holdout": not settings.auto_holdout}


def format_frame_range(frame_range: tuple[int, int]) -> str:
    return f"{frame_range[0]}-{frame_range[1]}"


def configure_plate_compositing(context: bpy.types.Context, rig: bpy.types.Object) -> None:
    scene, rig_properties = context.scene, rig.gswap
    if not rig_properties.plate:
        raise UserError(f"{rig.name} has no plate to composite over")
    match_plate_settings(scene, read_shot(Path(rig_properties.directory)))
    scene.camera = scene.camera or rig_properties.camera
    if rig_properties.splats:
        rig_properties.display = "AVATAR" if scene.gswap.whole_head else "FACE"
    build_compositor(scene, rig_properties.plate)


def create_composite_plan(
    context: bpy.types.Context, rig: bpy.types.Object, output_options: OutputOptions, frame_range: tuple[int, int]
) -> JobPlan:
    """Return a plan that composites `frame_range` in the core and loads the output.

    The animation is baked before this function returns, so later edits to the scene do not affect the output.
    """
    shot = read_shot(Path(rig.gswap.directory))
    frame_range = clamp_frame_range(shot, frame_range)
    temporary_directory, animation_path = bake_temporary_animation(
        context, rig, shot, range(frame_range[0], frame_range[1] + 1)
    )
    options = vars(output_options) | {"frames": format_frame_range(frame_range), "animation": animation_path}
    # Apply the scene's holdout settings only if the scene's shot directory is this rig's shot.
    if to_optional_path(context.scene.gswap.directory) == shot.directory:
        options |= get_holdout_options(context.scene.gswap)
    command = prefs.build_core_command("Compositing", "composite", shot.directory, **options)
    load_output = partial(attach_output_image, path=output_options.out, frame_range=frame_range)
    return _run_and_load_output(
        command, temporary_directory, context.scene.session_uid, rig.session_uid, output_options.out, load_output
    )


def _run_and_load_output(
    command: Command,
    temporary_directory: TemporaryDirectory[str],
    scene_id: int,
    rig_id: int,
    output_path: Path,
    load_output: Callable[[bpy.types.Context, bpy.types.Object], None],
) -> JobPlan:
    with temporary_directory:
        yield command
    with use_scene(scene_id, output_path.parent) as context:
        if rig := find_rig_by_id(context.scene, rig_id):
            load_output(context, rig)
    yield f"Wrote {output_path}."


def attach_output_image(
    context: bpy.types.Context,
    rig: bpy.types.Object,
    path: Path,
    frame_range: tuple[int, int],
    is_over_plate: bool = True,
) -> None:
    """Load the frames at `path` as the rig's `delivery` image and display it."""
    rig.gswap.delivery = load_output_image(rig.gswap.delivery, path, *frame_range)
    rig.gswap.delivery_frames = frame_range
    # A comp in the plate's file format uses the plate's color space, which its metadata may not specify.
    if is_over_plate and (plate := rig.gswap.plate) and Path(plate.filepath).suffix.lower() == path.suffix.lower():
        rig.gswap.delivery.colorspace_settings.name = plate.colorspace_settings.name
    _show_output_image(context, rig)


def bake_temporary_animation(
    context: bpy.types.Context, rig: bpy.types.Object, shot: Shot, frame_numbers: Sequence[int]
) -> tuple[TemporaryDirectory[str], Path]:
    """Bake the rig's animation at `frame_numbers` to a file in a new temporary directory.

    Returns the directory, which the caller must clean up, and the file's path.
    """
    temporary_directory = TemporaryDirectory(prefix="gswap-")
    path = Path(temporary_directory.name, "animation.npz")
    save_animation(path, context, rig, shot, frame_numbers)
    return temporary_directory, path


def clamp_frame_range(shot: Shot, frame_range: tuple[int, int]) -> tuple[int, int]:
    """Return the intersection of `frame_range` with the shot's range, or raise `UserError` if it is empty."""
    first_frame, last_frame = max(frame_range[0], shot.frame_range[0]), min(frame_range[1], shot.frame_range[1])
    if first_frame > last_frame:
        raise UserError(
            f"Frames {format_frame_range(frame_range)} are outside the shot's range, "
            f"{format_frame_range(shot.frame_range)}"
        )
    return first_frame, last_frame


def _show_output_image(context: bpy.types.Context, rig: bpy.types.Object) -> None:
    if bpy.app.background:
        return
    windows = context.window_manager.windows
    areas = [area for window in windows for area in window.screen.areas if area.ui_type == "IMAGE_EDITOR"]
    if not areas:
        bpy.ops.wm.window_new()
        areas = windows[-1].screen.areas
        areas[0].ui_type = "IMAGE_EDITOR"
    space, (first_frame, last_frame) = areas[0].spaces.active, rig.gswap.delivery_frames
    space.image = rig.gswap.delivery
    image_user = space.image_user
    image_user.frame_start = first_frame
    image_user.frame_duration = last_frame - first_frame + 1
    image_user.use_auto_refresh = True
    image_user.frame_offset = 0 if space.image.source == "MOVIE" else first_frame - 1


classes = (GSWAP_OT_build_compositor, GSWAP_OT_deliver, GSWAP_OT_render_avatar, GSWAP_OT_view_delivery)
