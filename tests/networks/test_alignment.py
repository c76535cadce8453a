import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gswap_core.networks.alignment import ARCFACE_TEMPLATE, DLIB_TEMPLATE, FACENET_TEMPLATE, extract_chips


def make_similarity_transform(scale, angle, x, y):
    cosine, sine = scale * np.cos(angle), scale * np.sin(angle)
    return torch.tensor([[cosine, -sine, x], [sine, cosine, y]])


@pytest.mark.parametrize("template", [ARCFACE_TEMPLATE, FACENET_TEMPLATE, DLIB_TEMPLATE])
@given(st.floats(0.2, 20), st.floats(-3, 3), st.floats(-2000, 2000), st.floats(-2000, 2000))
def test_alignment_inverts_similarity_transform(template, scale, angle, x, y):
    chip_points = torch.zeros(478, 2, dtype=torch.float64)
    chip_points[torch.tensor(template.landmark_pairs)] = torch.tensor(template.points * 100)[:, None]
    image_from_chip = make_similarity_transform(scale, angle, x, y)
    image_points = chip_points @ image_from_chip[:, :2].T + image_from_chip[:, 2]
    estimated = template.estimate_alignment(image_points, 100)
    torch.testing.assert_close(image_points @ estimated[:, :2].T + estimated[:, 2], chip_points)


def test_batched_alignment_matches_least_squares_solution():
    landmarks = torch.rand(2, 3, 478, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 500
    estimated = ARCFACE_TEMPLATE.estimate_alignment(landmarks, 112)
    assert estimated.shape == (2, 3, 2, 3)
    points = landmarks[1, 2][torch.tensor(ARCFACE_TEMPLATE.landmark_pairs)].mean(1).numpy()
    equations = [row for x, y in points for row in ([x, -y, 1, 0], [y, x, 0, 1])]
    cosine, sine, x, y = np.linalg.lstsq(equations, ARCFACE_TEMPLATE.points.ravel() * 112, rcond=None)[0]
    np.testing.assert_allclose(estimated[1, 2], [[cosine, -sine, x], [sine, cosine, y]])


def test_chips_match_opencv_including_zero_border():
    image = cv2.resize(np.random.default_rng(0).random((6, 9, 3), np.float32), (90, 60))
    chip_from_image = make_similarity_transform(0.8, 0.4, 3.0, -9.0)
    chip = extract_chips(torch.tensor(image).permute(2, 0, 1)[None], chip_from_image[None], 56)[0].permute(1, 2, 0)
    opencv_transform = chip_from_image.numpy().copy()
    opencv_transform[:, 2] += opencv_transform[:, :2].sum(1) / 2 - 0.5
    expected = cv2.warpAffine(image, opencv_transform, (56, 56))
    assert (expected == 0).any()
    # OpenCV quantizes sample coordinates to 1/32 pixel, which `atol` allows for.
    np.testing.assert_allclose(chip, expected, atol=0.02)


def test_chip_gradients_match_finite_differences():
    images = torch.rand(1, 3, 6, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    inputs = images.requires_grad_(), make_similarity_transform(0.9, 0.3, 0.2, -0.7)[None].requires_grad_()
    assert torch.autograd.gradcheck(lambda *arguments: extract_chips(*arguments, 4), inputs)
