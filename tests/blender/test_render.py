"""Tests that compare Blender's renders with the core's rasterizer, and the compositor's output with the plate."""

import bpy
import numpy as np
import pytest
from harness import (
    compute_core_result,
    compute_face_psnr,
    import_addon_module,
    import_shot,
    insert_keyframes,
    read_image,
    render_frame,
)

ENGINES = ["CYCLES", pytest.param("BLENDER_EEVEE", marks=pytest.mark.slow)]


def count_mouth_pixels(image):
    """Count the blue pixels in `image`. Only the test avatar's mouth interior is blue."""
    return (image[..., 2] > image[..., 0] + 0.05).sum()


@pytest.mark.parametrize("engine", ENGINES)
def test_jaw_keyframe_opens_mouth_in_blender_and_core_renders(shots_directory, engine):
    rig = import_shot(shots_directory / "trained")
    insert_keyframes(rig, 1002, track_strength=0, jaw_open=0)
    insert_keyframes(rig, 1003, jaw_open=0.35)
    result, blender_images = compute_core_result(shots_directory / "trained", rig, [1002, 1003]), []
    for frame in (1002, 1003):
        bpy.context.scene.frame_set(frame)
        blender_images.append(render_frame(engine, 32))
    for closed_image, open_image in (blender_images, result["image"]):
        assert count_mouth_pixels(open_image) > count_mouth_pixels(closed_image) + 25


@pytest.mark.parametrize("engine", ENGINES)
def test_view_dependent_color_and_face_matte_match_core(shots_directory, engine):
    rig = import_shot(shots_directory / "trained")
    insert_keyframes(rig, 1003, head_turn=0.5)
    result = compute_core_result(shots_directory / "trained", rig, [1003])
    bpy.context.scene.frame_set(1003)
    assert compute_face_psnr(render_frame(engine, 32), result, 0) > 30
    rig.gswap.display = "FACE"
    assert render_frame(engine, 32)[..., 3].sum() == pytest.approx(result["matte"][0].sum(), rel=0.05)


@pytest.mark.parametrize("engine", ENGINES)
def test_compositor_preserves_plate_outside_face_matte(shots_directory, engine):
    import_shot(shots_directory / "trained")
    scene = bpy.context.scene
    scene.view_settings.view_transform, scene.render.dither_intensity = "AgX", 1
    bpy.ops.gswap.build_compositor()
    scene.frame_set(1004)
    plate = read_image(shots_directory / "plate" / "frame.1004.png")
    changed_mask = (render_frame(engine, 8, ".png")[..., :3] != plate).any(-1)
    matte = compute_core_result(shots_directory / "trained")["matte"][2]
    dilated_face_mask = np.max([np.roll(matte, (y, x), (0, 1)) for y in range(-3, 4) for x in range(-3, 4)], 0) > 0
    assert changed_mask[matte > 0.9].mean() > 0.99
    assert not changed_mask[~dilated_face_mask].any()
    assert dilated_face_mask.mean() < 0.5

    scene.frame_set(1005)
    assert np.array_equal(
        render_frame(engine, 1, ".png")[..., :3], read_image(shots_directory / "plate" / "frame.1005.png")
    )


def test_video_plate_frame_numbers_match_core(shots_directory):
    rig = import_shot(shots_directory / "flame")
    bpy.ops.gswap.build_compositor()
    rig.gswap.splats.hide_render = True
    bpy.context.scene.render.resolution_percentage = 50
    for frame in (2, 7):
        bpy.context.scene.frame_set(frame)
        assert np.abs(render_frame(sample_count=1, suffix=".png")[..., :3] - (30.0 + 20 * frame)).max() <= 2


def test_build_compositor_preserves_existing_node_tree(shots_directory):
    import_shot(shots_directory / "trained")
    bpy.ops.gswap.build_compositor()
    first_tree = next(tree for tree in bpy.data.node_groups if tree.type == "COMPOSITING")
    first_tree.nodes.new("CompositorNodeGlare")
    bpy.ops.gswap.build_compositor()
    assert first_tree.use_fake_user and "Glare" in first_tree.nodes


@pytest.mark.parametrize("name", ["", "a1.0012.png", "a1.####.png", "a1.%04d.png"])
def test_find_frame_file_accepts_directory_frame_and_pattern_paths(tmp_path, name):
    for file_name in ("a1.0002.png", "a1.0012.png", "a1.0102.png", "a1.0002.txt", "._a1.0002.png"):
        (tmp_path / file_name).touch()
    assert import_addon_module("scene.media").find_frame_file(tmp_path / name, 2) == tmp_path / "a1.0002.png"
