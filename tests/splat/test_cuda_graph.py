import pytest
import torch

from gswap_core import splat
from gswap_core.utils.tensors import capture_cuda_graph, create_adam, step_optimizer, to_device

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def test_captured_training_steps_match_eager_adam(scene_factory):
    """Verify that captured steps match `torch.optim.Adam` while the camera and the image size change.

    On CUDA, each camera is copied to a graph's static inputs, and each image size has a separate graph.
    """
    (*geometry, colors), camera = scene_factory(0)
    cameras = [camera.crop_viewport(step, 0, 1, 30 + step % 2, 40) for step in range(8)]
    learning_rates = torch.linspace(0.1, 0.01, 8)

    expected = colors.clone().requires_grad_()
    reference_optimizer = torch.optim.Adam([expected], eps=1e-3)
    for step_camera, learning_rate in zip(cameras, learning_rates.tolist(), strict=True):
        reference_optimizer.param_groups[0]["lr"] = learning_rate
        loss = splat.rasterize_splats(*geometry, expected, step_camera).square().sum()
        loss.backward()
        reference_optimizer.step()
        reference_optimizer.zero_grad()

    geometry, trained_colors = to_device(tuple(geometry), DEVICE), colors.to(DEVICE).requires_grad_()
    optimizer = create_adam([trained_colors], eps=1e-3)

    def train_step(step_camera, learning_rate):
        loss = splat.rasterize_splats(*geometry, trained_colors, step_camera).square().sum()
        step_optimizer(optimizer, loss, learning_rate)
        return loss.detach()

    run_captured_step = capture_cuda_graph(train_step, DEVICE)
    losses = [
        float(run_captured_step(step_camera, learning_rate[None]))
        for step_camera, learning_rate in zip(cameras, learning_rates, strict=True)
    ]
    assert losses[-1] == pytest.approx(loss.item(), rel=1e-3)
    assert (trained_colors.cpu() - expected).norm() < 0.01 * (trained_colors.cpu() - scene_factory(0)[0][4]).norm()
