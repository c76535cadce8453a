import pytest
import roma
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gswap_core import splat
from gswap_core.splat import reference

SEEDS = st.integers(0, 10**6)


def make_random_mesh(face_count):
    return torch.randn(face_count + 2, 3), torch.rand(face_count, face_count + 2).argsort(1)[:, :3]


def make_binding_inputs(gaussian_count):
    """Return random arguments for `bind_splats`: frames, triangles, five trainable tensors and the view arguments."""
    frames = splat.compute_triangle_frames(*make_random_mesh(30))
    local_parameters = [torch.randn(gaussian_count, *shape) for shape in ((3,), (4,), (3,), (), (4, 3))]
    view_arguments = torch.randn(3), roma.Rigid(roma.random_rotmat(), torch.randn(3)).to_homogeneous()[:3]
    return frames, torch.randint(30, (gaussian_count,)), local_parameters, view_arguments


@settings(max_examples=25)
@given(SEEDS, st.integers(1, 200))
def test_triangle_frames_and_gradients_match_reference(forward_backward_runner, assert_tensors_close, seed, face_count):
    torch.manual_seed(seed)
    vertices, faces = make_random_mesh(face_count)
    actual = forward_backward_runner(lambda leaf: splat.compute_triangle_frames(leaf, faces), vertices)
    expected = forward_backward_runner(lambda leaf: reference.compute_triangle_frames(leaf, faces), vertices)
    assert_tensors_close(actual, expected)


def test_triangle_frame_has_expected_origin_axes_and_size():
    vertices = torch.tensor([[1.0, 1, 1], [1, 5, 1], [1, 2, 3]])
    origin, quat, size = splat.compute_triangle_frames(vertices, torch.tensor([[0, 1, 2]]))[0].split([3, 4, 1])
    torch.testing.assert_close(origin, vertices.mean(0))
    # The columns are the first edge's direction, its perpendicular toward the third vertex, and the normal.
    torch.testing.assert_close(
        roma.unitquat_to_rotmat(quat.roll(-1)), torch.tensor([[0.0, 0, 1], [1, 0, 0], [0, 1, 0]])
    )
    assert size.item() == pytest.approx((4 + 2) / 2)


def test_degenerate_triangles_have_identity_rotation_and_finite_gradients(
    forward_backward_runner, assert_tensors_close
):
    vertices = torch.tensor([[0.0, 0, 0], [1, 2, 3], [2, 4, 6]])
    faces = torch.tensor([[0, 1, 2], [0, 1, 1], [0, 0, 0]])
    actual = forward_backward_runner(lambda leaf: splat.compute_triangle_frames(leaf, faces), vertices)
    expected = forward_backward_runner(lambda leaf: reference.compute_triangle_frames(leaf, faces), vertices)
    assert actual[0][:, 3:7].tolist() == [[1, 0, 0, 0]] * 3
    assert_tensors_close(actual, expected)


@settings(max_examples=25)
@given(SEEDS, st.integers(1, 200))
def test_binding_and_gradients_match_reference(forward_backward_runner, assert_tensors_close, seed, gaussian_count):
    torch.manual_seed(seed)
    frames, triangles, local_parameters, view_arguments = make_binding_inputs(gaussian_count)
    results = (
        forward_backward_runner(
            lambda frame_leaf, *parameters, module=module: module.bind_splats(
                frame_leaf, triangles, *parameters, *view_arguments
            ),
            frames,
            *local_parameters,
        )
        for module in (splat, reference)
    )
    assert_tensors_close(*results)


@settings(max_examples=10)
@given(SEEDS)
def test_rigid_head_motion_transforms_gaussians_and_preserves_color(assert_tensors_close, seed):
    torch.manual_seed(seed)
    _, triangles, local_parameters, (eye_in_head, _) = make_binding_inputs(100)
    (vertices, faces), rigid_transform = make_random_mesh(30), roma.Rigid(roma.random_rotmat(), torch.randn(3))
    original = splat.bind_splats(
        splat.compute_triangle_frames(vertices, faces), triangles, *local_parameters, eye_in_head, torch.eye(3, 4)
    )
    frames = splat.compute_triangle_frames(rigid_transform[None].apply(vertices), faces)
    transformed = splat.bind_splats(
        frames, triangles, *local_parameters, eye_in_head, rigid_transform.inverse().to_homogeneous()[:3]
    )
    original_axes, transformed_axes = (
        roma.unitquat_to_rotmat(splats.quats.roll(-1, 1)) for splats in (original, transformed)
    )
    expected = rigid_transform[None].apply(original.means), rigid_transform.linear @ original_axes, *original[2:]
    assert_tensors_close([transformed.means, transformed_axes, *transformed[2:]], expected)


def test_binding_is_independent_of_thread_count(forward_backward_runner, run_with_threads):
    frames, triangles, local_parameters, view_arguments = make_binding_inputs(20_001)
    single_threaded, multithreaded = (
        run_with_threads(
            thread_count,
            lambda: forward_backward_runner(
                lambda frame_leaf, *parameters: splat.bind_splats(frame_leaf, triangles, *parameters, *view_arguments),
                frames,
                *local_parameters,
            ),
        )
        for thread_count in (1, 3)
    )
    assert all(map(torch.equal, single_threaded, multithreaded, strict=True))


@pytest.mark.parametrize("index", [-1, 30])
def test_out_of_range_indices_raise_index_error(index):
    frames, triangles, local_parameters, view_arguments = make_binding_inputs(5)
    triangles[2] = index
    with pytest.raises(IndexError):
        splat.bind_splats(frames, triangles, *local_parameters, *view_arguments)
    with pytest.raises(IndexError):
        splat.compute_triangle_frames(torch.randn(30, 3), torch.tensor([[0, 1, index]]))
