"""The sidebar panels of the pipeline stages, in execution order."""

from __future__ import annotations

from typing import ClassVar

import bpy

from .. import job_runner, prefs
from ..errors import UserError
from ..ops.base import BaseOperator
from ..ops.stages import GSWAP_OT_run_all, GSWAP_OT_swap, GSWAP_OT_track, GSWAP_OT_train
from ..props import get_active_rig, to_absolute_path
from ..scene.fcurves import FACE_FOUND_PROPERTY
from ..scene.setup import list_gap_markers
from .widgets import draw_hint, draw_job, draw_paragraph, draw_section, draw_sliders, load_thumbnail

_LABEL_WIDTH_FRACTION = 0.28
_MAX_LISTED_GAP_COUNT = 4


class SidebarPanel(bpy.types.Panel):
    bl_space_type = "VIEW_3D"
    bl_region_type = "UI"
    bl_category = "GaussianSwap"


class StagePanel(SidebarPanel):
    bl_options: ClassVar = {"DEFAULT_CLOSED"}
    step = ""

    def draw_header_preset(self, context: bpy.types.Context) -> None:
        manifest = context.scene.gswap.try_read_manifest()
        if manifest and self.step in manifest.steps:
            self.layout.label(text="Done  ", icon="CHECKMARK")


class GSWAP_PT_job(SidebarPanel):
    bl_label = "Job"
    bl_order = 0

    @classmethod
    def poll(cls, context: bpy.types.Context) -> bool:
        return job_runner.current_job is not None

    def draw(self, context: bpy.types.Context) -> None:
        draw_job(self.layout, context)


class GSWAP_PT_shot(SidebarPanel):
    bl_label = "Shot"
    bl_order = 1

    def draw(self, context: bpy.types.Context) -> None:
        layout, settings = self.layout, context.scene.gswap
        try:
            prefs.find_interpreter()
        except UserError as error:
            box = layout.box()
            draw_paragraph(box, context, str(error), "INFO")
            button = box.operator("preferences.addon_show", text="Open Preferences")
            button.module = prefs.GSWAP_AP_preferences.bl_idname

        # List the gaps here, because the timeline's default height is too small to display markers.
        if gap_names := [marker.name for marker in list_gap_markers(context.scene)]:
            gap_summary = "; ".join(gap_names[:_MAX_LISTED_GAP_COUNT])
            if len(gap_names) > _MAX_LISTED_GAP_COUNT:
                gap_summary += "; and more"
            draw_paragraph(layout.box(), context, f"Some frames are left unmodified. {gap_summary}", "ERROR")

        _draw_field(layout, settings, "plate", "Video or sequence")
        _draw_field(layout, settings, "face", "The only one").operator("gswap.find_faces", text="", icon="VIEWZOOM")
        row = layout.split(factor=_LABEL_WIDTH_FRACTION)
        row.label(text="New Face")
        row.operator("gswap.add_sources", icon="ADD")
        grid = layout.grid_flow(row_major=True, columns=2, even_columns=True)
        for index, source in enumerate(settings.sources):
            cell, path = grid.box().column(align=True), to_absolute_path(source.path)
            if icon := load_thumbnail(path):
                cell.template_icon(icon, scale=3.5)
            row = cell.row(align=True)
            row.alert = not path.is_file()
            row.label(text=path.name, translate=False)
            row.operator("gswap.remove_source", text="", icon="X", emboss=False).index = index
        _draw_field(layout, settings, "consent", "Release or contract no.")
        _draw_field(layout, settings, "preset")
        _draw_field(layout, settings, "directory", "Automatic", "Folder")
        _draw_stage_button(layout, context, GSWAP_OT_run_all, "PLAY")
        draw_hint(layout, context, "This runs every stage below. You can also run them individually.")
        row = layout.row(align=True)
        row.operator("gswap.import_shot", icon="IMPORT")
        row.operator("gswap.reuse", icon="DUPLICATE")


class GSWAP_PT_track(StagePanel):
    bl_label = "1. Track"
    bl_order = 2
    step = "track"

    def draw(self, context: bpy.types.Context) -> None:
        layout, settings = self.layout, context.scene.gswap
        draw_hint(
            layout, context, "Fits a head and a camera to the plate. Play it back to verify that the mesh is aligned."
        )
        _draw_field(layout, settings, "head_file", "Built in, or FLAME .pkl", "Head")
        _draw_field(layout, settings, "colorspace", "Automatic", "Colours")
        row = _draw_field(layout, settings, "holdout", "Optional mattes")
        row.operator_menu_enum("gswap.roto_from_mask", "mask", text="", icon="MOD_MASK")
        layout.prop(settings, "auto_holdout")
        layout.prop(settings, "use_frames")
        if settings.use_frames:
            row = layout.row(align=True)
            row.prop(settings, "frame_first")
            row.prop(settings, "frame_last")
        _draw_stage_button(layout, context, GSWAP_OT_track, "TRACKER")
        layout.operator("gswap.import_track", text="Import Another Tracker's Track", icon="IMPORT")
        rig = get_active_rig(context)
        if rig and rig.gswap.track and (body := draw_section(layout, "Fix the Track", True)):
            draw_hint(
                body, context, "Key the controls under Animate until the mesh fits. In a gap, also key Face Found to 1."
            )
            draw_sliders(body, rig.gswap.track, [FACE_FOUND_PROPERTY])
            body.operator("gswap.retrack", icon="FILE_REFRESH")


class GSWAP_PT_train(StagePanel):
    bl_label = "2. Train"
    bl_order = 3
    step = "avatar"

    def draw(self, context: bpy.types.Context) -> None:
        draw_hint(self.layout, context, "Trains an avatar of the performer, in the plate's lighting.")
        _draw_stage_button(self.layout, context, GSWAP_OT_train, "OUTLINER_OB_POINTCLOUD")


class GSWAP_PT_swap(StagePanel):
    bl_label = "3. Swap"
    bl_order = 4
    step = "swapped"

    def draw(self, context: bpy.types.Context) -> None:
        draw_hint(
            self.layout, context, "Gives the avatar the face in the photos. New photos need only this stage again."
        )
        column = self.layout.column(align=True)
        column.prop(context.scene.gswap, "strength")
        column.prop(context.scene.gswap, "skin_tone")
        _draw_stage_button(self.layout, context, GSWAP_OT_swap, "USER")


class GSWAP_PT_composite(SidebarPanel):
    bl_label = "5. Composite"
    bl_order = 6
    bl_options: ClassVar = {"DEFAULT_CLOSED"}

    def draw(self, context: bpy.types.Context) -> None:
        layout, settings = self.layout, context.scene.gswap
        layout.prop(settings, "whole_head")
        layout.separator(type="LINE")
        draw_hint(
            layout, context, "Delivery frames are relit to the plate, and remove the old performance under your keys."
        )
        _draw_field(layout, settings, "output", "New version in the shot")
        row = layout.row()
        row.prop(settings, "use_passes")
        if settings.output:
            row.prop(settings, "overwrite")
        row = layout.row(align=True)
        row.scale_y = 1.4
        row.operator("gswap.deliver", text="This Frame", icon="RENDER_STILL").frames = "CURRENT"
        row.operator("gswap.deliver", text="Frame Range", icon="RENDER_ANIMATION").frames = "RANGE"
        if (rig := get_active_rig(context)) and rig.gswap.delivery:
            layout.operator("gswap.view_delivery", icon="IMAGE")
        layout.separator(type="LINE")
        draw_hint(
            layout, context, "For previews and work with CG, F12 can composite Blender's own render over the plate."
        )
        layout.operator("gswap.build_compositor", icon="NODE_COMPOSITING")
        if body := draw_section(layout, "Without the Plate", True):
            draw_hint(body, context, "The whole head over a new background. Orbit has a first and a last angle.")
            _draw_field(body, settings, "background", "None, a color or a file", "Behind")
            _draw_field(body, settings, "orbit")
            _draw_field(body, settings, "render_output", "New version in the shot")
            row = body.row()
            row.prop(settings, "use_body")
            if settings.render_output:
                row.prop(settings, "overwrite")
            body.operator("gswap.render_avatar", icon="RENDER_ANIMATION")


def _draw_field(
    layout: bpy.types.UILayout, settings: bpy.types.PropertyGroup, name: str, placeholder: str = "", label: str = ""
) -> bpy.types.UILayout:
    """Draw the property `name` with a label, and return its row, to which the caller can add an icon button."""
    split = layout.split(factor=_LABEL_WIDTH_FRACTION)
    split.label(text=label or settings.bl_rna.properties[name].name)
    row = split.row(align=True)
    row.prop(settings, name, text="", placeholder=placeholder)
    return row


def _draw_stage_button(
    layout: bpy.types.UILayout, context: bpy.types.Context, operator: type[BaseOperator], icon: str
) -> None:
    """Draw the button for `operator` and, below it, the message of its first unmet precondition."""
    row = layout.row()
    row.scale_y = 1.4
    row.operator(operator.bl_idname, icon=icon)
    try:
        prefs.find_interpreter()
    except UserError:
        return
    try:
        operator.check_preconditions(context)
    except UserError as error:
        if not job_runner.is_job_running():
            draw_paragraph(layout, context, str(error), "INFO")


classes = (GSWAP_PT_job, GSWAP_PT_shot, GSWAP_PT_track, GSWAP_PT_train, GSWAP_PT_swap, GSWAP_PT_composite)
