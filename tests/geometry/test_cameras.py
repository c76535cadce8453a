"""Property tests that a batch of cameras matches its single cameras, and that both match OpenCV."""

import cv2
import numpy as np
import pytest
import roma
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gswap_core.geometry.cameras import Cameras

PROJECTION_METHODS = ["project_points", "project_to_pixels"]
# The float32 rounding error is about 1e-3 pixels at these focal lengths. A half-pixel convention error is 0.5.
TOLERANCE_PX = 0.01


@st.composite
def generate_scenes(draw):
    """Draw a batch of T random cameras, and world-space points [T, P, 3] that are 1 to 3 meters in front of each.

    T and P range over 1 to 4, so they can equal each other or a matrix dimension, which hides broadcasting errors
    from shape checks.
    """
    torch.manual_seed(draw(st.integers(0, 10**6)))
    camera_count, point_count = draw(st.integers(1, 4)), draw(st.integers(1, 4))
    dtype = draw(st.sampled_from([torch.float32, torch.float64]))
    transforms = roma.Rigid(roma.random_rotmat(camera_count), torch.randn(camera_count, 3))
    focal_px = 200 + 1800 * torch.rand(camera_count, dtype=dtype)
    principal_point = 480 * torch.rand(camera_count, 2, dtype=dtype)
    camera_points = 2 * torch.rand(camera_count, point_count, 3) + torch.tensor([-1, -1, 1])
    points = (camera_points - transforms.translation[:, None]) @ transforms.linear
    return Cameras(transforms.to_homogeneous(), focal_px, principal_point, 640, 480), points


CROP_ARGUMENTS = st.tuples(
    st.floats(-100, 600), st.floats(-100, 400), st.floats(0.25, 2), st.integers(1, 512), st.integers(1, 512)
)


def split_cameras(cameras):
    """Return the single cameras of a batch, constructed without the batch's own indexing."""
    fields = zip(cameras.camera_from_world, cameras.focal_px.tolist(), cameras.principal_point.tolist(), strict=True)
    return [
        Cameras.from_intrinsics(camera_from_world, focal_px, cameras.width, cameras.height, tuple(principal_point))
        for camera_from_world, focal_px, principal_point in fields
    ]


def project_with_opencv(camera, points):
    """Return the pixel coordinates [P, 2] of `points` [P, 3] from `cv2.projectPoints`, in float64."""
    focal_px, (center_x, center_y) = float(camera.focal_px), camera.principal_point.tolist()
    camera_matrix = np.array([[focal_px, 0, center_x], [0, focal_px, center_y], [0, 0, 1]])
    extrinsics = camera.camera_from_world.double()
    # cv2.Rodrigues is imprecise for angles near 180 degrees.
    rotation_vector = roma.rotmat_to_rotvec(extrinsics[:3, :3]).numpy()
    translation = extrinsics[:3, 3].numpy()
    pixels, _ = cv2.projectPoints(points.double().numpy(), rotation_vector, translation, camera_matrix, None)
    return torch.from_numpy(pixels[:, 0])


def assert_pixels_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=TOLERANCE_PX, rtol=0, check_dtype=False)


@pytest.mark.parametrize("property_name", ["position", "intrinsics", "pixel_from_world"])
@settings(max_examples=30)
@given(generate_scenes())
def test_batch_property_matches_single_cameras(property_name, scene):
    cameras, _ = scene
    expected = torch.stack([getattr(camera, property_name) for camera in split_cameras(cameras)])
    torch.testing.assert_close(getattr(cameras, property_name), expected, atol=1e-6 * expected.abs().max(), rtol=0)


@pytest.mark.parametrize("method_name", PROJECTION_METHODS)
@settings(max_examples=50)
@given(generate_scenes())
def test_batch_projection_matches_single_cameras_and_opencv(method_name, scene):
    cameras, points = scene
    batch_result = getattr(cameras, method_name)(points)
    for camera, camera_points, actual in zip(split_cameras(cameras), points, batch_result, strict=True):
        assert_pixels_close(actual, getattr(camera, method_name)(camera_points))
        assert_pixels_close(actual[:, :2], project_with_opencv(camera, camera_points))


@settings(max_examples=30)
@given(generate_scenes())
def test_projected_depth_is_distance_from_position_along_optical_axis(scene):
    cameras, points = scene
    optical_axes = cameras.camera_from_world[:, None, 2, :3]
    expected = ((points - cameras.position[:, None]) * optical_axes).sum(2)
    torch.testing.assert_close(cameras.project_points(points)[..., 2], expected)


@settings(max_examples=30)
@given(generate_scenes())
def test_position_and_intrinsics_match_opencv_decomposition(scene):
    cameras, _ = scene
    for index, matrix in enumerate(cameras.pixel_from_world.double().numpy()):
        intrinsics, _, homogeneous_position, *_ = cv2.decomposeProjectionMatrix(matrix)
        position = homogeneous_position[:3, 0] / homogeneous_position[3, 0]
        np.testing.assert_allclose(cameras.position[index], position, atol=1e-4)
        np.testing.assert_allclose(cameras.intrinsics[index], intrinsics, atol=TOLERANCE_PX)


@settings(max_examples=50)
@given(generate_scenes(), CROP_ARGUMENTS)
def test_cropped_batch_matches_cropped_single_cameras_and_opencv(scene, crop_arguments):
    (cameras, points), (left, top, scale, width, height) = scene, crop_arguments
    cropped_cameras = cameras.crop_viewport(*crop_arguments)
    assert (cropped_cameras.width, cropped_cameras.height) == (width, height)
    batch_pixels = cropped_cameras.project_points(points)[..., :2]
    for index, camera in enumerate(split_cameras(cameras)):
        torch.testing.assert_close(vars(cropped_cameras[index]), vars(camera.crop_viewport(*crop_arguments)))
        expected = (project_with_opencv(camera, points[index]) - torch.tensor([left, top])) * scale
        assert_pixels_close(batch_pixels[index], expected)
