"""Operators that generate a performance from a video or audio file, and rig utility operators."""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory

import bpy
from bpy.props import BoolProperty, StringProperty

from .. import prefs
from ..errors import UserError
from ..props import to_absolute_path, to_optional_path
from ..scene.controls import reset_controls
from ..scene.fcurves import add_performance_strip
from ..scene.setup import configure_scene
from ..shot import read_performance, read_shot
from ..worker.job import JobPlan
from .base import JobOperator, RigOperator, find_rig_by_id, require_active_rig, use_scene
from .composite import clamp_frame_range, format_frame_range


class PerformanceOperator(JobOperator):
    core_command, source_option = "", ""

    filepath: StringProperty(subtype="FILE_PATH", options={"HIDDEN", "SKIP_SAVE"})

    @classmethod
    def check_preconditions(cls, context: bpy.types.Context) -> None:
        super().check_preconditions(context)
        require_active_rig(context)

    def invoke(self, context: bpy.types.Context, event: bpy.types.Event) -> set[str]:
        return self.open_file_browser(context)

    def get_core_options(self) -> dict[str, object]:
        raise NotImplementedError

    def create_plan(self, context: bpy.types.Context) -> JobPlan:
        if not self.filepath:
            raise UserError("Choose a file")
        rig, scene, source_path = require_active_rig(context), context.scene, to_absolute_path(self.filepath)
        shot, scene_id, rig_id = read_shot(Path(rig.gswap.directory)), scene.session_uid, rig.session_uid
        options = self.get_core_options() | {
            self.source_option: source_path,
            "frames": format_frame_range(clamp_frame_range(shot, (scene.frame_start, scene.frame_end))),
        }
        with TemporaryDirectory(prefix="gswap-") as temporary_directory:
            animation_path = Path(temporary_directory, "keys.npz")
            yield prefs.build_core_command(
                f"Following {source_path.name}", self.core_command, shot.directory, out=animation_path, **options
            )
            performance = read_performance(animation_path, len(shot.head.expression_names))
        with use_scene(scene_id, shot.directory) as context:
            if not (rig := find_rig_by_id(context.scene, rig_id)) or not rig.gswap.track:
                raise UserError("The avatar or its track has been deleted")
            add_performance_strip(
                rig.gswap.track, source_path.stem, performance, shot, include_head=not options["over_plate"]
            )
            track_name = rig.gswap.track.name
        yield f"Added the NLA strip {source_path.stem} to {track_name}. Mute it to restore the tracked performance."


class GSWAP_OT_reenact(PerformanceOperator):
    """Transfer the jaw, gaze and expression from another clip, an ARKit CSV file or a tracker's output"""

    bl_idname = "gswap.reenact"
    bl_label = "Act from Clip"
    core_command, source_option = "reenact", "driver"

    expression: BoolProperty(name="Expression", default=True)
    jaw: BoolProperty(name="Jaw", default=True)
    gaze: BoolProperty(name="Gaze", default=True)
    head: BoolProperty(name="Head Motion", description="For Render Avatar: the head no longer matches the plate")

    def get_core_options(self) -> dict[str, object]:
        disable_flags = {f"no_{channel}": not getattr(self, channel) for channel in ("expression", "jaw", "gaze")}
        return {**disable_flags, "no_camera": True, "over_plate": not self.head}


class GSWAP_OT_speak(PerformanceOperator):
    """Generate lip sync from the speech in an audio or video file"""

    bl_idname = "gswap.speak"
    bl_label = "Speak Sound"
    core_command, source_option = "speak", "audio"

    blinks: BoolProperty(name="Add Blinks", description="Add blinks in long intervals without one", default=True)

    def get_core_options(self) -> dict[str, object]:
        return {
            "model": to_optional_path(prefs.get_preferences().speech_model),
            "no_blinks": not self.blinks,
            "over_plate": True,
        }


class GSWAP_OT_select_rig(RigOperator):
    """Select the rig, so that the Timeline and the Graph Editor display its keyframes"""

    bl_idname = "gswap.select_rig"
    bl_label = "Select Rig"

    def run_operation(self, context: bpy.types.Context) -> None:
        rig = require_active_rig(context)
        if not rig.visible_get():
            raise UserError(f"{rig.name} is hidden")
        for obj in context.view_layer.objects.selected[:]:
            obj.select_set(False)
        rig.select_set(True)
        context.view_layer.objects.active = rig


class GSWAP_OT_reset_controls(RigOperator):
    """Reset all controls to their defaults, leaving only the tracked performance. Keyframes are preserved"""

    bl_idname = "gswap.reset_controls"
    bl_label = "Reset Controls"

    def run_operation(self, context: bpy.types.Context) -> None:
        reset_controls(require_active_rig(context))


class GSWAP_OT_view_shot(RigOperator):
    """Apply this shot's camera, resolution, frame rate and frame range to the scene"""

    bl_idname = "gswap.view_shot"
    bl_label = "View Shot"

    def run_operation(self, context: bpy.types.Context) -> None:
        rig = require_active_rig(context)
        directory = Path(rig.gswap.directory)
        for message in configure_scene(context, rig, read_shot(directory)):
            self.report({"INFO"}, message)
        context.scene.gswap.load_from_manifest(directory)


classes = (GSWAP_OT_reenact, GSWAP_OT_speak, GSWAP_OT_select_rig, GSWAP_OT_reset_controls, GSWAP_OT_view_shot)
