"""Remapping of the extension's path properties when a .blend file is moved together with its shots.

Blender resolves the relative paths of clips and images, but does not remap paths in an extension's properties.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import bpy
from bpy.app.handlers import persistent

# `directory` must precede `plate`, whose update callback compares the new plate with the manifest in `directory`.
_PATH_PROPERTY_NAMES = ("directory", "plate", "face", "head_file", "holdout", "output", "background", "render_output")


@persistent
def save_blend_directory(filepath: str) -> None:
    """Store the .blend file's directory in `saved_in` of each editable scene that has a path property set."""
    for scene in bpy.data.scenes:
        has_paths = any(getattr(owner, name) for owner, name in _iterate_path_properties(scene))
        if scene.is_editable and filepath and has_paths:
            scene.gswap.saved_in = str(Path(filepath).absolute().parent)


@persistent
def remap_paths(filepath: str) -> None:
    """Rebase the path properties from `saved_in` onto the directory of the loaded .blend file, `filepath`."""
    for scene in bpy.data.scenes:
        old_directory, new_directory = Path(scene.gswap.saved_in), Path(filepath).absolute().parent
        if not filepath or not scene.gswap.saved_in or old_directory == new_directory:
            continue
        for owner, name in list(_iterate_path_properties(scene)):
            path = Path(getattr(owner, name))
            if owner.id_data.is_editable and path.anchor and path.anchor == old_directory.anchor:
                remapped_path = Path(os.path.normpath(new_directory / os.path.relpath(path, old_directory)))
                # Also remap outputs that do not exist yet: a stale output path would write into the old directory.
                if remapped_path.exists() or (
                    path.is_relative_to(old_directory) and (name.endswith("output") or not path.exists())
                ):
                    setattr(owner, name, str(remapped_path))


def _iterate_path_properties(scene: bpy.types.Scene) -> Iterator[tuple[bpy.types.PropertyGroup, str]]:
    settings = scene.gswap
    yield from ((settings, name) for name in _PATH_PROPERTY_NAMES)
    yield from ((source, "path") for source in settings.sources)
    yield from ((obj.gswap, "directory") for obj in scene.objects if obj.type == "ARMATURE")


handlers = ((bpy.app.handlers.save_pre, save_blend_directory), (bpy.app.handlers.load_post, remap_paths))
