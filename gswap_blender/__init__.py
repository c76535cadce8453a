"""GaussianSwap's Blender extension. It depends only on bpy and numpy; the core runs in a subprocess."""

import bpy

from . import job_runner, ops, path_remap, prefs, props, usd
from .ops.import_export import menu_entries
from .ui import animate, stages
from .ui.widgets import draw_status_bar, free_thumbnails

_CLASSES = (*props.classes, *prefs.classes, *ops.classes, *usd.classes, *stages.classes, *animate.classes)
_MENU_ENTRIES = (*menu_entries, (bpy.types.STATUSBAR_HT_header, draw_status_bar))


def register() -> None:
    for cls in _CLASSES:
        bpy.utils.register_class(cls)
    bpy.types.Scene.gswap = bpy.props.PointerProperty(type=props.GSWAP_PG_settings)
    bpy.types.Object.gswap = bpy.props.PointerProperty(type=props.GSWAP_PG_rig)
    for menu, draw_function in _MENU_ENTRIES:
        menu.append(draw_function)
    for handler_list, handler in path_remap.handlers:
        handler_list.append(handler)


def unregister() -> None:
    job_runner.cancel_job()
    free_thumbnails()
    for handler_list, handler in path_remap.handlers:
        handler_list.remove(handler)
    for menu, draw_function in _MENU_ENTRIES:
        menu.remove(draw_function)
    del bpy.types.Object.gswap, bpy.types.Scene.gswap
    for cls in reversed(_CLASSES):
        bpy.utils.unregister_class(cls)
