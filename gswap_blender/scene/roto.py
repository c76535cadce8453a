"""Export of a Blender mask as a matte sequence for the core."""

from __future__ import annotations

from pathlib import Path

import bpy

from .compositor import assign_compositor_tree, create_compositor_graph


def write_mattes(mask: bpy.types.Mask, pattern: Path, size: tuple[int, int], frame_range: tuple[int, int]) -> None:
    """Render `mask` to grayscale PNG files named by `pattern`, at `size`, for the inclusive `frame_range`.

    Only the compositor can rasterize a mask, so this renders a temporary scene.
    """
    scene, graph = bpy.data.scenes.new("Roto"), create_compositor_graph()
    try:
        graph.add_node("NodeGroupOutput", {0: graph.call_node("CompositorNodeMask", mask=mask)})
        assign_compositor_tree(scene, graph.tree)
        render, image_settings = scene.render, scene.render.image_settings
        render.resolution_x, render.resolution_y, render.resolution_percentage = *size, 100
        render.compositor_device, render.dither_intensity, render.filepath = "CPU", 0, str(pattern)
        image_settings.file_format, image_settings.color_mode = "PNG", "BW"
        # Mattes are non-color data, so disable the view transform, which would alter their values.
        image_settings.color_management = "OVERRIDE"
        image_settings.view_settings.view_transform = "Raw"
        scene.frame_start, scene.frame_end = frame_range
        bpy.ops.render.render(animation=True, scene=scene.name)
    finally:
        bpy.data.batch_remove([scene, graph.tree])
