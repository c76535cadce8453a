"""Tests of the compositing filters and kernels against reference results from torch and OpenCV."""

import cv2
import numpy as np
import pytest
import torch

from gswap_core.composite import camera_effects
from gswap_core.composite.eyes import _compute_polygon_signed_distance
from gswap_core.composite.warped_plate import WarpedPlate
from gswap_core.geometry.mesh_rasterizer import rasterize_mesh
from gswap_core.image import filters, planar
from gswap_core.image.roi import Roi
from gswap_core.plate import Frame
from gswap_core.plate.geometry import Geometry
from gswap_core.plate.raster import RgbRaster


def generate_noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def test_warp_matches_opencv_bicubic_including_frame_borders():
    frame, roi = Frame(0, RgbRaster(generate_noise(40, 50, 3)), Geometry(50, 40)), Roi.from_size(0, 5, 44, 35)
    # OpenCV quantizes sample coordinates to 1/32 pixel.
    displacement = np.rint(32 * (12 * generate_noise(2, 35, 44) - 6)) / 32
    x, y = planar.compute_cell_centers(roi, 35, 44) + displacement - 0.5
    expected = cv2.remap(frame.read_region(0, 0, 50, 40), x, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    warped_plate, mask = (
        WarpedPlate(frame, roi, displacement, Roi.from_size(20, 20, 5, 5)),
        generate_noise(35, 44) < 0.5,
    )
    np.testing.assert_allclose(warped_plate.warp_region(roi, mask), expected * mask[..., None], atol=1e-5)
    np.testing.assert_allclose(warped_plate.warp_region(Roi.from_size(3, 9, 7, 6)), expected[4:10, 3:10], atol=1e-5)


def test_sharpening_matches_alpha_normalized_unsharp_mask():
    face = torch.from_numpy(generate_noise(13, 11, 4))
    (color, alpha), (blurred_color, blurred_alpha) = (
        image.split([3, 1], 2) for image in (face, filters.apply_gaussian_blur(face, 1.5))
    )
    expected = (color + 0.7 * (color - blurred_color * alpha / blurred_alpha)).maximum(0.6 * color)
    np.testing.assert_allclose(
        camera_effects.adjust_sharpness(face.numpy(), -0.7, 1.5), torch.cat([expected, alpha], 2), atol=1e-5
    )


def test_grain_outside_skin_matches_skin_level_and_depends_on_seed():
    plate = 0.3 + 0.02 * generate_noise(600, 64, 3)
    plate[:, 32:] = generate_noise(600, 32, 3)
    skin_mask, grain_images = np.broadcast_to(np.arange(64) < 24, (600, 64)), []
    for seed in (1, 1, 2):
        face = np.tile(np.float32([0.3, 0.3, 0.3, 1]), (600, 64, 1))
        camera_effects.add_grain(face, plate, skin_mask, seed)
        grain_images.append(face[..., 1] - 0.3)
    assert np.array_equal(grain_images[0], grain_images[1])
    assert abs(np.corrcoef(grain_images[0][:, 40:].ravel(), grain_images[2][:, 40:].ravel())[0, 1]) < 0.05
    assert grain_images[0][:, 40:].std() == pytest.approx(grain_images[0][:, :24].std(), rel=0.3)


def test_polygon_signed_distance_matches_opencv():
    polygon, points = np.float32([[1, 1], [8, 1], [5, 4], [9, 8], [2, 7]]), 10 * generate_noise(200, 2)
    expected = [cv2.pointPolygonTest(polygon, point, True) for point in points.tolist()]
    np.testing.assert_allclose(_compute_polygon_signed_distance(polygon, *points.T), expected, atol=1e-5)


def test_planar_attribute_interpolation_matches_scattered_values(step_outputs):
    head, track = step_outputs.head, step_outputs.track
    vertices = head.pose_vertices(track.neutral_vertices, track.performance[[0]])[0]
    fragments = rasterize_mesh(vertices, head.faces, track.camera)
    actual = planar.to_interleaved(fragments.interpolate_attributes(head.faces, vertices))
    expected = fragments.scatter_to_image(fragments.surface_points.interpolate_attributes(head.faces, vertices))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
