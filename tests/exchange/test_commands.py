import json
import shutil

import numpy as np
import plyfile
import pytest
import torch
import trimesh

from gswap_core import demo
from gswap_core.avatar.drawing import draw, pose_mesh
from gswap_core.cli.main import main
from gswap_core.head.builtin import load_builtin_head
from gswap_core.head.performance import compute_posed_landmarks
from gswap_core.image.color import srgb_to_linear
from gswap_core.plate import open_plate
from gswap_core.shot import open_shot
from gswap_core.splat import rasterize_splats

from ..head.flame_files import build_flame_arrays, compute_smplx_vertices, select_exterior_faces

FRAME_COUNT = 4


def run_command(*arguments):
    return main([*map(str, arguments), "--json"])


def get_command_error(capsys, *arguments):
    assert run_command(*arguments) == 1
    return json.loads(capsys.readouterr().out.splitlines()[-1])["text"]


def load_shot_data(shot_directory, *method_names):
    with open_shot(shot_directory) as shot:
        return [getattr(shot, method_name)() for method_name in method_names]


@pytest.fixture(scope="module")
def ground_truth():
    return demo.render_shot(FRAME_COUNT, 256, speed=6)


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory, flame_file, ground_truth):
    """Yield a directory with a swapped shot on the FLAME-format head, imported from the ground-truth meshes."""
    directory = tmp_path_factory.mktemp("exchange")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GSWAP_MODELS", str(directory))
        plate = demo.write_plate(directory / "plate", ground_truth)
        photo = demo.write_portrait(directory / "photo.png", 320)
        vertices = load_builtin_head().pose_vertices(ground_truth.neutral_vertices, ground_truth.performance)
        np.save(directory / "meshes.npy", vertices[:, select_exterior_faces().unique()])
        options = "--shot", directory / "shot", "--head", flame_file, "--plate", plate, "--preset", "smoke"
        assert run_command("import-track", directory / "meshes.npy", *options) == 0
        assert run_command("train", directory / "shot") == 0
        assert run_command("identity", directory / "shot", "--source", photo, "--consent", "test") == 0
        yield directory


def test_mesh_import_solves_camera_from_plate(work_directory, ground_truth, record_property):
    head, track = load_shot_data(work_directory / "shot", "head", "track")
    vertices = head.pose_vertices(track.neutral_vertices, track.performance)[:, : head.source_vertex_count]
    actual = track.camera.project_points(vertices)[..., :2]
    expected = ground_truth.camera.project_points(torch.tensor(np.load(work_directory / "meshes.npy")))[..., :2]
    record_property("pixels", float((actual - expected).norm(dim=2).median()))
    assert (actual - expected).norm(dim=2).median() < 2


def test_composite_replaces_face_in_imported_flame_shot(work_directory, ground_truth):
    assert run_command("composite", work_directory / "shot", "--out", work_directory / "out/####.png") == 0
    swapped = next(open_plate(work_directory / "out").read_frames()).make_proxy(256)
    changed_mask = (swapped != ground_truth.frames[0]).any(2)
    assert changed_mask[100:156, 110:146].mean() > 0.9
    assert not changed_mask[:20].any()


def test_tracker_recovers_landmarks_with_flame_head(
    work_directory, flame_file, ground_truth, tmp_path, record_property
):
    options = "--shot", tmp_path, "--head", flame_file, "--preset", "smoke"
    assert run_command("track", work_directory / "plate", *options) == 0
    head, track = load_shot_data(tmp_path, "head", "track")
    actual = track.camera.project_points(compute_posed_landmarks(head, track.neutral_vertices, track.performance))
    expected = ground_truth.camera.project_points(
        compute_posed_landmarks(load_builtin_head(), ground_truth.neutral_vertices, ground_truth.performance)
    )
    record_property("pixels", float((actual - expected)[..., :2].norm(dim=2).median()))
    assert (actual - expected)[..., :2].norm(dim=2).median() < 2.5


def test_obj_export_writes_source_topology_in_world_space(work_directory, tmp_path):
    assert run_command("export", work_directory / "shot", "--format", "obj", "--out", tmp_path, "--frames", "1-2") == 0
    assert sorted(file.name for file in tmp_path.iterdir()) == ["0001.obj", "0002.obj"]
    mesh = trimesh.load(tmp_path / "0002.obj", process=False, maintain_order=True)
    assert np.array_equal(mesh.faces, build_flame_arrays()["f"])
    assert np.median(np.abs(mesh.vertices - np.load(work_directory / "meshes.npy")[2])) < 5e-5


def test_npz_export_matches_smplx_and_round_trips(work_directory, flame_file, tmp_path):
    assert run_command("export", work_directory / "shot", "--format", "npz", "--out", tmp_path / "track.npz") == 0
    head, track = load_shot_data(work_directory / "shot", "head", "track")
    expected = head.pose_vertices(track.neutral_vertices, track.performance)[:, : head.source_vertex_count]
    arrays = np.load(tmp_path / "track.npz")
    pose = np.hstack([arrays[key] for key in ("rotation", "neck_pose", "jaw_pose", "eyes_pose")])
    smplx_result = compute_smplx_vertices(arrays["shape"], arrays["expr"], pose, arrays["static_offset"][0])
    smplx_result = smplx_result + arrays["translation"][:, None]
    non_eyelid_mask = ~head.expression_basis[: head.source_vertex_count, :, 100:].flatten(1).any(1)
    assert np.abs(smplx_result - expected.numpy())[:, non_eyelid_mask].max() < 1e-4

    shot_directory = tmp_path / "reimported"
    assert run_command("import-track", tmp_path / "track.npz", "--head", flame_file, "--shot", shot_directory) == 0
    (reimported_track,) = load_shot_data(shot_directory, "track")
    vertices = head.pose_vertices(reimported_track.neutral_vertices, reimported_track.performance)
    actual = reimported_track.camera.project_points(vertices[:, : head.source_vertex_count])
    assert torch.allclose(actual, track.camera.project_points(expected), atol=1e-3)


def test_ply_export_renders_identically_to_avatar(work_directory, tmp_path):
    shot_directory = shutil.copytree(work_directory / "shot", tmp_path / "shot")
    with open_shot(shot_directory) as shot:
        head, track, avatar = shot.head(), shot.track(), shot.swapped()
        avatar.gaussians.sh[:, 1:] = torch.tensor([[0.3, 0, 0], [0, 0.3, 0], [0, 0, 0.3]])
        shot.save_swapped_avatar("view_dependent", avatar)
    assert run_command("export", shot_directory, "--format", "ply", "--out", tmp_path / "splats.#.ply") == 0
    ply_data = plyfile.PlyData.read(tmp_path / f"splats.{FRAME_COUNT - 1}.ply")
    assert f"ConsentID: {avatar.consent_id}" in ply_data.comments
    assert len(ply_data["vertex"].properties) == 62

    def read_columns(*names):
        return torch.tensor(np.stack([ply_data["vertex"][name] for name in names], 1))

    # Decode and shade the splats as the reference 3D Gaussian Splatting renderer does.
    means, sh_rest = read_columns(*"xyz"), read_columns(*(f"f_rest_{i}" for i in range(45))).unflatten(1, (3, 15))
    x, y, z = torch.nn.functional.normalize(means - track.camera.position, dim=1).split(1, 1)
    color = 0.5 + 0.28209479 * read_columns("f_dc_0", "f_dc_1", "f_dc_2")
    color += 0.48860251 * (-y * sh_rest[..., 0] + z * sh_rest[..., 1] - x * sh_rest[..., 2])
    quats, scales = read_columns(*(f"rot_{i}" for i in range(4))), read_columns(*(f"scale_{i}" for i in range(3))).exp()
    opacities = read_columns("opacity")[:, 0].sigmoid()
    actual = rasterize_splats(means, quats, scales, opacities, srgb_to_linear(color.clamp(min=0)), track.camera)
    expected = draw(avatar.gaussians, pose_mesh(avatar.rig(head), track.performance[[FRAME_COUNT - 1]]), track.camera)
    assert expected[..., 3].mean() > 0.1
    assert (expected - actual).abs().max() < 5e-3


def test_import_rejects_misaligned_track_and_preserves_trained_shot(work_directory, flame_file, tmp_path, capsys):
    assert run_command("export", work_directory / "shot", "--format", "npz", "--out", tmp_path / "track.npz") == 0
    arrays = dict(np.load(tmp_path / "track.npz"))
    np.savez(tmp_path / "track.npz", **arrays | {"centre_px": arrays["centre_px"] + 20})
    plate = work_directory / "plate"
    import_arguments = "import-track", tmp_path / "track.npz", "--head", flame_file, "--plate", plate, "--shot"
    message = get_command_error(capsys, *import_arguments, tmp_path / "new")
    assert "reprojection error" in message and message.endswith("check --plate, --head, --track-rate")
    assert not (tmp_path / "new").exists()
    assert "discard the trained avatar" in get_command_error(capsys, *import_arguments, work_directory / "shot")


def test_export_overwrites_only_previous_exports(work_directory, tmp_path, capsys):
    export_arguments = "export", work_directory / "shot", "--format", "npz", "--out"
    (tmp_path / "existing.npz").write_text("user data")
    assert "--overwrite" in get_command_error(capsys, *export_arguments, tmp_path / "existing.npz")
    assert "would overwrite the input" in get_command_error(
        capsys, *export_arguments, work_directory / "shot/track.npz", "--overwrite"
    )
    assert "must end in .npz" in get_command_error(capsys, *export_arguments, tmp_path / "track.obj")
    for _ in range(2):
        assert run_command(*export_arguments, tmp_path / "new.npz") == 0


def test_reimport_with_rounding_differences_keeps_trained_avatar(shot_copy, capsys):
    track_file, shot_directory = shot_copy.root / "track.npz", shot_copy.root / "imported.shot"
    assert run_command("export", shot_copy.directory, "--format", "npz", "--out", track_file) == 0
    arguments = "import-track", track_file, "--plate", shot_copy.plate, "--shot", shot_directory, "--preset", "smoke"
    assert run_command(*arguments, "--no-auto-holdout") == 0
    assert run_command("train", shot_directory, "--steps", 1) == 0
    expected_manifest, arrays = (shot_directory / "shot.json").read_bytes(), dict(np.load(track_file))

    np.savez(track_file, **arrays | {"expr": arrays["expr"] + 2e-5})
    assert run_command(*arguments, "--no-auto-holdout") == 0
    assert (shot_directory / "shot.json").read_bytes() == expected_manifest
    np.savez(track_file, **arrays | {"expr": arrays["expr"] + 0.01})
    assert "discard the trained avatar" in get_command_error(capsys, *arguments)
