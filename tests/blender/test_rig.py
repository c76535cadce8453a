"""Tests that compare the Blender rig with the core's head model."""

import math

import bpy
import harness
import numpy as np
import pytest
from harness import (
    HAS_NATIVE_SPLATS,
    compute_core_result,
    get_evaluated_object,
    get_world_vertices,
    import_addon_module,
    import_shot,
    insert_keyframes,
    read_attribute,
)
from mathutils import Quaternion

POSITION_TOLERANCE_METERS = 1e-4


def assert_rig_matches_core(rig, result):
    max_error_meters, max_error_px = harness.measure_max_errors(
        result, rig.gswap.head, rig if rig.gswap.splats else None
    )
    assert max_error_meters < POSITION_TOLERANCE_METERS and max_error_px < 0.05


def bake_animation(rig, directory, frame_numbers):
    path = harness.SCRATCH_DIRECTORY / "sample.npz"
    harness.save_animation(path, rig, directory, frame_numbers)
    with np.load(path) as arrays:
        return {name.removeprefix("performance."): array for name, array in arrays.items()}


@pytest.mark.parametrize("name", ["tracked", "trained", "flame"])
def test_tracked_performance_matches_core(shots_directory, name, capfd):
    assert_rig_matches_core(import_shot(shots_directory / name), compute_core_result(shots_directory / name))
    assert "cycle" not in "".join(capfd.readouterr()).lower()


@pytest.mark.parametrize("name", ["trained", "flame"])
def test_random_keyframes_poses_and_cameras_match_core(shots_directory, name):
    rig, rng = import_shot(shots_directory / name), np.random.default_rng(1)
    camera = rig.gswap.camera
    frame_numbers = harness.read_shot(shots_directory / name).track.frame_numbers.tolist()
    for frame in frame_numbers:
        ui_data_by_name = {
            name: rig.id_properties_ui(name).as_dict() for name, value in rig.items() if type(value) is float
        }
        values = {name: rng.uniform(data["soft_min"], data["soft_max"]) / 2 for name, data in ui_data_by_name.items()}
        insert_keyframes(rig, frame, **values)
        for joint in ("root", "neck", "jaw", "left_eye", "right_eye"):
            rig.pose.bones[joint].rotation_quaternion = Quaternion(rng.normal(0, 0.1, 3))
            rig.pose.bones[joint].keyframe_insert("rotation_quaternion", frame=frame)
        for obj in (rig, camera):
            obj.location = np.add(obj.location, rng.normal(0, 0.02, 3))
            obj.rotation_euler = np.add(obj.rotation_euler, rng.normal(0, 0.03, 3))
            obj.keyframe_insert("location", frame=frame)
            obj.keyframe_insert("rotation_euler", frame=frame)
        camera.data.lens *= 1.1
        camera.data.keyframe_insert("lens", frame=frame)
    camera.data.sensor_fit = "VERTICAL" if name == "trained" else "HORIZONTAL"
    assert_rig_matches_core(rig, compute_core_result(shots_directory / name, rig, frame_numbers))


@pytest.mark.skipif(not HAS_NATIVE_SPLATS, reason="quads have no scale or rotation")
def test_splat_covariances_match_core(shots_directory):
    rig, result = import_shot(shots_directory / "flame"), compute_core_result(shots_directory / "flame")
    bpy.context.scene.frame_set(int(result["frame_numbers"][1]))
    splats = get_evaluated_object(rig.gswap.splats)

    def compute_covariances(quats, scales):
        axes = np.array([Quaternion(quat).normalized().to_matrix() for quat in quats]) * scales[:, None]
        return axes @ axes.transpose(0, 2, 1)

    world_rotation = harness.CORE_FROM_BLENDER @ np.array(splats.matrix_world)[:3, :3]
    actual_covariances = (
        world_rotation
        @ compute_covariances(read_attribute(splats.data, "rotation"), read_attribute(splats.data, "scale"))
        @ world_rotation.T
    )
    blur_covariances = actual_covariances - compute_covariances(result["quats"][1], result["scales"][1])
    # The expected difference is the rasterizer's blur variance of 0.3 square pixels, at 0.34 m per 96 pixels.
    assert blur_covariances == pytest.approx(
        np.broadcast_to(np.eye(3) * blur_covariances[0, 0, 0], blur_covariances.shape), abs=1e-8
    )
    assert blur_covariances[0, 0, 0] == pytest.approx(0.3 * (0.34 / 96) ** 2, rel=0.2)


@pytest.mark.parametrize("name", ["trained", "flame"])
def test_control_values_are_added_to_scaled_track(shots_directory, name):
    rig, shot = import_shot(shots_directory / name), harness.read_shot(shots_directory / name)
    frame, expression_names = int(shot.track.frame_numbers[1]), shot.head.expression_names.tolist()
    insert_keyframes(rig, frame, track_strength=0.5, track_jaw=0, track_gaze=0, jaw_open=0.2, gaze_side=0.1, smile=0.7)
    insert_keyframes(rig, frame, **{expression_names[-1]: 0.25})
    baked_animation = bake_animation(rig, shots_directory / name, [frame])
    expected = (
        shot.track.expression[1] / 2 + 0.7 * shot.head.control_weights[0] + 0.25 * np.eye(len(expression_names))[-1]
    )
    assert baked_animation["expression"][0] == pytest.approx(expected, abs=1e-4)
    assert baked_animation["pose"][0, 2:] == pytest.approx(np.array([[0.2, 0, 0], [0, 0.1, 0], [0, 0.1, 0]]), abs=1e-5)


def test_control_directions_match_tooltips(shots_directory):
    rig = import_shot(shots_directory / "tracked")
    rig["track_strength"] = 0.0
    rig.update_tag()
    rest_vertices = get_world_vertices(rig.gswap.head)
    nose_index, crown_index = rest_vertices[:, 2].argmax(), rest_vertices[:, 1].argmax()
    # In the core's axes, +X points to the head's left and +Y points up.
    expected_motions = {"turn": (nose_index, 0, 1), "nod": (nose_index, 1, -1), "tilt": (crown_index, 0, -1)}
    expected_motions = {
        f"{joint}_{name}": motion for joint in ("head", "neck") for name, motion in expected_motions.items()
    }
    expected_motions |= {"head_x": (0, 0, 1), "head_y": (0, 2, -1), "head_z": (0, 1, 1)}
    for name, (vertex_index, axis, sign) in expected_motions.items():
        bpy.ops.gswap.reset_controls()
        rig["track_strength"], rig[name] = 0.0, math.radians(10)
        rig.update_tag()
        assert sign * (get_world_vertices(rig.gswap.head) - rest_vertices)[vertex_index, axis] > 0.01, name


def test_baked_animation_includes_blended_nla_strips(shots_directory):
    rig = import_shot(shots_directory / "trained")
    rig["track_jaw"] = 0.0
    for blend_type, angle in (("REPLACE", 0.1), ("ADD", 0.05)):
        insert_keyframes(rig, 1002, jaw_open=angle)
        insert_keyframes(rig, 1008, jaw_open=angle)
        animation_data = rig.animation_data
        animation_data.nla_tracks.new().strips.new(blend_type, 1002, animation_data.action).blend_type = blend_type
        animation_data.action = None
    assert bake_animation(rig, shots_directory / "trained", [1003])["pose"][0, 2, 0] == pytest.approx(0.15, abs=1e-5)


def test_uniform_scene_scale_preserves_projection(shots_directory):
    rig = import_shot(shots_directory / "flame")
    parent = bpy.data.objects.new("Set", None)
    bpy.context.scene.collection.objects.link(parent)
    rig.parent = rig.gswap.camera.parent = parent
    parent.location, parent.rotation_euler, parent.scale = (3, 2, 1), (0.3, 2, 1), (2.5,) * 3
    transformed_pixels = compute_core_result(shots_directory / "flame", rig, [3])["pixels"][0]
    assert np.abs(transformed_pixels - compute_core_result(shots_directory / "flame")["pixels"][1]).max() < 0.05

    parent.scale.x = 1
    with pytest.raises(import_addon_module("errors").UserError, match="non-uniform"):
        bake_animation(rig, shots_directory / "flame", [3])


@pytest.mark.parametrize("name", ["trained", "flame"])
def test_all_drivers_use_simple_expressions(shots_directory, name):
    rig = import_shot(shots_directory / name)
    owners = (rig, rig.gswap.head.data.shape_keys, rig.gswap.splats)
    drivers = [fcurve.driver for owner in owners for fcurve in owner.animation_data.drivers]
    assert len(drivers) > 80
    assert all(driver.is_valid and driver.is_simple_expression and len(driver.expression) < 255 for driver in drivers)
    assert not bpy.app.handlers.frame_change_pre and not bpy.app.handlers.frame_change_post
