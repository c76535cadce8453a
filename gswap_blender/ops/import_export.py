"""Import and export operators, their File menu entries, and the drag-and-drop file handler."""

from __future__ import annotations

from pathlib import Path

import bpy
from bpy.props import BoolProperty, CollectionProperty, EnumProperty, FloatProperty, StringProperty

from .. import prefs
from ..errors import UserError
from ..props import generate_shot_paths, to_absolute_path, to_optional_path
from ..shot import read_shot, schema
from ..ui.widgets import draw_hint
from ..worker.job import JobPlan
from .base import BaseOperator, JobOperator, load_shot, parse_shot_directory, require_active_rig, use_scene
from .composite import bake_temporary_animation
from .stages import run_and_load_shot


class GSWAP_OT_import_shot(BaseOperator):
    """Import a shot's head, performance, camera and avatar, or update its existing rig and preserve the keyframes"""

    bl_idname = "gswap.import_shot"
    bl_label = "Import Shot"

    directory: StringProperty(name="Shot Folder", subtype="DIR_PATH", options={"SKIP_SAVE"})
    filepath: StringProperty(
        description="Any file in the shot directory", subtype="FILE_PATH", options={"HIDDEN", "SKIP_SAVE"}
    )
    # A file handler sets `directory` only if the operator also defines `files`.
    files: CollectionProperty(type=bpy.types.OperatorFileListElement, options={"HIDDEN", "SKIP_SAVE"})
    filter_glob: StringProperty(default=schema.MANIFEST_FILE, options={"HIDDEN"})
    as_copy: BoolProperty(
        name="As Another Copy",
        description="Add a second avatar even if the scene already has this shot",
        options={"SKIP_SAVE"},
    )

    def invoke(self, context: bpy.types.Context, event: bpy.types.Event) -> set[str]:
        if self.directory or self.filepath:
            return self.execute(context)
        context.window_manager.fileselect_add(self)
        return {"RUNNING_MODAL"}

    def run_operation(self, context: bpy.types.Context) -> None:
        directory = parse_shot_directory(self.directory or self.filepath)
        for message in load_shot(context, directory, self.as_copy):
            self.report({"WARNING"}, message)
        context.scene.gswap.load_from_manifest(directory)


class GSWAP_OT_import_track(JobOperator):
    """Create a shot from an external FLAME track or a mesh sequence, and import it"""

    bl_idname = "gswap.import_track"
    bl_label = "Import Track"

    filepath: StringProperty(name="Track", subtype="FILE_PATH", options={"SKIP_SAVE"})
    head: StringProperty(name="Head Model", description="The FLAME model (.pkl) that the track was made with")
    plate: StringProperty(name="Plate", description="The footage that was tracked. Training requires it")
    shot: StringProperty(name="Shot Folder", description="If empty, a new directory", options={"SKIP_SAVE"})
    crop: StringProperty(name="Crop", description="The tracker's bbox.pt or crop_ymin_ymax_xmin_xmax.npy, if not found")
    camera: StringProperty(name="Camera", description="A transforms.json, for a track that has no camera")
    camera_id: StringProperty(name="Camera ID", description="The ID of the plate's camera, if the track has several")
    track_rate: FloatProperty(
        name="Track Rate", description="The frame rate. If 0, inferred from the frame counts", min=0
    )

    def invoke(self, context: bpy.types.Context, event: bpy.types.Event) -> set[str]:
        self.head, self.plate = context.scene.gswap.head_file, context.scene.gswap.plate
        return self.open_file_browser(context)

    def draw(self, context: bpy.types.Context) -> None:
        draw_hint(
            self.layout,
            context,
            "Choose the tracker's file, or open its directory. Head Model and Plate come from the sidebar.",
        )
        column = self.layout.column()
        column.use_property_split, column.use_property_decorate = True, False
        for name in ("head", "plate", "shot", "crop", "camera", "camera_id", "track_rate"):
            column.prop(self, name)

    def create_plan(self, context: bpy.types.Context) -> JobPlan:
        if not self.filepath:
            raise UserError("Choose a track")
        track_path, scene_id = to_absolute_path(self.filepath), context.scene.session_uid
        directory = to_optional_path(self.shot) or next(
            directory for directory in generate_shot_paths(track_path) if not directory.exists()
        )
        options: dict[str, object] = {
            name: to_optional_path(getattr(self, name)) for name in ("head", "plate", "crop", "camera")
        }
        options |= {"camera_id": self.camera_id or None, "track_rate": self.track_rate or None}
        options["colorspace"] = (self.plate and context.scene.gswap.colorspace) or None
        preset, head_model_path = context.scene.gswap.preset, str(options["head"] or "")
        command = prefs.build_core_command(
            "Importing the track", "import-track", track_path, shot=directory, preset=preset, **options
        )
        yield from run_and_load_shot([command], scene_id, directory)
        with use_scene(scene_id, directory) as context:
            context.scene.gswap.head_file, context.scene.gswap.tracked_with = head_model_path, ""
            context.scene.gswap.load_from_manifest(directory)


class GSWAP_OT_export(JobOperator):
    """Export the keyframed head mesh, splats or parameters for each frame in the scene's frame range"""

    bl_idname = "gswap.export"
    bl_label = "Export Avatar"

    directory: StringProperty(name="Folder", subtype="DIR_PATH", options={"SKIP_SAVE"})
    format: EnumProperty(
        name="Format",
        items=(
            ("ply", "Splats (.ply)", "World-space Gaussians for each frame, in the layout that splat viewers read"),
            ("obj", "Head (.obj)", "The posed mesh for each frame"),
            ("npz", "Parameters (.npz)", "Expression, pose and camera"),
        ),
    )
    overwrite: BoolProperty(name="Overwrite", description="Replace files that this shot did not write")

    @classmethod
    def check_preconditions(cls, context: bpy.types.Context) -> None:
        super().check_preconditions(context)
        require_active_rig(context)

    def invoke(self, context: bpy.types.Context, event: bpy.types.Event) -> set[str]:
        return self.open_file_browser(context)

    def create_plan(self, context: bpy.types.Context) -> JobPlan:
        if not self.directory:
            raise UserError("Choose an output directory")
        rig, scene = require_active_rig(context), context.scene
        shot, output_directory = read_shot(Path(rig.gswap.directory)), to_absolute_path(self.directory)
        temporary_directory, animation_path = bake_temporary_animation(
            context, rig, shot, range(scene.frame_start, scene.frame_end + 1)
        )
        options = {"format": self.format, "animation": animation_path, "overwrite": self.overwrite}
        options["out"] = output_directory / "parameters.npz" if self.format == "npz" else output_directory
        options["stage"] = "swapped" if shot.is_swapped else "avatar" if shot.avatar else "track"
        with temporary_directory:
            yield prefs.build_core_command("Exporting", "export", shot.directory, **options)


class GSWAP_FH_shot(bpy.types.FileHandler):
    bl_idname = "GSWAP_FH_shot"
    bl_label = "GaussianSwap Shot"
    bl_import_operator = GSWAP_OT_import_shot.bl_idname
    bl_file_extensions = ".json"

    @classmethod
    def poll_drop(cls, context: bpy.types.Context) -> bool:
        return context.area is not None and context.area.type in ("VIEW_3D", "OUTLINER")


def draw_import_menu(menu: bpy.types.Menu, context: bpy.types.Context) -> None:
    menu.layout.operator(GSWAP_OT_import_shot.bl_idname, text="GaussianSwap Shot (shot.json)")
    menu.layout.operator(GSWAP_OT_import_track.bl_idname, text="FLAME Track or Mesh Sequence")


def draw_export_menu(menu: bpy.types.Menu, context: bpy.types.Context) -> None:
    menu.layout.operator(GSWAP_OT_export.bl_idname, text="GaussianSwap Avatar (.ply, .obj, .npz)")


menu_entries = (
    (bpy.types.TOPBAR_MT_file_import, draw_import_menu),
    (bpy.types.TOPBAR_MT_file_export, draw_export_menu),
)
classes = (GSWAP_OT_import_shot, GSWAP_OT_import_track, GSWAP_OT_export, GSWAP_FH_shot)
