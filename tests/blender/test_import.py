"""Tests for shot import and reimport, and for USD and Alembic export."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import bpy
import harness
import numpy as np
import pytest
from harness import (
    compute_core_result,
    get_splat_centers,
    get_world_vertices,
    import_addon_module,
    import_shot,
    insert_keyframes,
    read_attribute,
)


def modify_npz(path, **transforms):
    """Apply `transforms` to the arrays at `path`. A double underscore in a keyword represents a dot in the key."""
    with np.load(path) as file:
        arrays = dict(file)
    for name, transform in transforms.items():
        key = name.replace("__", ".")
        arrays[key] = transform(arrays[key])
    np.savez(path, **arrays)


def count_data_blocks():
    collection_names = (
        "objects meshes pointclouds armatures cameras actions movieclips node_groups materials collections"
    )
    return {collection_name: len(getattr(bpy.data, collection_name)) for collection_name in collection_names.split()}


def test_import_configures_scene_and_creates_rig(shots_directory):
    rig = import_shot(shots_directory / "flame")
    scene = bpy.context.scene
    shot = harness.read_shot(shots_directory / "flame")
    assert (scene.render.resolution_x, scene.render.resolution_y, scene.frame_start, scene.frame_end) == (96, 128, 2, 7)
    assert scene.render.fps / scene.render.fps_base == pytest.approx(30000 / 1001)
    assert scene.camera == rig.gswap.camera
    assert Path(scene.camera.data.background_images[0].clip.filepath) == shots_directory / "gray.mp4"
    assert {bone.name for bone in rig.data.bones if bone.use_deform} == {"root", "neck", "jaw", "left_eye", "right_eye"}
    mesh = rig.gswap.head.data
    assert not mesh.validate()
    assert np.array_equal(read_attribute(mesh, "UVMap"), shot.head.uvs.reshape(-1, 2))
    assert mesh.shape_keys.key_blocks.keys()[1:101] == shot.head.expression_names.tolist()
    fcurves = rig.gswap.track.animation_data.action.layers[0].strips[0].channelbags[0].fcurves
    assert fcurves.find('["expression_001"]').evaluate(3) == -23
    assert rig.animation_data.action is None
    assert scene.gswap.directory == str(shots_directory / "flame")
    assert scene.gswap.plate == str(shots_directory / "gray.mp4")


def test_import_accepts_dropped_manifest_file(shots_directory):
    bpy.ops.gswap.import_shot("INVOKE_DEFAULT", filepath=str(shots_directory / "tracked" / "shot.json"))
    rig = bpy.context.object
    assert rig.gswap.splats is None and rig.gswap.head.visible_get() and rig.gswap.head.visible_camera


def test_import_succeeds_with_missing_plate(shots_copy, shots_directory):
    assert import_shot(shots_copy / "plateless").gswap.plate is None
    manifest_path = shots_copy / "flame" / "shot.json"
    manifest_path.write_text(manifest_path.read_text().replace("gray.mp4", "missing.mp4"))
    assert import_shot(shots_copy / "flame").gswap.plate is None


def test_avatar_is_hidden_in_untracked_frames(shots_directory):
    rig = import_shot(shots_directory / "trained")

    def is_avatar_visible(frame):
        bpy.context.scene.frame_set(frame)
        geometry = harness.get_evaluated_object(rig.gswap.splats).evaluated_geometry()
        return bool((geometry.pointcloud and geometry.pointcloud.points) or geometry.mesh)

    assert [frame for frame in range(1001, 1010) if not is_avatar_visible(frame)] == [1005, 1006]
    insert_keyframes(rig, 1005, track_strength=0)
    assert is_avatar_visible(1005)


def test_import_adds_timeline_markers_for_track_gaps(shots_copy):
    directory, markers = shots_copy / "trained", bpy.context.scene.timeline_markers
    markers.new("User marker", frame=1005)
    import_shot(directory)
    assert [(marker.frame, marker.name) for marker in markers][1:] == [(1005, "Not tracked 1005-1006")]

    manifest = json.loads((directory / "shot.json").read_text())
    (directory / "shot.json").write_text(json.dumps(manifest | {"steps": manifest["steps"] | {"footage": "test"}}))
    np.savez(directory / "sightings.npz", missed=[1006])
    bpy.ops.gswap.view_shot()
    assert {marker.name for marker in markers} == {"User marker", "Missed 1006", "Not tracked 1005"}


def test_reimport_updates_avatar_and_preserves_user_edits(shots_copy):
    directory, scene = shots_copy / "tracked", bpy.context.scene
    rig = import_shot(directory)
    insert_keyframes(rig, 1003, jaw_open=0.2, smile=1)
    rig.pose.bones["neck"].rotation_quaternion = (1, 0.1, 0, 0)
    rig.pose.bones["neck"].keyframe_insert("rotation_quaternion", frame=1003)
    user_shape_key = rig.gswap.head.shape_key_add(name="Scar", from_mix=False)
    user_shape_key.value, user_shape_key.points[0].co.x = 0, user_shape_key.points[0].co.x + 0.01
    track_action, scene.frame_end, rig.name = rig.gswap.track.animation_data.action, 1004, "Hero"
    rig.hide_set(True)

    shutil.copytree(shots_copy / "trained", directory, dirs_exist_ok=True)
    import_shot(directory)
    data_block_counts = count_data_blocks()
    import_shot(directory)
    assert count_data_blocks() == data_block_counts and import_addon_module("scene.importer").list_rigs(scene) == [rig]
    assert rig.gswap.track.animation_data.action == track_action and scene.frame_end == 1004
    key_blocks = rig.gswap.head.data.shape_keys.key_blocks
    user_offset = key_blocks["Scar"].points[0].co - key_blocks["Basis"].points[0].co
    assert user_offset[:] == pytest.approx((0.01, 0, 0), abs=1e-6)
    scene.frame_set(1003)
    assert (rig["jaw_open"], rig["smile"], rig.pose.bones["neck"].rotation_quaternion.x) == pytest.approx((0.2, 1, 0.1))
    assert np.abs(get_splat_centers(rig) - compute_core_result(directory, rig, [1003])["means"][0]).max() < 1e-4


def test_reimport_replaces_track_and_head_in_existing_rig(shots_copy):
    directory = shots_copy / "trained"
    rig = import_shot(directory)
    insert_keyframes(rig, 3, smile=0)
    old_action = rig.gswap.track.animation_data.action
    shutil.copytree(shots_copy / "plateless", directory, dirs_exist_ok=True)
    with pytest.raises(import_addon_module("errors").UserError, match="import it again"):
        compute_core_result(directory, rig, [3])
    assert import_shot(directory) == rig and old_action.use_fake_user and rig.animation_data.action
    bpy.context.scene.frame_set(3)
    assert np.abs(get_world_vertices(rig.gswap.head) - compute_core_result(directory)["vertices"][1]).max() < 1e-4
    assert rig.gswap.splats is None and rig.gswap.head.visible_get()


def test_reimport_restores_deleted_objects(shots_directory):
    rig = import_shot(shots_directory / "trained")
    initial_centers = get_splat_centers(rig)
    for role in ("head", "splats", "track", "camera"):
        rig.users_collection[0].objects.unlink(getattr(rig.gswap, role))
    bpy.data.objects.remove(rig.gswap.track)
    import_shot(shots_directory / "trained")
    assert len(rig.users_collection[0].objects) == 5
    assert np.allclose(get_splat_centers(rig), initial_centers)


def test_multiple_rigs_animate_independently(shots_directory):
    first_rig, second_rig = import_shot(shots_directory / "trained"), import_shot(shots_directory / "flame")
    third_rig = import_shot(shots_directory / "flame", as_copy=True)
    bpy.context.scene.frame_set(3)
    initial_centers = [get_splat_centers(rig) for rig in (first_rig, second_rig, third_rig)]
    insert_keyframes(third_rig, 3, jaw_open=0.3)
    bpy.context.scene.frame_set(3)
    displacements = [
        np.abs(get_splat_centers(rig) - centers).max()
        for rig, centers in zip((first_rig, second_rig, third_rig), initial_centers, strict=True)
    ]
    assert displacements[0] == displacements[1] == 0 and displacements[2] > 0.01
    # `first_rig` must be baked with its own camera, not the scene camera that the last import set.
    baked_result = compute_core_result(shots_directory / "trained", first_rig, [1002])
    tracked_result = compute_core_result(shots_directory / "trained")
    assert np.abs(baked_result["pixels"][0] - tracked_result["pixels"][0]).max() < 0.05


def test_undo_reverts_keyframe_and_import(shots_directory):
    bpy.ops.ed.undo_push(message="Start")
    name = import_shot(shots_directory / "trained").name
    bpy.ops.ed.undo_push(message="Import")
    initial_centers = get_splat_centers(bpy.data.objects[name])
    insert_keyframes(bpy.data.objects[name], 1002, jaw_open=0.3)
    bpy.context.scene.frame_set(1002)
    bpy.ops.ed.undo_push(message="Key")
    assert not np.allclose(get_splat_centers(bpy.data.objects[name]), initial_centers)
    bpy.ops.ed.undo()
    assert np.allclose(get_splat_centers(bpy.data.objects[name]), initial_centers)
    bpy.ops.ed.undo()
    assert name not in bpy.data.objects


PLAYBACK_SCRIPT = """
import sys, bpy
bpy.ops.wm.open_mainfile(filepath=sys.argv[1], use_scripts=False)
assert not hasattr(bpy.types.Scene, "gswap")
bpy.context.scene.frame_set(1007)
bpy.context.scene.render.filepath = sys.argv[2]
bpy.ops.render.render(write_still=True)
assert not bpy.app.autoexec_fail
"""


def test_moved_blend_file_renders_identically_without_extension_or_scripts(shots_copy, tmp_path, monkeypatch):
    rig = import_shot(shots_copy / "trained")
    insert_keyframes(rig, 1002, jaw_open=0, smile=0)
    insert_keyframes(rig, 1008, jaw_open=0.3, smile=1)
    bpy.ops.gswap.build_compositor()
    bpy.context.scene.frame_set(1007)
    expected = harness.render_frame(sample_count=4, suffix=".png")
    bpy.context.scene.frame_set(1002)
    bpy.ops.wm.save_as_mainfile(filepath=str(shots_copy / "scene.blend"))
    moved_directory = shots_copy.rename(tmp_path / "moved")

    monkeypatch.setenv("BLENDER_USER_RESOURCES", str(tmp_path))
    subprocess.run(
        [sys.executable, "-c", PLAYBACK_SCRIPT, moved_directory / "scene.blend", tmp_path / "playback.png"], check=True
    )
    assert np.array_equal(harness.read_image(tmp_path / "playback.png"), expected)

    bpy.ops.wm.open_mainfile(filepath=str(moved_directory / "scene.blend"))
    settings = bpy.context.scene.gswap
    assert settings.directory == bpy.data.objects["trained"].gswap.directory == str(moved_directory / "trained")
    assert settings.plate == str(moved_directory / "plate" / "frame.####.png")
    assert import_shot(moved_directory / "trained") == bpy.data.objects["trained"]


@pytest.mark.parametrize("file_format", ["usd", "alembic"])
def test_export_round_trip_preserves_head_and_camera(shots_directory, tmp_path, file_format):
    import_shot(shots_directory / "flame")
    result, fps = compute_core_result(shots_directory / "flame"), bpy.context.scene.render.fps
    path = str(tmp_path / ("head.usdc" if file_format == "usd" else "head.abc"))
    getattr(bpy.ops.wm, f"{file_format}_export")(
        filepath=path, **({"export_animation": True} if file_format == "usd" else {})
    )
    fps_base = bpy.context.scene.render.fps_base

    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    scene = bpy.context.scene
    scene.render.resolution_x = 96
    scene.render.resolution_y = 128
    scene.render.fps = fps
    scene.render.fps_base = fps_base
    getattr(bpy.ops.wm, f"{file_format}_import")(filepath=path)
    head = next(obj for obj in scene.objects if obj.type == "MESH" and "Head" in obj.name)
    scene.camera = next(obj for obj in scene.objects if obj.type == "CAMERA" and "flame" in obj.name)
    assert head.data.uv_layers
    max_error_meters, max_error_px = harness.measure_max_errors(result, head)
    assert max_error_meters < 2e-4 and max_error_px < 0.5


def write_newer_manifest(directory):
    (directory / "shot.json").write_text(json.dumps({"format": 99}))


CORRUPTIONS_BY_MESSAGE = {
    "not a shot directory": lambda directory: (directory / "shot.json").unlink(),
    "shot.json: missing or damaged": lambda directory: (directory / "shot.json").write_text("[1"),
    "newer": write_newer_manifest,
    "track.npz: missing or damaged": lambda directory: (directory / "track.npz").write_bytes(b"PK\3\4 truncated"),
    "expression_basis has shape": lambda directory: shutil.copy(directory.parent / "flame" / "avatar.npz", directory),
    "not finite": lambda directory: modify_npz(directory / "track.npz", neutral=lambda array: array * np.nan),
    "faces must be integer": lambda directory: modify_npz(directory / "head.npz", faces=lambda array: array + 1),
    "strictly increasing": lambda directory: modify_npz(directory / "track.npz", numbers=lambda array: array[::-1]),
    "numbers is empty": lambda directory: modify_npz(directory / "track.npz", numbers=lambda array: array[:0]),
    "triangles must be integer": lambda directory: modify_npz(
        directory / "avatar.npz", gaussians__triangles=lambda array: array.astype(float)
    ),
    "pickle": lambda directory: modify_npz(directory / "head.npz", control_names=lambda array: array.astype(object)),
}


@pytest.mark.parametrize("message", CORRUPTIONS_BY_MESSAGE)
def test_import_rejects_corrupt_shot_without_modifying_scene(shots_copy, message):
    CORRUPTIONS_BY_MESSAGE[message](shots_copy / "trained")
    data_block_counts = count_data_blocks()
    with pytest.raises(RuntimeError, match=message) as exception_info:
        import_shot(shots_copy / "trained")
    assert "Traceback" not in str(exception_info.value) and count_data_blocks() == data_block_counts
