"""The GPU self-test: a few small training steps through every kernel, compared with the CPU back end."""

from __future__ import annotations

from types import ModuleType

import torch
from torch import Tensor

from gswap_core.geometry.cameras import Cameras
from gswap_core.splat import cpu
from gswap_core.splat.constants import SSIM_WEIGHT
from gswap_core.utils.tensors import capture_cuda_graph, create_adam, step_optimizer, to_device

# One step each for CUDA graph warm-up, capture and replay.
_STEP_COUNT = 3
_GAUSSIAN_COUNT, _IMAGE_SIZE, _RELATIVE_TOLERANCE = 24, 8, 0.02


def verify_backend(backend: ModuleType, device: torch.device) -> None:
    """Verify that training with `backend` on `device` matches training on the CPU.

    Raise `ArithmeticError` if the parameter updates differ. Compilation and CUDA graph capture errors propagate.
    """
    actual, expected = _compute_parameter_updates(backend, device), _compute_parameter_updates(cpu, torch.device("cpu"))
    if not all((a - b).norm() <= _RELATIVE_TOLERANCE * b.norm() for a, b in zip(actual, expected, strict=True)):
        raise ArithmeticError(f"the parameter updates differ from the CPU's by more than {_RELATIVE_TOLERANCE:.0%}")


def _compute_parameter_updates(backend: ModuleType, device: torch.device) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    initial_parameters = [
        torch.randn(_GAUSSIAN_COUNT, *shape, generator=generator) / 2 for shape in ((3,), (4,), (3,), (), (4, 3))
    ]
    parameters = [tensor.to(device, copy=True).requires_grad_() for tensor in initial_parameters]
    # With this large `eps`, the size of an Adam update depends on the gradient's magnitude.
    optimizer = create_adam(parameters, eps=1.0)
    frames, triangles = torch.tensor([[0, 0, 2, 1, 0, 0, 0, 0.3]]), torch.zeros(_GAUSSIAN_COUNT, dtype=torch.int64)
    constant_inputs = (
        frames,
        triangles,
        torch.eye(3, 4),
        torch.ones(_GAUSSIAN_COUNT),
        torch.ones(_IMAGE_SIZE, _IMAGE_SIZE),
        torch.ones(len(parameters)),
    )
    frames, triangles, head_from_world, limits, weights, learning_rates = to_device(constant_inputs, device)

    def train_step(camera: Cameras, target: Tensor) -> Tensor:
        splats = backend.Bind.apply(frames, triangles, *parameters, camera.position, head_from_world)
        rendered = backend.Rasterize.apply(camera, None, *splats)
        loss = backend.PhotometricLoss.apply(rendered, target, target[0, 0, :3], weights, SSIM_WEIGHT)
        penalty = backend.BindingPenalty.apply(parameters[0], parameters[2], limits, limits)
        step_optimizer(optimizer, loss + penalty, learning_rates)
        return loss.detach()

    run_captured_step = capture_cuda_graph(train_step, device)
    camera = Cameras.from_intrinsics(torch.eye(4), _IMAGE_SIZE, _IMAGE_SIZE, _IMAGE_SIZE)
    for _ in range(_STEP_COUNT):
        run_captured_step(camera, torch.rand(_IMAGE_SIZE, _IMAGE_SIZE, 4, generator=generator))
    return [final.detach().cpu() - initial for initial, final in zip(initial_parameters, parameters, strict=True)]
