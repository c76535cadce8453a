import numpy as np
import pytest
import scipy.ndimage
import torch
from hypothesis import given
from hypothesis import strategies as st

from gswap_core.image.filters import (
    _convolve_with_torch,
    apply_gaussian_blur,
    inpaint_normalized,
    make_pixel_grid,
    resize_image,
    sample_image,
)
from gswap_core.image.kernels_cpu import convolve_separable


@given(st.integers(1, 150), st.integers(1, 150), st.floats(0.1, 200))
def test_blur_matches_border_normalized_scipy_filter(height, width, sigma):
    image = np.random.default_rng(0).random((height, width, 2))
    image[: height // 2, : width // 3] += 1

    def apply_scipy_filter(values):
        return scipy.ndimage.gaussian_filter(values, sigma, mode="constant", radius=int(3 * sigma), axes=(0, 1))

    expected = apply_scipy_filter(image) / apply_scipy_filter(np.ones_like(image))
    error = apply_gaussian_blur(torch.from_numpy(image), sigma).numpy() - expected
    assert np.abs(error).max() < (1e-6 if sigma < 12 else 0.025)


@pytest.mark.parametrize("sigma", [1.5, 11, 12, 30])
def test_blur_support_is_within_three_sigmas(sigma):
    for center in range(100, 106):
        image = torch.zeros(221, 221, 1)
        image[center, center] = 1
        assert (apply_gaussian_blur(image, sigma)[..., 0].nonzero() - center).abs().max() <= 3 * sigma


@pytest.mark.parametrize("sigma", [2, 13])
def test_blur_is_differentiable(sigma):
    image = torch.rand(41, 35, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: apply_gaussian_blur(x, sigma), image, fast_mode=True)


@pytest.mark.parametrize("sigma", [2, 13])
def test_blur_preserves_input_device(sigma):
    assert apply_gaussian_blur(torch.empty(64, 48, 3, device="meta"), sigma).is_meta


@pytest.mark.parametrize("shape", [(40, 48), (40, 48, 1), (40, 48, 3)])
def test_opencv_blur_matches_scipy_filter_with_reflected_borders(shape):
    image = np.random.default_rng(0).random(shape, np.float32)
    expected = scipy.ndimage.gaussian_filter(image, 2, mode="mirror", axes=(0, 1))
    np.testing.assert_allclose(apply_gaussian_blur(image, 2, backend="opencv"), expected, atol=1e-5)


def test_wide_opencv_blur_approximates_scipy_filter_away_from_borders():
    image = np.zeros((128, 128), np.float32)
    image[45:70, 50:83] = 1
    # Downsampling causes an error of 0.026. A sigma that differs by 1 would cause at least 0.05.
    expected = scipy.ndimage.gaussian_filter(image, 8)
    np.testing.assert_allclose(apply_gaussian_blur(image, 8, backend="opencv"), expected, atol=0.03)


def test_opencv_sampling_matches_torch_inside_and_outside_image():
    # The coordinates are multiples of 1/32 pixel, to which OpenCV may round them.
    image, pixels = torch.rand(5, 7, 3), torch.randint(-64, 320, (9, 11, 2)) / 32
    actual = sample_image(image.numpy(), pixels.numpy(), backend="opencv")
    np.testing.assert_allclose(actual, sample_image(image, pixels), atol=1e-5)


def test_sampling_at_pixel_centers_returns_input_image():
    image = torch.rand(5, 7, 3)
    torch.testing.assert_close(sample_image(image, make_pixel_grid(5, 7)), image)


@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 60), st.integers(0, 60))
def test_upsampling_matches_torch_interpolate(height, width, extra_row_count, extra_column_count):
    image, size = torch.rand(height, width, 3), (height + extra_row_count, width + extra_column_count)
    expected = torch.nn.functional.interpolate(image.permute(2, 0, 1)[None], size, mode="bilinear")
    torch.testing.assert_close(resize_image(image, *size), expected[0].permute(1, 2, 0), atol=1e-4, rtol=0)


def test_torch_convolution_matches_cpu_kernel():
    image, kernel = torch.rand(20, 31, 3), torch.tensor([1.0, 2, 5, 2, 1])
    torch.testing.assert_close(
        _convolve_with_torch(kernel, image), torch.from_numpy(convolve_separable(kernel.numpy(), image.numpy()))
    )


@given(st.integers(12, 90), st.integers(12, 90), st.floats(0.5, 20))
def test_inpainting_ignores_zero_confidence_pixels(height, width, sigma):
    confidence = torch.zeros(height, width, 1)
    confidence[2:6, 3:9] = 1
    torch.testing.assert_close(
        inpaint_normalized(torch.where(confidence > 0, 0.25, 9.0), confidence, sigma), torch.full_like(confidence, 0.25)
    )
