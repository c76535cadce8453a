"""Operators that export manual corrections to the core: a mask as roto mattes, and keyframes as a new track."""

from __future__ import annotations

from pathlib import Path

import bpy
from bpy.props import EnumProperty

from .. import prefs
from ..errors import UserError
from ..props import generate_shot_paths, to_optional_path
from ..scene.bake import find_frames_with_face
from ..scene.roto import write_mattes
from ..shot import read_shot
from ..worker.job import JobPlan
from .base import BaseOperator, JobOperator, find_rig_by_id, load_shot, require_active_rig, use_scene
from .composite import bake_temporary_animation, find_next_version_path, format_frame_range

# Keeps the item strings alive: Blender holds no references to the strings that a dynamic enum callback returns.
_mask_items: list[tuple[str, str, str]] = []


def _get_mask_items(operator: bpy.types.OperatorProperties, context: bpy.types.Context) -> list[tuple[str, str, str]]:
    _mask_items[:] = [(mask.name, mask.name, "") for mask in bpy.data.masks]
    return _mask_items


class GSWAP_OT_roto_from_mask(BaseOperator):
    """Render a mask to mattes in the shot directory and use them as Roto. Run it again after editing the mask"""

    bl_idname = "gswap.roto_from_mask"
    bl_label = "Roto from Mask"

    mask: EnumProperty(name="Mask", items=_get_mask_items)

    @classmethod
    def check_preconditions(cls, context: bpy.types.Context) -> None:
        _require_rig_with_plate(context)
        if not bpy.data.masks:
            raise UserError("Draw a mask over the plate first, in the Movie Clip Editor")

    def run_operation(self, context: bpy.types.Context) -> None:
        rig = _require_rig_with_plate(context)
        shot = read_shot(Path(rig.gswap.directory))
        version_directory = find_next_version_path(shot.directory / "roto")
        # Include the version in the file name, because `tracking_signature` contains file names but not directories.
        pattern = version_directory / f"{version_directory.name}.####.png"
        write_mattes(bpy.data.masks[self.mask], pattern, rig.gswap.plate.size[:], shot.frame_range)
        context.scene.gswap.load_from_manifest(shot.directory)
        context.scene.gswap.holdout = str(pattern)
        self.report({"INFO"}, "The mask is now a holdout in deliveries. Track again to exclude it from training too")


class GSWAP_OT_retrack(JobOperator):
    """Create a new, untrained shot whose track is the keyframed head. The current shot is preserved and hidden"""

    bl_idname = "gswap.retrack"
    bl_label = "Use Keys as Track"

    @classmethod
    def check_preconditions(cls, context: bpy.types.Context) -> None:
        super().check_preconditions(context)
        _require_rig_with_plate(context)

    def create_plan(self, context: bpy.types.Context) -> JobPlan:
        rig, settings = _require_rig_with_plate(context), context.scene.gswap
        shot, scene_id, rig_id = read_shot(Path(rig.gswap.directory)), context.scene.session_uid, rig.session_uid
        if not shot.plate:
            raise UserError(f"{shot.directory}: this shot has no plate")
        frame_numbers = find_frames_with_face(context, rig, range(shot.frame_range[0], shot.frame_range[1] + 1))
        if not frame_numbers:
            raise UserError("Face Found is 0 in every frame")
        settings.load_from_manifest(shot.directory)
        directory = next(directory for directory in generate_shot_paths(shot.directory) if not directory.exists())
        options = {
            "shot": directory,
            "plate": shot.plate.path,
            "frames": format_frame_range(shot.frame_range),
            "colorspace": shot.plate.colorspace or None,
            "preset": settings.preset,
            "head": to_optional_path(settings.head_file),
            "no_auto_holdout": not settings.auto_holdout,
        }
        temporary_directory, animation_path = bake_temporary_animation(context, rig, shot, frame_numbers)
        with temporary_directory:
            track_path = Path(temporary_directory.name, "keys.npz")
            yield prefs.build_core_command(
                "Reading the keys", "export", shot.directory, format="npz", out=track_path, animation=animation_path
            )
            yield prefs.build_core_command("Making the new shot", "import-track", track_path, **options)
        with use_scene(scene_id, directory) as context:
            old_rig = find_rig_by_id(context.scene, rig_id)
            messages = load_shot(context, directory)
            # Hide the old rig instead of reusing it: its keyframes are baked into the new track and would apply twice.
            for obj in (old_rig, *old_rig.children) if old_rig else ():
                obj.hide_viewport = obj.hide_render = True
            settings = context.scene.gswap
            settings.directory = str(directory)
            settings.tracked_with = settings.tracking_signature
        yield from messages
        yield f"{directory.name} uses the keyframes as its track. Train and Swap it, or press Replace Face."


def _require_rig_with_plate(context: bpy.types.Context) -> bpy.types.Object:
    if not (rig := require_active_rig(context)).gswap.plate:
        raise UserError(f"{rig.name} has no plate")
    return rig


classes = (GSWAP_OT_roto_from_mask, GSWAP_OT_retrack)
