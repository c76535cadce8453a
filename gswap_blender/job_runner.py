"""Runs one background job at a time without blocking Blender's UI.

A timer polls the job, because a modal operator would block autosave for the duration of training.
"""

from __future__ import annotations

import textwrap

import bpy

from .worker.job import Job

_POLL_INTERVAL_SECONDS = 0.5
# Modifying the scene while a modal operator with one of these prefixes is running could crash Blender.
_EDITING_OPERATOR_PREFIXES = ("TRANSFORM_OT", "SCULPT_OT", "PAINT_OT", "MESH_OT", "GIZMOGROUP_OT")

current_job: Job | None = None
"""The running job, or else the most recent job, whose result the panels display."""


def is_job_running() -> bool:
    return current_job is not None and current_job.is_running


def start_job(job: Job) -> None:
    """Make `job` the current job and register the timer that polls it."""
    global current_job
    current_job = job
    if not bpy.app.timers.is_registered(_poll_current_job):
        bpy.app.timers.register(_poll_current_job, first_interval=_POLL_INTERVAL_SECONDS, persistent=True)


def cancel_job() -> None:
    """Cancel and clear the current job, if any, and unregister the polling timer."""
    global current_job
    if current_job:
        current_job.cancel_execution()
    current_job = None
    if bpy.app.timers.is_registered(_poll_current_job):
        bpy.app.timers.unregister(_poll_current_job)


def _poll_current_job() -> float | None:
    if not current_job:
        return None
    windows = bpy.context.window_manager.windows
    is_editing = any(
        operator.bl_idname.startswith(_EDITING_OPERATOR_PREFIXES)
        for window in windows
        for operator in window.modal_operators
    )
    previous_state = current_job.display_state
    with bpy.context.temp_override(window=windows[0]):
        current_job.poll_status(may_advance=not is_editing and not bpy.app.is_job_running("RENDER"))
        if current_job.error:
            _show_error_popup(current_job.error)
    if current_job.display_state != previous_state:
        _redraw_job_ui(windows)
    return _POLL_INTERVAL_SECONDS if current_job.is_running else None


def _redraw_job_ui(windows: bpy.types.bpy_prop_collection) -> None:
    # Clearing the status text is the only way to redraw the status bar. Skip it while a modal operator is running,
    # because it would erase that operator's status text.
    if not windows[0].modal_operators:
        windows[0].workspace.status_text_set_internal(None)
    for area in (area for window in windows for area in window.screen.areas):
        # Redraw only the sidebar and the preferences: redrawing the viewport region would restart its sampling.
        for region in area.regions:
            if area.type == "PREFERENCES" or (area.type, region.type) == ("VIEW_3D", "UI"):
                region.tag_redraw()


def _show_error_popup(message: str) -> None:
    def draw_popup(menu: bpy.types.Menu, context: bpy.types.Context) -> None:
        for line in textwrap.wrap(message, 90):
            menu.layout.label(text=line, translate=False)

    bpy.context.window_manager.popup_menu(draw_popup, title="GaussianSwap", icon="ERROR")
