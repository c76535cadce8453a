"""The Animate panel, which displays the active rig's controls."""

from __future__ import annotations

from typing import Any

import bpy

from ..props import get_active_rig
from ..scene import controls
from .stages import SidebarPanel
from .widgets import draw_hint, draw_section, draw_sliders


class GSWAP_UL_expressions(bpy.types.UIList):
    def draw_item(
        self,
        context: bpy.types.Context,
        layout: bpy.types.UILayout,
        rig_properties: Any,
        item: Any,
        icon: int,
        active_data: Any,
        active_property: str,
    ) -> None:
        draw_sliders(layout, rig_properties.id_data, [item.name], use_raw_names=True)


class GSWAP_PT_animate(SidebarPanel):
    bl_label = "4. Animate"
    bl_order = 5

    def draw(self, context: bpy.types.Context) -> None:
        layout, rig = self.layout, get_active_rig(context)
        if not rig:
            draw_hint(layout, context, "The controls appear here once a shot is tracked or imported.")
            return
        row = layout.row(align=True)
        row.label(text=rig.name, icon="OUTLINER_OB_ARMATURE", translate=False)
        row.operator("gswap.select_rig", text="", icon="RESTRICT_SELECT_OFF", depress=rig.select_get())
        row.operator("gswap.view_shot", text="", icon="VIEW_CAMERA")
        row.operator("gswap.reset_controls", text="", icon="LOOP_BACK")
        if rig.gswap.splats:
            layout.row().prop(rig.gswap, "display", expand=True)
        draw_hint(layout, context, "Controls add to the tracked performance. Click a dot to set a key.")

        sections = (
            ("Face", (*controls.JAW_CONTROLS, *rig.gswap.named, *controls.GAZE_CONTROLS), False),
            ("Neck and Head", (*controls.NECK_CONTROLS, *controls.HEAD_CONTROLS), True),
            ("Tracked Performance", controls.STRENGTH_CONTROLS, True),
        )
        for title, entries, is_closed in sections:
            if body := draw_section(layout, title, is_closed):
                draw_sliders(body, rig, [entry.name for entry in entries])
        if body := draw_section(layout, "Another Performance", True):
            draw_hint(body, context, "Replaces the tracked face over the scene's range. Your keys stay.")
            body.operator("gswap.reenact", icon="FILE_MOVIE")
            body.operator("gswap.speak", icon="SOUND")
        if body := draw_section(layout, "Every Expression", True):
            body.template_list(
                "GSWAP_UL_expressions", "", rig.gswap, "expressions", rig.gswap, "active_expression", rows=10
            )


classes = (GSWAP_UL_expressions, GSWAP_PT_animate)
