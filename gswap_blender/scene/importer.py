"""Imports a shot into a scene, or updates its existing objects while preserving user edits."""

from __future__ import annotations

from pathlib import Path

import bpy
import numpy as np

from ..errors import UserError
from ..shot import Shot
from . import armature, fcurves, mesh, splats
from .camera import apply_camera
from .controls import add_controls
from .media import load_plate
from .setup import add_provenance_metadata, configure_scene


def list_rigs(scene: bpy.types.Scene) -> list[bpy.types.Object]:
    return [obj for obj in scene.objects if obj.type == "ARMATURE" and obj.gswap.directory]


def find_rig_by_directory(scene: bpy.types.Scene, directory: Path) -> bpy.types.Object | None:
    return next((rig for rig in list_rigs(scene) if Path(rig.gswap.directory) == directory and rig.is_editable), None)


def import_shot(context: bpy.types.Context, shot: Shot, rig: bpy.types.Object | None) -> list[str]:
    """Update `rig` from `shot`, or create a rig if it is None, make it active, and return user-facing messages."""
    if context.mode != "OBJECT":
        bpy.ops.object.mode_set(mode="OBJECT")
    for obj in context.view_layer.objects.selected[:]:
        obj.select_set(False)
    rig = rig or _create_rig(context.scene, shot.directory.name.removesuffix(".shot") or "Shot")
    rig_properties, is_new_track = rig.gswap, rig.gswap.track_digest != shot.track.digest
    rig_properties.directory, rig_properties.is_swapped = str(shot.directory), shot.is_swapped

    if rig_properties.head:
        mesh.remove_shape_keys(
            rig_properties.head, set(rig_properties.expressions.keys()) - set(shot.head.expression_names.tolist())
        )
    add_controls(rig, shot.head)
    needs_fcurves = is_new_track or not rig_properties.track
    needs_camera_update = is_new_track or not rig_properties.camera
    track_object = _ensure_rig_object(rig, "track", None)
    if needs_fcurves:
        track_object.empty_display_size = 0.01
        fcurves.create_track_action(track_object, shot)
        rig.delta_location = fcurves.get_mean_position(shot.track)
    armature.update_bones(context, rig, shot)
    _update_head(rig, shot)
    _update_splats(rig, shot)
    camera = _ensure_rig_object(rig, "camera", None if rig_properties.camera else bpy.data.cameras.new(rig.name))
    if needs_camera_update:
        apply_camera(camera, shot.track)
    rig_properties.track_digest = shot.track.digest

    messages = _update_plate(rig, shot, is_new_track)
    if is_new_track:
        messages += configure_scene(context, rig, shot)
    if shot.is_swapped:
        add_provenance_metadata(context.scene, shot)
    context.view_layer.update()
    if rig.visible_get():
        rig.select_set(True)
        context.view_layer.objects.active = rig
    return messages


def _create_rig(scene: bpy.types.Scene, name: str) -> bpy.types.Object:
    collection = bpy.data.collections.new(name)
    scene.collection.children.link(collection)
    rig = bpy.data.objects.new(name, bpy.data.armatures.new(name))
    rig.data.display_type = "STICK"
    collection.objects.link(rig)
    return rig


def _ensure_rig_object(rig: bpy.types.Object, role: str, data: bpy.types.ID | None) -> bpy.types.Object:
    """Return the object in the rig's pointer property `role`, creating or relinking it if necessary.

    If `data` is not None, it replaces the object's data-block.
    """
    obj = getattr(rig.gswap, role)
    if not obj:
        obj = bpy.data.objects.new(f"{rig.name} {role.title()}", data)
        setattr(rig.gswap, role, obj)
        obj.parent = None if role == "camera" else rig
    elif data:
        old_data, obj.data = obj.data, data
        if not old_data.users:
            bpy.data.batch_remove([old_data])
    if data:
        data.name = obj.name
    if not obj.users_collection:
        rig.users_collection[0].objects.link(obj)
    return obj


def _update_head(rig: bpy.types.Object, shot: Shot) -> None:
    rig_properties = rig.gswap
    can_reuse_mesh = rig_properties.head and mesh.has_same_topology(rig_properties.head.data, shot)
    head = _ensure_rig_object(rig, "head", None if can_reuse_mesh else mesh.create_mesh("Head", shot))
    mesh.apply_skin_weights(head, rig, shot)
    expression_keys = mesh.update_shape_keys(head, rig, rig_properties.track, shot)
    armature.add_bone_drivers(rig, rig_properties.track, shot, expression_keys)
    for entry, unit in zip(rig_properties.expressions, mesh.compute_shape_key_units(shot), strict=True):
        entry.unit = unit


def _update_splats(rig: bpy.types.Object, shot: Shot) -> None:
    rig_properties = rig.gswap
    if shot.avatar:
        is_new_object = not rig_properties.splats
        splat_object = _ensure_rig_object(rig, "splats", splats.create_point_cloud("Splats", shot.avatar))
        splats.bind_to_rig(splat_object, rig, shot)
        if is_new_object:
            rig_properties.display = "AVATAR"
    elif rig_properties.splats:
        # Re-tracking a shot invalidates its avatar, so remove the stale splats.
        bpy.data.batch_remove([rig_properties.splats, rig_properties.splats.data])
        rig_properties.display = "MESH"


def _update_plate(rig: bpy.types.Object, shot: Shot, is_new_track: bool) -> list[str]:
    rig_properties, messages = rig.gswap, []
    old_clip = rig_properties.plate
    if shot.plate and (is_new_track or not old_clip or not Path(bpy.path.abspath(old_clip.filepath)).is_file()):
        try:
            rig_properties.plate = load_plate(shot.plate)
        except UserError as error:
            return [f"The camera has no plate: {error}"]
        if old_clip:
            old_clip.user_remap(rig_properties.plate)
            bpy.data.movieclips.remove(old_clip)
        if not np.isclose(np.divide(*rig_properties.plate.size), shot.track.width / shot.track.height, rtol=0.01):
            messages.append("Blender shows the plate with square pixels. Delivery frames keep its pixel aspect ratio")
    camera_data = rig_properties.camera.data
    if rig_properties.plate and not any(
        background.clip == rig_properties.plate for background in camera_data.background_images
    ):
        background = camera_data.background_images.new()
        background.source, background.clip = "MOVIE_CLIP", rig_properties.plate
        background.alpha, background.frame_method, camera_data.show_background_images = 1, "STRETCH", True
    return messages
