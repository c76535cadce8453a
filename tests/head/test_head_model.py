import numpy as np
import pytest
import smplx.lbs
import torch
import trimesh

from gswap_core.geometry import landmarks
from gswap_core.geometry.cameras import Cameras
from gswap_core.geometry.mesh_rasterizer import rasterize_mesh
from gswap_core.geometry.surface import compute_vertex_areas, diffuse_vertex_values, sample_triangle_points
from gswap_core.head.builtin import load_builtin_head
from gswap_core.head.deformation_basis import compute_lip_gaps, compute_smooth_basis
from gswap_core.head.model import JAW, JOINT_PARENTS, HeadPart, Performance
from gswap_core.head.regions import compute_face_regions


@pytest.fixture(params=["builtin", "flame"])
def head(request, flame_head):
    return flame_head if request.param == "flame" else load_builtin_head()


def compute_control_displacements(head, control):
    """Return the rest-pose landmark positions and their displacements under `control`."""
    weights = head.control_weights[head.control_names.index(control)]
    return head.interpolate_landmarks(head.template), head.interpolate_landmarks(head.expression_basis @ weights)


def test_builtin_head_skinning_matches_smplx():
    head = load_builtin_head()
    torch.manual_seed(1)
    performance = Performance(torch.rand(6, len(head.expression_names)), torch.randn(6, 5, 3) / 2, torch.zeros(6, 3))
    expected, _ = smplx.lbs.lbs(
        performance.expression,
        performance.pose.flatten(1),
        head.template,
        head.expression_basis,
        head.pose_basis.flatten(0, 1).T,
        head.joint_regressor,
        torch.tensor(JOINT_PARENTS),
        head.skin_weights,
    )
    assert (head.pose_vertices(head.template, performance) - expected).norm(dim=2).max() < 1e-5


def test_skin_weights_and_joint_regressor_rows_sum_to_one(head):
    assert torch.allclose(head.skin_weights.sum(1), torch.tensor(1.0), atol=1e-5)
    assert torch.allclose(head.joint_regressor.sum(1), torch.tensor(1.0), atol=1e-4)


@pytest.mark.parametrize(
    ("control", "landmark_indices", "axis", "sign"),
    [
        ("smile", [61, 291], 1, 1),
        ("frown", [61, 291], 1, -1),
        ("brows_up", landmarks.LEFT_BROW + landmarks.RIGHT_BROW, 1, 1),
        ("brows_down", landmarks.LEFT_BROW + landmarks.RIGHT_BROW, 1, -1),
        ("pucker", [291], 0, -1),
        ("mouth_wide", [291], 0, 1),
    ],
)
def test_controls_displace_landmarks_in_expected_direction(head, control, landmark_indices, axis, sign):
    assert sign * compute_control_displacements(head, control)[1][landmark_indices, axis].mean() > 0.0015


@pytest.mark.parametrize(("control", "closed_side", "open_side"), [("blink_left", 1, -1), ("blink_right", -1, 1)])
def test_blink_control_occludes_one_eyeball(head, control, closed_side, open_side):
    vertices = head.template + head.expression_basis @ head.control_weights[head.control_names.index(control)]
    camera_from_world = torch.tensor([1.0, -1, -1, 1]).diag()
    camera_from_world[1:3, 3] = torch.tensor([head.interpolate_landmarks(head.template)[168, 1], 1.0])
    visible_points = rasterize_mesh(
        vertices, head.faces, Cameras.from_intrinsics(camera_from_world, 2500, 300, 100, (150, 50))
    ).surface_points
    eyeball_mask = visible_points.interpolate_attributes(head.faces, (head.parts == HeadPart.EYEBALL).float()) > 0.5
    sides = visible_points.interpolate_attributes(head.faces, head.template)[eyeball_mask, 0].sign()
    assert (sides == closed_side).sum() < 0.03 * (sides == open_side).sum()


def test_lip_edge_landmarks_separate_when_jaw_opens(head):
    performance = head.create_rest_performance()
    performance.pose[0, JAW, 0] = 0.2
    assert compute_lip_gaps(head, head.template)[:, 1].abs().max() < 0.002
    assert compute_lip_gaps(head, head.pose_vertices(head.template, performance)[0])[2:7, 1].min() > 0.008


def test_face_regions_contain_their_landmarks(head):
    regions = compute_face_regions(head)
    assert head.interpolate_landmarks(regions.lips)[landmarks.INNER_LIPS].min() > 0.9
    assert head.interpolate_landmarks(regions.featureless_skin)[landmarks.NOSE_TIP] > 0.9
    assert regions.face_sdf[head.template[:, 2].argmin()] < -0.05


def test_smooth_basis_has_near_unit_variance_at_landmarks(head):
    assert 0.6 < head.interpolate_landmarks(compute_smooth_basis(head, 0.012, 100)).square().sum(1).median() < 1.1


@pytest.fixture
def sphere_mesh():
    mesh = trimesh.creation.icosphere(3, radius=0.1)
    return mesh, torch.tensor(mesh.vertices).float(), torch.tensor(mesh.faces)


def test_rasterized_sphere_matches_analytic_projection(sphere_mesh):
    _, vertices, faces = sphere_mesh
    camera = Cameras.from_intrinsics(torch.eye(4), 100.0, 64, 64, (40.0, 25.0))
    fragments = rasterize_mesh(vertices + torch.tensor([0, 0, 0.5]), faces, camera)
    projected = camera.project_points(
        fragments.surface_points.interpolate_attributes(faces, vertices) + torch.tensor([0, 0, 0.5])
    )
    assert torch.allclose(projected[:, :2], fragments.coverage_mask.nonzero().flip(1) + 0.5, atol=1e-3)
    assert fragments.coverage_mask.sum() == pytest.approx(np.pi * 100**2 * 0.1**2 / (0.5**2 - 0.1**2), rel=0.02)
    assert fragments.depth.min() == pytest.approx(0.4, abs=1e-3)


def test_vertex_areas_sum_to_mesh_area_and_samples_are_uniform(sphere_mesh):
    mesh, vertices, faces = sphere_mesh
    assert compute_vertex_areas(vertices, faces).sum() == pytest.approx(mesh.area, rel=1e-5)
    points = sample_triangle_points(vertices, faces, torch.full((len(faces),), 50))
    assert points.barycentrics.min() >= 0
    assert torch.allclose(points.barycentrics.mean(0), torch.tensor(1 / 3), atol=0.02)


def test_diffusion_interpolates_between_constrained_vertices(sphere_mesh):
    _, vertices, faces = sphere_mesh
    height = vertices[:, 1]
    field = diffuse_vertex_values(vertices, faces, height.sign()[:, None], (height.abs() > 0.08).float(), 0.001)[:, 0]
    assert torch.allclose(field[height.abs() > 0.09].abs(), torch.tensor(1.0), atol=0.01)
    assert field[height.abs() < 1e-4].abs().max() < 0.02
