import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.metrics import structural_similarity

from gswap_core import splat
from gswap_core.image.color import srgb_to_linear
from gswap_core.splat import reference

SEEDS = st.integers(0, 10**6)


def make_loss_inputs(height, width):
    """Return a random rendered image and a tuple of random target, background and weights."""
    rendered, target = torch.rand(2, height, width, 4) ** 3
    return rendered, (target, torch.rand(3), torch.rand(height, width))


@settings(max_examples=30)
@given(SEEDS, st.integers(1, 70), st.integers(1, 70), st.sampled_from([0, 0.2, 1]))
def test_photometric_loss_and_gradient_match_reference(
    forward_backward_runner, assert_tensors_close, seed, height, width, ssim_weight
):
    torch.manual_seed(seed)
    rendered, constant_inputs = make_loss_inputs(height, width)
    actual = forward_backward_runner(lambda x: splat.photometric_loss(x, *constant_inputs, ssim_weight), rendered)
    expected = forward_backward_runner(lambda x: reference.photometric_loss(x, *constant_inputs, ssim_weight), rendered)
    assert_tensors_close(actual, expected)


@settings(max_examples=20)
@given(SEEDS, st.sampled_from([0, 0.2]))
def test_sparse_float16_target_matches_reference(forward_backward_runner, assert_tensors_close, seed, ssim_weight):
    torch.manual_seed(seed)
    rendered, (target, background, weights) = make_loss_inputs(70, 93)
    sparse_masks = torch.nn.functional.max_pool2d((torch.rand(2, 70, 93) < 0.0006).float(), 7, 1, 3)[..., None]
    rendered = (rendered + 0.1) * sparse_masks[0]
    target = ((target + 0.1) * sparse_masks[1]).half()
    weights = weights.half()
    actual = forward_backward_runner(
        lambda x: splat.photometric_loss(x, target, background, weights, ssim_weight), rendered
    )
    float64_inputs = target.double(), background.double(), weights.double(), ssim_weight
    expected = forward_backward_runner(lambda x: reference.photometric_loss(x.double(), *float64_inputs), rendered)
    assert_tensors_close(actual, expected, tolerance=1e-3)


def test_ssim_matches_scikit_image():
    torch.manual_seed(0)
    image_a = torch.rand(60, 50, 3)
    image_b = (image_a + 0.2 * torch.randn(60, 50, 3)).clamp(0, 1)
    expected = structural_similarity(
        image_a.numpy(),
        image_b.numpy(),
        channel_axis=2,
        data_range=1,
        gaussian_weights=True,
        use_sample_covariance=False,
    )
    # scikit-image excludes the pixels whose windows cross the image border.
    weights = torch.nn.functional.pad(torch.ones(50, 40), (5, 5, 5, 5))
    opaque_images = (torch.nn.functional.pad(srgb_to_linear(image), (0, 1), value=1) for image in (image_a, image_b))
    loss = splat.photometric_loss(*opaque_images, torch.zeros(3), weights / weights.mean(), ssim_weight=1)
    assert 1 - loss.item() == pytest.approx(expected, abs=1e-5)


def test_identical_images_have_zero_loss():
    _, (target, background, weights) = make_loss_inputs(20, 20)
    assert splat.photometric_loss(target, target, background, weights).item() == pytest.approx(0, abs=1e-6)


def test_target_with_requires_grad_receives_gradient():
    rendered, (target, background, weights) = make_loss_inputs(20, 20)
    splat.photometric_loss(rendered, target.requires_grad_(), background, weights).backward()
    assert target.grad.any()


def test_photometric_loss_is_independent_of_thread_count(forward_backward_runner, run_with_threads):
    rendered, constant_inputs = make_loss_inputs(203, 50)
    single_threaded, multithreaded = (
        run_with_threads(
            thread_count,
            lambda: forward_backward_runner(lambda x: splat.photometric_loss(x, *constant_inputs), rendered),
        )
        for thread_count in (1, 3)
    )
    assert all(map(torch.equal, single_threaded, multithreaded, strict=True))


@settings(max_examples=20)
@given(SEEDS, st.integers(0, 100))
def test_binding_penalty_and_gradients_match_reference(
    forward_backward_runner, assert_tensors_close, seed, gaussian_count
):
    torch.manual_seed(seed)
    parameters, limits = torch.randn(2, gaussian_count, 3), 2 * torch.rand(2, gaussian_count)
    actual = forward_backward_runner(lambda *leaves: splat.binding_penalty(*leaves, *limits), *parameters)
    expected = forward_backward_runner(lambda *leaves: reference.binding_penalty(*leaves, *limits), *parameters)
    assert_tensors_close(actual, expected)


def test_binding_penalty_applies_only_above_limits():
    means = torch.tensor([[3.0, 4, 0], [0.5, 0, 0]])
    log_scales = torch.tensor([[0.9, 1.0, 0.1], [0.5, 0.5, 0.5]]).log()
    expected = (0.01 * (5 - 1) + math.hypot(0.3, 0.4)) / 2
    assert splat.binding_penalty(means, log_scales, torch.ones(2)).item() == pytest.approx(expected)
