import pytest
import roma
import torch

from gswap_core.geometry.cameras import Cameras


@pytest.fixture(scope="session")
def scene_factory():
    """Return a factory of random Gaussians and a rotated camera with an off-center principal point.

    The Gaussians include some behind the camera, outside the frustum, fully opaque and fully transparent.
    """

    def make_scene(seed, gaussian_count=300, width=70, height=45, channel_count=3):
        torch.manual_seed(seed)
        camera_from_world = roma.Rigid(roma.random_rotmat(), torch.randn(3)).to_homogeneous()
        camera = Cameras.from_intrinsics(
            camera_from_world, 0.9 * max(width, height), width, height, (0.45 * width, 0.6 * height)
        )
        camera_space_means = torch.randn(gaussian_count, 3) * torch.tensor([0.8, 0.6, 0.8]) + torch.tensor([0, 0, 2.0])
        camera_space_means[camera_space_means[:, 2].abs() < 0.3, 2] = -1
        means = (camera_space_means - camera_from_world[:3, 3]) @ camera_from_world[:3, :3]
        scales = 0.06 * (0.8 * torch.randn(gaussian_count, 3)).exp()
        opacities = (1.2 * torch.rand(gaussian_count) - 0.1).clamp(0, 1)
        quats, colors = 2 * torch.randn(gaussian_count, 4), torch.rand(gaussian_count, channel_count)
        return (means, quats, scales, opacities, colors), camera

    return make_scene


@pytest.fixture(scope="session")
def forward_backward_runner():
    """Return a runner that lists a function's outputs, then its input gradients for seeded random output weights."""

    def run_forward_backward(function, *inputs):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        outputs = function(*leaves)
        outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
        generator = torch.Generator().manual_seed(0)
        sum((output * torch.randn(output.shape, generator=generator)).sum() for output in outputs).backward()
        return [output.detach() for output in outputs] + [leaf.grad for leaf in leaves]

    return run_forward_backward


@pytest.fixture(scope="session")
def assert_tensors_close():
    """Return a function that asserts that each tensor's relative L2 error is within `tolerance`."""

    def assert_relative_error(actual_tensors, expected_tensors, tolerance=1e-4):
        for index, (actual, expected) in enumerate(zip(actual_tensors, expected_tensors, strict=True)):
            assert actual.shape == expected.shape
            error = (actual - expected).norm()
            assert error <= tolerance * expected.norm() + 1e-7, f"tensor {index} exceeds tolerance {tolerance}"

    return assert_relative_error
