"""Tests that a rerun recomputes exactly the outdated steps, and overwrites only files that the shot wrote."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from gswap_core.errors import ShotBusyError
from gswap_core.jobs.holdout import update_holdout
from gswap_core.plate import Holdout
from gswap_core.shot import open_shot


def read_step_cache_keys(shot):
    return json.loads((shot.directory / "shot.json").read_bytes())["steps"]


def get_array_file_mtimes(shot):
    return {file.name: file.stat().st_mtime_ns for file in shot.directory.glob("*.np?")}


def test_swap_modifies_face_and_preserves_corners(swapped_shot, read_images):
    changed_mask = (read_images(swapped_shot.output_pattern) != swapped_shot.ground_truth.frames).any(3)
    assert changed_mask[:, 100:160, 105:150].mean((1, 2)).min() > 0.8
    assert not changed_mask[:, :12, :12].any()


def test_relocated_job_skips_training_and_writes_identical_frames(
    shot_copy, swapped_shot, run_gswap, make_swap_arguments, read_images
):
    before = get_array_file_mtimes(shot_copy)
    result = run_gswap(*make_swap_arguments())
    assert get_array_file_mtimes(shot_copy) == before
    assert "Compositing" in result.task_names
    assert any(message.startswith("Networks: ") for message in result.get_messages("note"))
    assert np.array_equal(read_images(shot_copy.output_pattern), read_images(swapped_shot.output_pattern))


def test_step_commands_match_swap_output(swapped_shot, run_gswap, tmp_path, read_images):
    shot_directory, out = tmp_path / "steps", tmp_path / "out" / "####.png"
    run_gswap("track", swapped_shot.plate, "--shot", shot_directory, "--preset", "smoke")
    run_gswap("composite", shot_directory, "--out", out, check=False).assert_error(shot_directory, "gswap identity")
    run_gswap("train", shot_directory)
    run_gswap("identity", shot_directory, "--source", swapped_shot.photo, "--consent", "another release")
    run_gswap("composite", shot_directory, "--out", out)
    assert np.array_equal(read_images(out), read_images(swapped_shot.output_pattern))


def test_modified_photo_recomputes_only_identity_step(
    shot_copy, swapped_shot, run_gswap, make_swap_arguments, read_images
):
    before = get_array_file_mtimes(shot_copy)
    Image.open(shot_copy.photo).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(shot_copy.photo)
    run_gswap(*make_swap_arguments())
    assert [name for name, mtime_ns in get_array_file_mtimes(shot_copy).items() if mtime_ns != before[name]] == [
        "swapped.npz"
    ]
    assert not np.array_equal(read_images(shot_copy.output_pattern), read_images(swapped_shot.output_pattern))


def test_new_consent_changes_id_and_text_is_not_written_to_frames(shot_copy, run_gswap, make_swap_arguments):
    old_id = Image.open(shot_copy.root / "out" / "0000.png").text["ConsentID"]
    assert run_gswap(*make_swap_arguments(consent="--release 8")).task_names == {"Compositing"}
    with open_shot(shot_copy.directory) as shot:
        assert shot.swapped().consent == shot.manifest.consent == "--release 8"
    frame_file = shot_copy.root / "out" / "0000.png"
    assert old_id != Image.open(frame_file).text["ConsentID"] == shot.manifest.consent_id
    assert shot.manifest.earlier_consents == {old_id: shot_copy.consent}
    assert b"release" not in frame_file.read_bytes()


def test_modified_setting_invalidates_downstream_steps(shot_copy, run_gswap):
    before = read_step_cache_keys(shot_copy)
    run_gswap("train", shot_copy.directory, "--steps", 2)
    assert read_step_cache_keys(shot_copy)["track"] == before["track"]
    assert read_step_cache_keys(shot_copy)["avatar"] != before["avatar"]
    run_gswap("composite", shot_copy.directory, "--out", shot_copy.output_pattern, check=False).assert_error(
        "gswap identity"
    )


def test_different_plate_is_rejected_without_overwrite(shot_copy, run_gswap, make_swap_arguments):
    other_plate = shutil.copytree(shot_copy.root / "plate", shot_copy.root / "other")
    (other_plate / "0007.png").unlink()
    for arguments in (make_swap_arguments(other_plate), ["track", other_plate, "--shot", shot_copy.directory]):
        run_gswap(*arguments, check=False).assert_error("another plate", "--overwrite")
    with open_shot(shot_copy.directory) as shot:
        assert shot.is_up_to_date("swapped")


def test_modified_plate_is_detected_with_unchanged_mtime(
    shot_copy, swapped_shot, run_gswap, make_swap_arguments, monkeypatch
):
    run_gswap(*make_swap_arguments(), "--train-only")
    frame_file = shot_copy.root / "plate" / "0003.png"
    file_stat = frame_file.stat()
    shutil.copyfile(shot_copy.root / "plate" / "0004.png", frame_file)
    os.utime(frame_file, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    run_gswap("composite", shot_copy.directory, "--out", shot_copy.output_pattern, check=False).assert_error(
        "plate", "changed since"
    )
    run_gswap("track", shot_copy.plate, "--shot", shot_copy.directory, "--preset", "smoke")
    assert list(read_step_cache_keys(shot_copy)) == ["footage", "track", "occluders"]
    assert read_step_cache_keys(shot_copy)["track"] != read_step_cache_keys(swapped_shot)["track"]


def test_externally_modified_output_requires_overwrite(shot_copy, run_gswap):
    frame_file = shot_copy.root / "out" / "0002.png"
    command = ("composite", shot_copy.directory, "--out", shot_copy.output_pattern)
    frame_file.write_bytes(b"retouched")
    run_gswap(*command, check=False).assert_error(frame_file, "--overwrite")
    assert frame_file.read_bytes() == b"retouched"
    run_gswap(*command, "--frames", "2", "--overwrite")
    assert Image.open(frame_file).size == (256, 256)


@pytest.mark.parametrize("name", ["plate/####.png", "plate/new/../####.png", "source.png", "take.shot/preview.png"])
def test_input_file_as_output_is_rejected_even_with_overwrite(shot_copy, run_gswap, make_swap_arguments, name):
    before = {file: file.read_bytes() for file in shot_copy.root.rglob("*.png")}
    result = run_gswap(*make_swap_arguments(out=shot_copy.root / name, frames=0), "--overwrite", check=False)
    result.assert_error(".png")
    assert not result.task_names
    assert before == {file: file.read_bytes() for file in shot_copy.root.rglob("*.png")}


def test_swap_rejects_shot_directory_with_unrelated_files(shot_copy, run_gswap, make_swap_arguments):
    (shot_copy.root / "preview.png").write_text("mine")
    run_gswap(*make_swap_arguments(shot=shot_copy.root), check=False).assert_error(shot_copy.root, "preview.png")


def test_shot_lock_allows_one_writer_or_multiple_readers(shot_copy, run_gswap):
    with open_shot(shot_copy.directory):
        for command in (["train"], ["composite", "--out", shot_copy.output_pattern]):
            result = run_gswap(*command, shot_copy.directory, check=False)
            result.assert_error(shot_copy.directory, "another job")
            assert result.status == 75
    with open_shot(shot_copy.directory, read_only=True):
        run_gswap("composite", shot_copy.directory, "--out", shot_copy.output_pattern, "--frames", "0")
        with pytest.raises(ShotBusyError), open_shot(shot_copy.directory):
            pass
    run_gswap("train", shot_copy.directory)


def test_deleted_roto_crops_are_regenerated(shot_copy):
    Image.new("L", (256, 256)).save(shot_copy.root / "roto.png")
    with open_shot(shot_copy.directory) as shot:
        roto = Holdout(shot_copy.root / "roto.png", shot.plate())
        update_holdout(shot, roto)
        (shot.directory / "holdout.npy").unlink()
        update_holdout(shot, roto)
        assert len(shot.footage().holdouts) == 8


def test_frames_absent_from_imported_track_are_marked_missed(shot_copy, run_gswap):
    parameters_file, shot_directory = shot_copy.root / "keys.npz", shot_copy.root / "imported.shot"
    run_gswap("export", shot_copy.directory, "--format", "npz", "--out", parameters_file, "--frames", "0-1")
    arguments = (
        "import-track",
        parameters_file,
        "--shot",
        shot_directory,
        "--plate",
        shot_copy.plate,
        "--frames",
        "0-2",
        "--preset",
        "smoke",
    )
    run_gswap(*arguments)
    (shot_directory / "crops.npy").unlink()
    run_gswap(*arguments)
    with open_shot(shot_directory) as shot:
        assert shot.footage().landmark_track.untracked_frames.tolist() == [2]


def test_export_rejects_overwriting_input_animation(shot_copy, run_gswap):
    arguments = ("--format", "npz", "--animation", shot_copy.photo, "--out", shot_copy.photo, "--overwrite")
    run_gswap("export", shot_copy.directory, *arguments, check=False).assert_error("would overwrite the input")
