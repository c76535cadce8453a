import numpy as np
import pytest
import torch
import trimesh

from gswap_core.errors import UserError
from gswap_core.exchange.data import Hints
from gswap_core.exchange.format_detection import read_track
from gswap_core.exchange.mesh_fitting import fit_meshes
from gswap_core.head.builtin import load_builtin_head
from gswap_core.head.model import JAW, Performance

from ..head.flame_files import build_flame_arrays
from .tracker_files import make_random_sequence


def compute_max_vertex_error(head, track, vertices):
    fitted_vertices = head.pose_vertices(track.neutral_vertices, track.performance)[:, : head.source_vertex_count]
    return np.linalg.norm(fitted_vertices.numpy() - vertices, axis=2).max()


@pytest.mark.parametrize(("suffix", "units_per_meter"), [("obj", 1), ("ply", 100), ("npy", 1000)])
def test_mesh_sequence_fit_recovers_vertices_and_jaw_pose(
    tmp_path, flame_head, suffix, units_per_meter, record_property
):
    sequence = make_random_sequence(5)
    sequence.pose[2, :3] = 0.3, 2.5, 0.2
    vertices = sequence.compute_vertices()
    np.save(tmp_path / "all.npy", vertices.reshape(5, -1) * units_per_meter)
    for frame_number, frame_vertices in enumerate(vertices[: 0 if suffix == "npy" else None], 8):
        mesh = trimesh.Trimesh(frame_vertices * units_per_meter, build_flame_arrays()["f"], process=False)
        mesh.export(tmp_path / f"head{frame_number}.{suffix}")
    track = read_track(tmp_path / "all.npy" if suffix == "npy" else tmp_path, flame_head, Hints())
    record_property("meters", float(compute_max_vertex_error(flame_head, track, vertices)))
    assert compute_max_vertex_error(flame_head, track, vertices) < 2e-4
    assert np.allclose(track.performance.pose[:, JAW].diff(dim=0), np.diff(sequence.pose[:, 6:9], axis=0), atol=0.01)


def test_builtin_head_fit_is_robust_to_noise():
    head = load_builtin_head()
    torch.manual_seed(0)
    ground_truth = Performance(
        torch.rand(4, len(head.expression_names)) ** 4, torch.randn(4, 5, 3) / 10, torch.randn(4, 3)
    )
    vertices = head.pose_vertices(head.compute_neutral_vertices(torch.randn(100)), ground_truth)
    fit = fit_meshes(head, vertices + 1e-4 * torch.randn_like(vertices))
    assert compute_max_vertex_error(head, fit, vertices.numpy()) < 4e-4
    assert fit.errors.max() < 2e-4


@pytest.mark.parametrize(
    ("corrupt_vertices", "expected_message"),
    [
        (lambda vertices: vertices[:, :1000], "another head model: it has 1000 vertices"),
        (lambda vertices: np.random.default_rng(0).permutation(vertices, axis=1), "vertex order differs"),
        (lambda vertices: vertices * 5, "times the size"),
    ],
    ids=["vertex_count", "vertex_order", "scale"],
)
def test_read_track_rejects_incompatible_meshes(tmp_path, flame_head, corrupt_vertices, expected_message):
    np.save(tmp_path / "all.npy", corrupt_vertices(make_random_sequence().compute_vertices()))
    with pytest.raises(UserError, match=expected_message):
        read_track(tmp_path / "all.npy", flame_head, Hints())


def test_read_track_rejects_truncated_ply(tmp_path, flame_head):
    content = trimesh.Trimesh(flame_head.template, flame_head.faces, process=False).export(file_type="ply")
    (tmp_path / "0.ply").write_bytes(content[:9000])
    with pytest.raises(UserError, match=r"0\.ply: truncated"):
        read_track(tmp_path, flame_head, Hints())
