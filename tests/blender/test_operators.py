"""Integration tests for the operators that run the core's subprocess."""

import json
import shutil
import sys
from pathlib import Path

import bpy
import harness
import numpy as np
import pytest
from harness import compute_core_result, import_addon_module, import_shot, insert_keyframes, read_image

CONSENT = '--releases "A" & B; $(é)'


@pytest.fixture(scope="session")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    harness.call_core_worker("write_clip_and_photo", directory)
    return directory


def configure_settings(input_directory, directory):
    settings = bpy.context.scene.gswap
    settings.plate, settings.directory = str(input_directory / "clip é" / "0000.png"), str(directory)
    settings.consent, settings.preset = CONSENT, "smoke"
    bpy.ops.gswap.add_sources(filepath=str(input_directory / "photo.png"))
    return settings


@pytest.fixture(scope="session")
def swapped_shot_directory(extension_zip, input_directory, tmp_path_factory):
    """Return a shot directory created by `run_all`. The saved scene.blend is in its parent directory."""
    bpy.ops.wm.read_homefile(use_factory_startup=True)
    directory = tmp_path_factory.mktemp("swap")
    bpy.ops.wm.save_as_mainfile(filepath=str(directory / "scene.blend"))
    configure_settings(input_directory, "")
    assert bpy.ops.gswap.run_all() == {"FINISHED"}
    bpy.ops.wm.save_mainfile()
    return directory / "clip é.shot"


def compute_changed_mask(path, reference_path):
    return (read_image(path)[..., :3] != read_image(reference_path)[..., :3]).any(-1)


def test_run_all_writes_composited_frames_from_plate_and_photo(swapped_shot_directory, input_directory):
    bpy.ops.wm.open_mainfile(filepath=str(swapped_shot_directory.parent / "scene.blend"))
    assert json.loads((swapped_shot_directory / "shot.json").read_bytes())["consent"] == CONSENT
    image = bpy.context.object.gswap.delivery
    assert image.source == "SEQUENCE" and tuple(image.size) == (256, 256)
    assert len(list((swapped_shot_directory / "delivery" / "v001").glob("*.png"))) == 6
    plate_path = input_directory / "clip é" / "0003.png"
    core_changed_mask = compute_changed_mask(swapped_shot_directory / "delivery" / "v001" / "comp.0003.png", plate_path)
    bpy.context.scene.frame_set(3)
    blender_changed_mask = (
        harness.render_frame(sample_count=4, suffix=".png")[..., :3] != read_image(plate_path)[..., :3]
    ).any(-1)
    for changed_mask in (core_changed_mask, blender_changed_mask):
        assert changed_mask[110:150, 110:150].mean() > 0.8
        assert not changed_mask[:, :24].any()
        assert not changed_mask[:, -24:].any()
    file_bytes = Path(bpy.context.scene.render.filepath).read_bytes()
    assert b"Altered" in file_bytes and b"ConsentID" in file_bytes and b"releases" not in file_bytes
    assert "torch" not in sys.modules


@pytest.mark.core
def test_deliver_applies_keyframes_to_output_frames(swapped_shot_directory, tmp_path):
    directory = shutil.copytree(swapped_shot_directory, tmp_path / "copy.shot")
    rig, scene = import_shot(directory), bpy.context.scene
    insert_keyframes(rig, 2, jaw_open=0)
    insert_keyframes(rig, 3, jaw_open=0.3)
    scene.frame_start, scene.frame_end, scene.gswap.output = 2, 3, str(tmp_path / "out")
    bpy.ops.gswap.deliver(frames="RANGE")

    def compute_frame_difference(frame_number):
        output_directories = tmp_path / "out", swapped_shot_directory / "delivery" / "v001"
        keyframed_image, tracked_image = (
            read_image(output_directory / f"comp.{frame_number:04}.png").astype(int)
            for output_directory in output_directories
        )
        return np.abs(keyframed_image - tracked_image).max(-1)

    assert compute_frame_difference(2).max() <= 2 and (compute_frame_difference(3) > 20).sum() > 200
    assert len(list((tmp_path / "out").iterdir())) == 2

    scene.frame_set(3)
    bpy.ops.gswap.deliver(frames="CURRENT")
    assert [image for image in bpy.data.images if image.filepath] == [rig.gswap.delivery]
    single_frame_image = read_image(rig.gswap.delivery.filepath).astype(int)
    assert np.abs(single_frame_image - read_image(tmp_path / "out/comp.0003.png")).max() <= 2

    (tmp_path / "out" / "comp.0002.png").write_text("user data")
    with pytest.raises(RuntimeError, match=r"comp\.0002\.png.*Overwrite"):
        bpy.ops.gswap.deliver(frames="RANGE")
    assert (tmp_path / "out" / "comp.0002.png").read_text() == "user data"


@pytest.mark.core
def test_stage_operators_run_in_sequence_and_check_preconditions(input_directory, tmp_path):
    settings = configure_settings(input_directory, tmp_path / "shot")
    settings.use_frames, settings.frame_first, settings.frame_last = True, 1, 4
    with pytest.raises(RuntimeError, match="Track the plate first"):
        bpy.ops.gswap.train()
    bpy.ops.gswap.track()
    rig, scene = bpy.context.object, bpy.context.scene
    assert rig.gswap.splats is None and (scene.frame_start, scene.frame_end) == (1, 4)
    insert_keyframes(rig, 2, smile=1)
    bpy.ops.gswap.train()
    assert rig.gswap.splats and not bpy.ops.gswap.deliver.poll()
    settings.consent = " "
    with pytest.raises(RuntimeError, match="Consent"):
        bpy.ops.gswap.swap()
    settings.consent = CONSENT
    bpy.ops.gswap.swap()
    assert bpy.ops.gswap.deliver.poll() and rig["smile"] == 1
    result = compute_core_result(tmp_path / "shot", rig, [scene.frame_current])
    assert np.abs(harness.get_splat_centers(rig) - result["means"][0]).max() < 1e-4


def create_band_mask(left, right):
    """Create a mask with a full-height band from `left` to `right`, as fractions of the plate's longer side."""
    spline = bpy.data.masks.new("Card").layers.new().splines.new()
    spline.use_cyclic = True
    spline.points.add(4 - len(spline.points))
    for point, corner in zip(spline.points, [(left, -1), (right, -1), (right, 2), (left, 2)], strict=True):
        point.handle_type = "VECTOR"
        point.co = point.handle_left = point.handle_right = corner


def test_roto_from_mask_writes_matte_for_each_frame(shots_copy):
    import_shot(shots_copy / "trained")
    assert not bpy.ops.gswap.roto_from_mask.poll()
    create_band_mask(0.25, 0.5)
    bpy.ops.gswap.roto_from_mask(mask="Card")
    files = sorted(Path(bpy.context.scene.gswap.holdout).parent.iterdir())
    assert [file.name for file in files] == [f"v001.{frame_number}.png" for frame_number in range(1002, 1009)]
    matte = read_image(files[-1])[..., 0]
    assert matte.shape == (96, 128) and (matte[:, 34:62] == 255).all()
    assert not matte[:, :30].any() and not matte[:, 66:].any() and len(bpy.data.scenes) == 1


@pytest.mark.core
def test_deliver_applies_holdout_writes_passes_and_uses_plate_color_space(
    swapped_shot_directory, input_directory, tmp_path
):
    directory = shutil.copytree(swapped_shot_directory, tmp_path / "copy.shot")
    rig, scene = import_shot(directory), bpy.context.scene
    create_band_mask(-1, 0.5)
    bpy.ops.gswap.roto_from_mask(mask="Card")
    scene.frame_start, scene.frame_end, scene.gswap.use_passes = 3, 3, True
    rig.gswap.plate.colorspace_settings.name = "Display P3"
    bpy.ops.gswap.deliver(frames="RANGE")
    assert rig.gswap.delivery.colorspace_settings.name == "Display P3"
    comp_path = Path(rig.gswap.delivery.filepath)
    changed_mask = compute_changed_mask(comp_path, input_directory / "clip é" / "0003.png")
    assert not changed_mask[:, :126].any() and changed_mask[110:150, 132:150].mean() > 0.8
    passes = harness.OpenImageIO.ImageBuf(str(comp_path.parent / "comp_passes" / "passes.0003.exr"))
    face_alpha = passes.get_pixels("float")[..., passes.spec().channelindex("face.A")]
    assert (face_alpha[changed_mask] > 0).all() and not face_alpha[:, :126].any()
    assert b"compositeWithTrainedAlgorithmicMedia" in comp_path.read_bytes()
    assert b"releases" not in comp_path.read_bytes()


@pytest.mark.core_on_lts
def test_retrack_bakes_keyframes_into_new_shot_track(swapped_shot_directory, tmp_path):
    old_rig, scene = import_shot(shutil.copytree(swapped_shot_directory, tmp_path / "take.shot")), bpy.context.scene
    insert_keyframes(old_rig, 1, jaw_open=0)
    insert_keyframes(old_rig, 2, jaw_open=0.2)
    insert_keyframes(old_rig.gswap.track, 5, face_found=0)
    expected = compute_core_result(tmp_path / "take.shot", old_rig, [2])
    jaw_angle = np.load(harness.SCRATCH_DIRECTORY / "animation.npz")["performance.pose"][0, 2, 0]
    bpy.ops.gswap.retrack()

    directory, rig = tmp_path / "take-2.shot", bpy.context.object
    track = harness.read_shot(directory).track
    assert track.frame_numbers.tolist() == [0, 1, 2, 3, 4] and track.pose[2, 2, 0] == pytest.approx(jaw_angle, abs=1e-4)
    assert rig != old_rig and rig["jaw_open"] == 0 and not old_rig.gswap.splats.visible_get()
    assert [marker.name for marker in scene.timeline_markers] == ["Missed 5"]
    scene.frame_set(2)
    # The tolerance is 2 px because `expected` uses the swapped identity's mesh shape.
    assert np.abs(harness.project_points(harness.get_world_vertices(rig.gswap.head)) - expected["pixels"][0]).mean() < 2
    assert bpy.ops.gswap.train.poll() and (tmp_path / "take.shot" / "swapped.npz").is_file()


@pytest.mark.core_on_lts
def test_render_avatar_applies_background_color_and_orbit(swapped_shot_directory, tmp_path):
    rig, scene = import_shot(shutil.copytree(swapped_shot_directory, tmp_path / "copy.shot")), bpy.context.scene
    scene.frame_start, scene.frame_end, scene.gswap.background, scene.gswap.orbit = 5, 6, "#0000ff", (0, 0.5)
    bpy.ops.gswap.render_avatar()
    first_image, last_image = (
        read_image(Path(rig.gswap.delivery.filepath).with_name(f"avatar.000{frame_number}.png"))
        for frame_number in (5, 6)
    )
    assert first_image[0, 0, :3].tolist() == last_image[0, 0, :3].tolist() == [0, 0, 255]
    assert first_image[128, 128, 0] > first_image[128, 128, 2] and (first_image != last_image).any(-1).mean() > 0.1


@pytest.mark.core_on_lts
def test_reuse_replaces_only_selected_face(swapped_shot_directory, input_directory, tmp_path):
    settings = bpy.context.scene.gswap
    settings.plate, settings.directory = str(input_directory / "two.####.png"), str(tmp_path / "two.shot")
    bpy.ops.gswap.find_faces()
    assert Path(bpy.app.tempdir, "gswap-faces.png").is_file()
    with pytest.raises(RuntimeError, match=r"choose with Performer among the 2 found.*Find Faces shows"):
        bpy.ops.gswap.reuse(filepath=str(swapped_shot_directory / "shot.json"))
    settings.face = "2"
    bpy.ops.gswap.reuse(filepath=str(swapped_shot_directory / "shot.json"))
    changed_mask = compute_changed_mask(bpy.context.object.gswap.delivery.filepath, input_directory / "two.0000.png")
    assert not changed_mask[:, :256].any() and changed_mask[110:150, 366:406].mean() > 0.8
    assert settings.preset == "smoke" and bpy.ops.gswap.deliver.poll()


@pytest.mark.core_on_lts
def test_import_track_reproduces_exported_animation(shots_directory, tmp_path):
    rig, scene = import_shot(shots_directory / "tracked"), bpy.context.scene
    insert_keyframes(rig, 1002, jaw_open=0.1, neck_turn=0.2)
    scene.frame_end = 1004
    scene.frame_set(1002)
    expected = harness.project_points(harness.get_world_vertices(rig.gswap.head))
    bpy.ops.gswap.export(directory=str(tmp_path), format="npz")

    bpy.ops.gswap.import_track(filepath=str(tmp_path / "parameters.npz"))
    rig = bpy.context.object
    assert rig.gswap.directory == scene.gswap.directory == str(tmp_path / "parameters.shot")
    assert scene.frame_end - scene.frame_start == 2
    scene.frame_set(scene.frame_start)
    assert np.abs(harness.project_points(harness.get_world_vertices(rig.gswap.head)) - expected).max() < 0.5


@pytest.mark.core
def test_reenact_adds_nla_strip_that_overrides_track(shots_copy, tmp_path):
    rig, scene = import_shot(shots_copy / "tracked"), bpy.context.scene
    rows = [f"00:00:00:{frame:02}.000,61,{0.9 * (frame > 1)}" for frame in range(30)]
    (tmp_path / "take.csv").write_text("\n".join(["Timecode,BlendShapeCount,JawOpen", *rows]))

    def get_jaw_and_neck_angles(frame):
        scene.frame_set(frame)
        return rig.gswap.track["jaw_x"], rig.gswap.track["neck_y"]

    tracked_angles = {frame: get_jaw_and_neck_angles(frame) for frame in (1002, 1004, 1008)}
    scene.frame_start, scene.frame_end = 1003, 1007
    bpy.ops.gswap.reenact(filepath=str(tmp_path / "take.csv"))
    assert get_jaw_and_neck_angles(1002) == tracked_angles[1002]
    assert get_jaw_and_neck_angles(1008) == tracked_angles[1008]
    assert get_jaw_and_neck_angles(1004)[0] > 0.3 and get_jaw_and_neck_angles(1004)[1] == tracked_angles[1004][1]
    rig.gswap.track.animation_data.nla_tracks["take"].mute = True
    assert get_jaw_and_neck_angles(1004) == tracked_angles[1004]

    rows = [f"00:00:00:{frame:02}.000,61,0.9,{0.4 * (frame > 1)}" for frame in range(30)]
    (tmp_path / "turn.csv").write_text("\n".join(["Timecode,BlendShapeCount,JawOpen,HeadYaw", *rows]))
    bpy.ops.gswap.reenact(filepath=str(tmp_path / "turn.csv"), jaw=False, head=True)
    jaw_angle, neck_angle = get_jaw_and_neck_angles(1003)
    assert jaw_angle < 0.3
    assert abs(get_jaw_and_neck_angles(1006)[1] - neck_angle) == pytest.approx(0.4, abs=0.1)


@pytest.mark.core_on_lts
def test_speak_animates_jaw_from_audio(shots_directory, shots_copy):
    rig, scene = import_shot(shots_copy / "tracked"), bpy.context.scene
    import_addon_module("prefs").get_preferences().speech_model = str(shots_directory / "jaw.onnx")
    try:
        bpy.ops.gswap.speak(filepath=str(shots_directory / "speech.wav"))
    finally:
        import_addon_module("prefs").get_preferences().speech_model = ""
    scene.frame_set(1002)
    closed_jaw_angle = rig.gswap.track["jaw_x"]
    scene.frame_set(1008)
    assert rig.gswap.track["jaw_x"] > closed_jaw_angle + 0.05 and "speech" in rig.gswap.track.animation_data.nla_tracks


@pytest.mark.core_on_lts
def test_core_error_is_reported_as_single_line(tmp_path):
    bpy.context.scene.gswap.plate = str(tmp_path / "no such clip.mp4")
    with pytest.raises(RuntimeError, match=r"no such clip\.mp4") as exception_info:
        bpy.ops.gswap.track()
    assert len(str(exception_info.value).strip().splitlines()) == 1


def test_changing_plate_does_not_overwrite_existing_shot(shots_copy):
    import_shot(shots_copy / "trained")
    settings = bpy.context.scene.gswap
    settings.plate = str(shots_copy / "gray.mp4")
    assert settings.directory == "" and not settings.use_frames
    (shots_copy / "trained").rename(shots_copy / "gray.shot")
    assert settings.resolve_shot_directory() == shots_copy / "gray-2.shot"
    settings.directory = str(shots_copy / "flame")
    settings.plate = str(shots_copy / "plate")
    settings.directory = str(shots_copy / "flame")
    with pytest.raises(RuntimeError, match="another plate"):
        bpy.ops.gswap.track()


@pytest.mark.parametrize(
    ("interpreter_path", "message"),
    [("missing", "no Python interpreter"), (sys.prefix, "core dependency is missing")],
    ids=["missing_interpreter", "missing_dependency"],
)
def test_check_core_reports_invalid_interpreter(interpreter_path, message):
    import_addon_module("prefs").get_preferences().python = interpreter_path
    try:
        with pytest.raises(RuntimeError, match=message):
            bpy.ops.gswap.check_core()
    finally:
        import_addon_module("prefs").get_preferences().python = ""
