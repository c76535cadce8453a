import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gswap_core import splat
from gswap_core.geometry.cameras import Cameras
from gswap_core.splat import reference

IDENTITY_CAMERA = Cameras.from_intrinsics(torch.eye(4), 100.0, 33, 25, (16.5, 12.5))


def make_isotropic_splats(depths, opacities, colors, radius=0.05):
    gaussian_count = len(depths)
    means = torch.nn.functional.pad(torch.tensor(depths)[:, None], (2, 0))
    return (
        means,
        torch.ones(gaussian_count, 4),
        torch.full((gaussian_count, 3), radius),
        torch.tensor(opacities),
        torch.tensor(colors),
    )


def make_render_function(module, camera):
    return lambda *splats: module.rasterize_splats(*splats[:5], camera, *splats[5:])


def run_kernel_and_reference(run_forward_backward, splats, camera):
    inputs = *splats, torch.zeros(len(splats[0]), 2)
    float64_camera = replace(camera, camera_from_world=camera.camera_from_world.double())
    float64_inputs = (tensor.double() for tensor in inputs)
    actual = run_forward_backward(make_render_function(splat, camera), *inputs)
    return actual, run_forward_backward(make_render_function(reference, float64_camera), *float64_inputs)


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(1, 400), st.integers(1, 100), st.integers(1, 100))
def test_image_and_gradients_match_reference(
    scene_factory, forward_backward_runner, assert_tensors_close, seed, gaussian_count, width, height
):
    assert_tensors_close(
        *run_kernel_and_reference(forward_backward_runner, *scene_factory(seed, gaussian_count, width, height)),
        tolerance=2e-3,
    )


@pytest.mark.parametrize("channel_count", [1, 8])
def test_min_and_max_channel_counts_match_reference(
    scene_factory, forward_backward_runner, assert_tensors_close, channel_count
):
    assert_tensors_close(
        *run_kernel_and_reference(forward_backward_runner, *scene_factory(0, channel_count=channel_count)),
        tolerance=2e-3,
    )


def test_saturated_pixels_match_reference(scene_factory, forward_backward_runner, assert_tensors_close):
    actual, expected = run_kernel_and_reference(
        forward_backward_runner, *scene_factory(1, gaussian_count=5000, width=40, height=36)
    )
    assert (actual[0][..., 3] > 0.999).float().mean() > 0.5
    assert_tensors_close(actual, expected, tolerance=2e-3)


def test_single_gaussian_alpha_matches_analytic_profile():
    alpha = splat.rasterize_splats(*make_isotropic_splats([2.0], [0.8], [[1.0, 1.0, 1.0]]), IDENTITY_CAMERA)[12, :, 3]
    variance = (100 * 0.05 / 2) ** 2 + 0.3
    expected = torch.tensor([0.8 * math.exp(-((x - 16) ** 2) / (2 * variance)) for x in range(33)])
    torch.testing.assert_close(alpha, expected * (expected >= 1 / 255))


def test_gaussians_blend_in_depth_order_with_ties_by_index():
    red_green_colors = [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]
    for depths, expected in (([3.0, 2.0], [0.25, 0.5, 0, 0.75]), ([2.0, 2.0], [0.5, 0.25, 0, 0.75])):
        image = splat.rasterize_splats(*make_isotropic_splats(depths, [0.5, 0.5], red_green_colors), IDENTITY_CAMERA)
        assert image[12, 16].tolist() == pytest.approx(expected, abs=1e-5)


def test_rasterizer_is_independent_of_thread_count(scene_factory, forward_backward_runner, run_with_threads):
    splats, camera = scene_factory(2, gaussian_count=20_000, width=300, height=260)
    single_threaded, multithreaded = (
        run_with_threads(thread_count, lambda: forward_backward_runner(make_render_function(splat, camera), *splats))
        for thread_count in (1, 3)
    )
    assert all(map(torch.equal, single_threaded, multithreaded, strict=True))


@pytest.mark.parametrize("gaussian_count", [0, 3])
def test_empty_frustum_gives_zero_image_and_gradients(forward_backward_runner, gaussian_count):
    splats = [
        tensor[:gaussian_count] for tensor in make_isotropic_splats([-1.0, 0.0, 0.005], [0.9] * 3, [[1.0] * 3] * 3)
    ]
    assert not any(
        result.any() for result in forward_backward_runner(make_render_function(splat, IDENTITY_CAMERA), *splats)
    )


@pytest.mark.parametrize("input_index", range(4), ids=["means", "quats", "scales", "opacities"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_non_finite_gaussians_do_not_affect_finite_gaussians(
    scene_factory, forward_backward_runner, input_index, value
):
    splats, camera = scene_factory(3)
    splats[input_index][:20] = value
    image, *gradients = forward_backward_runner(make_render_function(splat, camera), *splats)
    expected_image, *expected_gradients = forward_backward_runner(
        make_render_function(splat, camera), *(tensor[20:] for tensor in splats)
    )
    assert torch.equal(image, expected_image)
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert torch.equal(actual[20:], expected) and not actual[:20].any()


def test_extreme_scales_stay_within_float32_error_bound(scene_factory, forward_backward_runner):
    (means, quats, scales, opacities, colors), camera = scene_factory(4, gaussian_count=60)
    scales[:40] = torch.tensor([1.0, 1e-6, 0])
    scales[40:] = 30
    splats = means, quats, scales, 0.3 * opacities, colors
    float32_results = forward_backward_runner(make_render_function(reference, camera), *splats, torch.zeros(60, 2))
    for actual, float64_result, float32_result in zip(
        *run_kernel_and_reference(forward_backward_runner, splats, camera), float32_results, strict=True
    ):
        float32_error = (float32_result - float64_result).norm()
        assert (actual - float64_result).norm() <= 3 * float32_error + 1e-4 * float64_result.norm()


def test_non_contiguous_inputs_match_contiguous_inputs(scene_factory):
    splats, camera = scene_factory(5)
    views = [torch.stack([tensor, tensor], -1)[..., 0] for tensor in splats]
    assert torch.equal(splat.rasterize_splats(*views, camera), splat.rasterize_splats(*splats, camera))


def test_backward_raises_after_in_place_input_modification(scene_factory):
    (means, *other_inputs), camera = scene_factory(6)
    image = splat.rasterize_splats(means.requires_grad_(), *other_inputs, camera)
    other_inputs[1] *= 2
    with pytest.raises(RuntimeError, match="inplace"):
        image.sum().backward()


def test_rasterizer_rejects_invalid_shapes_with_descriptive_errors(scene_factory):
    (means, quats, scales, opacities, colors), camera = scene_factory(7)
    with pytest.raises(ValueError, match="scales has shape"):
        splat.rasterize_splats(means, quats, scales[1:], opacities, colors, camera)
    with pytest.raises(ValueError, match="9 channels"):
        splat.rasterize_splats(means, quats, scales, opacities, colors.repeat(1, 3), camera)
    with pytest.raises(ValueError, match="0 x 45"):
        splat.rasterize_splats(means, quats, scales, opacities, colors, replace(camera, width=0))
