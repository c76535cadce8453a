import pickle
import shutil

import numpy as np
import pytest
import torch
import trimesh

from gswap_core.errors import UserError
from gswap_core.geometry import landmarks
from gswap_core.geometry.topology import find_boundary_loops
from gswap_core.head.builtin import load_builtin_head
from gswap_core.head.flame import read_flame
from gswap_core.head.loader import load_head
from gswap_core.head.model import JAW, HeadPart, Performance

from .flame_files import RELEASES, build_flame_arrays, compute_smplx_vertices, write_flame


def generate_random_performance(frame_count):
    torch.manual_seed(0)
    expression = torch.nn.functional.pad(torch.randn(frame_count, 100), (0, 2))
    return Performance(expression, 0.4 * torch.randn(frame_count, 5, 3), 0.3 * torch.randn(frame_count, 3))


def measure_skinning_error(head, frame_count=8):
    performance = generate_random_performance(frame_count)
    identity = torch.randn(300)
    expected = compute_smplx_vertices(identity, performance.expression[:, :100], performance.pose.flatten(1))
    actual = head.pose_vertices(head.compute_neutral_vertices(identity), performance)[:, : head.source_vertex_count]
    return np.linalg.norm(actual.numpy() - expected - performance.translation[:, None].numpy(), axis=2).max()


@pytest.mark.parametrize("release", RELEASES)
def test_skinning_matches_smplx_for_each_release(tmp_path, release, record_property):
    error = measure_skinning_error(read_flame(write_flame(tmp_path / "flame.pkl", release)))
    record_property("error_meters", float(error))
    assert error < 1e-5


def test_mouth_interior_preserves_source_vertices_and_faces(flame_head):
    assert measure_skinning_error(flame_head) < 1e-5
    assert np.array_equal(flame_head.faces[: len(build_flame_arrays()["f"])], build_flame_arrays()["f"])


def test_mouth_cavity_closes_boundary_with_consistent_winding(flame_head, flame_file):
    surface_faces = flame_head.faces[
        ~torch.isin(flame_head.parts[flame_head.faces[:, 0]], torch.tensor([HeadPart.TEETH, HeadPart.TONGUE]))
    ]
    assert len(find_boundary_loops(surface_faces)) == len(find_boundary_loops(read_flame(flame_file).faces)) - 1
    assert trimesh.Trimesh(flame_head.template, surface_faces, process=False).is_winding_consistent


def test_teeth_are_behind_lips_and_separate_with_jaw_rotation(flame_head):
    performance = flame_head.create_rest_performance(2)
    performance.pose[1, JAW, 0] = 0.3
    vertices = flame_head.pose_vertices(flame_head.template, performance)
    closed_teeth, open_teeth = vertices[:, flame_head.parts == HeadPart.TEETH]
    lip_front_z = flame_head.interpolate_landmarks(flame_head.template)[landmarks.OUTER_LIPS, 2].max()
    assert 0.002 < lip_front_z - closed_teeth[:, 2].max() < 0.02
    downward_displacement = (closed_teeth - open_teeth)[:, 1]
    assert (downward_displacement.abs() < 1e-6).float().mean() == pytest.approx(0.5, abs=0.1)
    assert downward_displacement.max() > 0.015


def test_derived_landmarks_match_builtin_head(flame_head):
    actual, expected = (head.interpolate_landmarks(head.template) for head in (flame_head, load_builtin_head()))
    assert (actual - actual.mean(0) - expected + expected.mean(0)).norm(dim=1).mean() < 0.0015


def test_uvs_stay_in_unit_square_without_long_edges(flame_head):
    assert flame_head.uvs.min() >= 0 and flame_head.uvs.max() <= 1
    assert (flame_head.uvs - flame_head.uvs.roll(1, 1)).norm(dim=2).quantile(0.98) < 0.06


def test_load_head_applies_sidecar_files(tmp_path, flame_file, flame_head):
    path = shutil.copy(flame_file, tmp_path / "model.pkl")
    model, vertex_count = build_flame_arrays(), flame_head.source_vertex_count
    eyeball_indices = [np.flatnonzero(model["weights"][:, joint] > 0.5) for joint in (3, 4)]
    lip_indices = np.flatnonzero(
        (flame_head.template[:vertex_count] - flame_head.interpolate_landmarks(flame_head.template)[13]).norm(dim=1)
        < 0.02
    )
    masks = {"left_eyeball": eyeball_indices[0][1:], "right_eyeball": eyeball_indices[1], "lips": lip_indices}
    (tmp_path / "FLAME_masks").mkdir()
    (tmp_path / "FLAME_masks/FLAME_masks.pkl").write_bytes(pickle.dumps(masks, protocol=2))
    embedding_points = flame_head.landmarks[torch.tensor([5, 14])]
    np.savez(
        tmp_path / "mediapipe_landmark_embedding.npz",
        landmark_indices=[4, 17],
        lmk_face_idx=embedding_points.triangles.numpy().astype(np.uint32),
        lmk_b_coords=embedding_points.barycentrics,
    )
    for name, offset in (("l_eyelid", 0.001), ("r_eyelid", 0.002)):
        np.save(tmp_path / name, np.full((vertex_count, 3), offset))
    uvs = np.random.default_rng(0).random((vertex_count, 2))
    mesh = trimesh.Trimesh(model["v_template"], model["f"], visual=trimesh.visual.TextureVisuals(uvs), process=False)
    (tmp_path / "head_template.obj").write_text(trimesh.exchange.obj.export_obj(mesh))

    head = load_head(path)
    assert (head.parts == HeadPart.EYEBALL).sum() == len(eyeball_indices[0]) + len(eyeball_indices[1]) - 1
    assert torch.equal(head.landmarks.triangles[[4, 17]], embedding_points.triangles)
    assert head.expression_basis[0, 0, -2:].tolist() == pytest.approx([0.001, 0.002])
    assert np.allclose(head.uvs[: len(model["f"])], uvs[model["f"]], atol=1e-6)


def test_load_head_reuses_cached_head(flame_file, flame_head, monkeypatch):
    monkeypatch.setattr("gswap_core.head.flame.complete_flame", None)
    assert torch.equal(load_head(flame_file).landmarks.triangles, flame_head.landmarks.triangles)


@pytest.mark.parametrize(
    ("overrides", "error_pattern"),
    [
        ({"shapedirs": np.zeros((5, 3, 400))}, r"`shapedirs` has shape \(5, 3, 400\)"),
        ({"kintree_table": np.zeros((2, 24))}, "not a FLAME model"),
        ({"f": np.array([[0, 1, 10**6]])}, "`f` must contain integers"),
        ({"v_template": np.full((9, 3), np.nan)}, "finite"),
    ],
)
def test_load_head_rejects_invalid_model_arrays(tmp_path, overrides, error_pattern):
    with pytest.raises(UserError, match=error_pattern):
        load_head(write_flame(tmp_path / "other.pkl", "2023_Open", **overrides))


def test_load_head_rejects_truncated_file(tmp_path, flame_file):
    (tmp_path / "half.pkl").write_bytes(flame_file.read_bytes()[: 10**6])
    with pytest.raises(UserError, match=r"half\.pkl: truncated"):
        load_head(tmp_path / "half.pkl")
