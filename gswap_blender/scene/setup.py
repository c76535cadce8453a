"""Configuration of a scene and its viewports for one shot."""

from __future__ import annotations

import re

import bpy
import numpy as np

from ..shot import Shot
from .splat_nodes import HAS_NATIVE_SPLATS

# Quads are transparent surfaces, and Cycles renders a ray black after it exceeds `transparent_max_bounces`.
_MIN_TRANSPARENT_BOUNCES = 256
_GAP_MARKER_PATTERN = re.compile(r"(Missed|Not tracked) \d+(-\d+)?")


def configure_scene(context: bpy.types.Context, rig: bpy.types.Object, shot: Shot) -> list[str]:
    """Apply the camera, resolution, frame rate and range of `shot` to the scene, and return user-facing messages."""
    scene, render = context.scene, context.scene.render
    scene.camera = rig.gswap.camera
    match_plate_settings(scene, shot)
    if shot.plate:
        render.fps = max(1, round(shot.plate.frame_rate))
        render.fps_base = float(render.fps / shot.plate.frame_rate)
    first_frame, last_frame = shot.frame_range
    scene.frame_start, scene.frame_end = first_frame, last_frame
    scene.frame_set(scene.frame_current if first_frame <= scene.frame_current <= last_frame else first_frame)
    if not HAS_NATIVE_SPLATS and hasattr(scene, "cycles"):
        scene.cycles.transparent_max_bounces = max(scene.cycles.transparent_max_bounces, _MIN_TRANSPARENT_BOUNCES)
    for space in _list_viewports(context):
        space.region_3d.view_perspective = "CAMERA"
        space.overlay.show_relationship_lines = False
    _zoom_timelines_to_range(context)
    _update_gap_markers(scene, shot)
    messages = []
    if len(shot.untracked_frames):
        messages.append("The original face may be visible in the frames that the timeline marks as Missed")
    if (cube := scene.objects.get("Cube")) and _is_startup_cube(cube):
        cube.hide_viewport = cube.hide_render = True
        messages.append("The default cube is hidden, because the camera is inside it")
    return messages


def match_plate_settings(scene: bpy.types.Scene, shot: Shot) -> None:
    """Set the render resolution to the plate's, and disable AgX, Filmic and dithering, which alter its colors."""
    render, view_settings = scene.render, scene.view_settings
    render.resolution_x, render.resolution_y = int(shot.track.width), int(shot.track.height)
    render.resolution_percentage, render.pixel_aspect_x, render.pixel_aspect_y = 100, 1, 1
    render.film_transparent, render.dither_intensity = True, 0
    # Replace only Blender's built-in tone mapping. View transforms of a custom OpenColorIO config are unchanged.
    if view_settings.view_transform in ("AgX", "Filmic"):
        view_settings.view_transform, view_settings.look = "Standard", "None"


def add_provenance_metadata(scene: bpy.types.Scene, shot: Shot) -> None:
    """Add the alteration notice and consent ID to the metadata of Blender's renders, as in the core's outputs."""
    render = scene.render
    note = f"Altered: a face was replaced with GaussianSwap. ConsentID {shot.consent_id}"
    old_note = render.stamp_note_text if render.use_stamp_note else ""
    render.stamp_note_text = old_note if note in old_note else f"{old_note} {note}".strip()
    render.use_stamp_note = True


def enable_material_preview(context: bpy.types.Context) -> None:
    """Switch viewports from Solid shading to Material Preview.

    Solid shading draws native splats too dark, and quads as opaque polygons.
    """
    for space in _list_viewports(context):
        if space.shading.type == "SOLID":
            space.shading.type = "MATERIAL"


def list_gap_markers(scene: bpy.types.Scene) -> list[bpy.types.TimelineMarker]:
    return [marker for marker in scene.timeline_markers if _GAP_MARKER_PATTERN.fullmatch(marker.name)]


def _update_gap_markers(scene: bpy.types.Scene, shot: Shot) -> None:
    """Replace the gap markers with one timeline marker at the start of each consecutive range of untracked frames."""
    markers = scene.timeline_markers
    for marker in list_gap_markers(scene):
        markers.remove(marker)
    gap_frames = np.setdiff1d(np.arange(shot.frame_range[0], shot.frame_range[1] + 1), shot.track.frame_numbers)
    may_show_performer = np.isin(gap_frames, shot.untracked_frames)
    for label, frame_numbers in (
        ("Missed", gap_frames[may_show_performer]),
        ("Not tracked", gap_frames[~may_show_performer]),
    ):
        for consecutive_frames in filter(len, np.split(frame_numbers, np.flatnonzero(np.diff(frame_numbers) > 1) + 1)):
            first_frame, last_frame = int(consecutive_frames[0]), int(consecutive_frames[-1])
            range_text = f"{first_frame}-{last_frame}" if last_frame > first_frame else str(first_frame)
            markers.new(f"{label} {range_text}", frame=first_frame)


def _list_viewports(context: bpy.types.Context) -> list[bpy.types.SpaceView3D]:
    areas = context.screen.areas if context.screen else []
    return [area.spaces.active for area in areas if area.type == "VIEW_3D"]


def _zoom_timelines_to_range(context: bpy.types.Context) -> None:
    """Zoom each timeline to the scene's frame range, which may start outside the visible range, such as at 1001."""
    for area in context.screen.areas if context.screen and not bpy.app.background else ():
        if area.ui_type == "TIMELINE":
            region = next(region for region in area.regions if region.type == "WINDOW")
            with context.temp_override(area=area, region=region):
                bpy.ops.anim.scene_range_frame()


def _is_startup_cube(cube: bpy.types.Object) -> bool:
    if cube.type != "MESH" or cube.hide_render or cube.modifiers or not cube.matrix_world.is_identity:
        return False
    vertices = cube.data.vertices
    return len(vertices) == 8 and all(abs(coordinate) == 1 for vertex in vertices for coordinate in vertex.co)
