import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from gswap_core.image import filters, planar

side_lengths = st.integers(1, 60)


def generate_noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def assert_planar_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(planar.to_interleaved(actual), expected, atol=tolerance)


@given(side_lengths, side_lengths, st.floats(0.1, 11))
def test_planar_blur_and_inpainting_match_interleaved_reference(height, width, sigma):
    image = torch.from_numpy(generate_noise(height, width, 3))
    planar_image, confidence = planar.to_planar(image.numpy()), (image[..., :1] > 0.7).float()
    assert_planar_close(planar.blur_planes(planar_image, sigma), filters.apply_gaussian_blur(image, sigma))
    assert_planar_close(
        planar.inpaint_planes(planar_image, confidence.numpy()[..., 0], sigma),
        filters.inpaint_normalized(image, confidence, sigma),
    )


@given(side_lengths, side_lengths)
def test_placed_image_sampling_matches_interleaved_reference(height, width):
    image, coordinates = generate_noise(height, width, 2), 200 * generate_noise(9, 7, 2) - 20
    placed_image = planar.PlacedImage(planar.to_planar(image), 10, 10, 2.5)
    expected = filters.sample_image(torch.from_numpy(image), torch.from_numpy(coordinates - 10) / 2.5)
    assert_planar_close(placed_image.sample_points(planar.to_planar(coordinates)), expected, 1e-4)
