"""UI widgets: wrapped text, sliders, thumbnails and the job status box."""

from __future__ import annotations

import textwrap
from pathlib import Path

import bpy
import bpy.utils.previews

from .. import job_runner
from ..scene.drivers import format_custom_property_path

_CHARACTER_WIDTH_PX, _MARGIN_PX = 5.7, 62
_MAX_MESSAGE_COUNT = 20
_thumbnails: bpy.utils.previews.ImagePreviewCollection | None = None
_thumbnail_mtimes: dict[str, int] = {}


def draw_paragraph(layout: bpy.types.UILayout, context: bpy.types.Context, text: str, icon: str = "NONE") -> None:
    """Draw `text` wrapped to the region's width, with one label per line, because Blender's labels do not wrap."""
    scale = context.preferences.system.ui_scale or 1
    width = (context.region.width / scale if context.region else 300) - _MARGIN_PX - (0 if icon == "NONE" else 25)
    column = layout.column(align=True)
    column.scale_y = 0.8
    for index, line in enumerate(textwrap.wrap(text, max(12, int(width / _CHARACTER_WIDTH_PX)))):
        column.label(text=line, translate=False, icon=icon if index == 0 or icon == "NONE" else "BLANK1")


def draw_hint(layout: bpy.types.UILayout, context: bpy.types.Context, text: str) -> None:
    column = layout.column()
    column.active = False
    draw_paragraph(column, context, text)


def draw_section(layout: bpy.types.UILayout, title: str, is_closed: bool) -> bpy.types.UILayout | None:
    """Draw a collapsible subpanel and return its body layout, or None if it is collapsed."""
    header, body = layout.panel(f"gswap_{title}", default_closed=is_closed)
    header.label(text=title)
    return body


def draw_sliders(
    layout: bpy.types.UILayout, owner: bpy.types.Object, names: list[str], use_raw_names: bool = False
) -> None:
    """Draw a slider and a keyframe decorator for each custom property of `owner` in `names`."""
    column = layout.column(align=True)
    for name in names:
        row, path = column.row(align=True), format_custom_property_path(name)
        row.prop(owner, path, text=name if use_raw_names else name.replace("_", " ").title(), slider=True)
        row.prop_decorator(owner, path)


def load_thumbnail(path: Path) -> int:
    """Return the icon ID for the image at `path`, or 0 if the file is missing. Reload it when its mtime changes."""
    global _thumbnails
    try:
        name, mtime_ns = str(path), path.stat().st_mtime_ns
    except OSError:
        return 0
    if _thumbnails is None:
        _thumbnails = bpy.utils.previews.new()
    if _thumbnail_mtimes.get(name) != mtime_ns:
        if name in _thumbnails:
            del _thumbnails[name]
        # Reading `image_size` forces a synchronous load, which avoids a spinner for each new training preview.
        _thumbnails.load(name, name, "IMAGE", force_reload=True).image_size[:]
        _thumbnail_mtimes[name] = mtime_ns
    return _thumbnails[name].icon_id


def free_thumbnails() -> None:
    global _thumbnails
    if _thumbnails is not None:
        bpy.utils.previews.remove(_thumbnails)
    _thumbnails = None
    _thumbnail_mtimes.clear()


def draw_job(layout: bpy.types.UILayout, context: bpy.types.Context) -> None:
    if not (job := job_runner.current_job):
        return
    box = layout.box()
    row = box.split(factor=0.68) if job.is_running else box.row()
    if job.is_running:
        row.label(text=job.title, translate=False)
        row.operator("gswap.cancel")
        box.progress(text=job.task, factor=job.progress_fraction, translate=False)
        if job.seconds_left is not None:
            box.label(text=f"{_format_duration(job.seconds_left)} left in this step")
    else:
        row.alert = bool(job.error)
        row.label(text="Failed" if job.error else "Finished", icon="ERROR" if job.error else "CHECKMARK")
        row.operator("gswap.cancel", text="", icon="X", emboss=False)
        if job.error:
            draw_paragraph(box, context, job.error)
    if job.preview and not job.error and (icon := load_thumbnail(job.preview)):
        box.template_icon(icon, scale=8)
    if job.messages:
        # Collapse the messages while the job runs, so that network and color space logs do not displace the progress.
        header, body = box.panel(f"gswap_notes_{job.is_running}", default_closed=job.is_running)
        header.label(text="Notes")
        for message in job.messages[-_MAX_MESSAGE_COUNT:] if body else ():
            draw_hint(body, context, message)


def draw_status_bar(header: bpy.types.Header, context: bpy.types.Context) -> None:
    """Draw the running job's progress in the status bar, because the sidebar may be closed or scrolled."""
    if (job := job_runner.current_job) and job.is_running:
        row = header.layout.row(align=True)
        row.ui_units_x = 16
        remaining_text = "" if job.seconds_left is None else f", {_format_duration(job.seconds_left)} left"
        row.progress(text=job.task + remaining_text, factor=job.progress_fraction, translate=False)
        row.operator("gswap.cancel", text="", icon="CANCEL")


def _format_duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    return f"{seconds:.0f} s" if seconds < 90 else f"{minutes} min" if minutes < 90 else f"{minutes / 60:.1f} h"
