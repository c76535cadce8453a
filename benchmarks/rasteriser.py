"""Benchmark of the CPU kernels' forward and backward passes against the reference: python benchmarks/rasteriser.py"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

# Imported first, because it sets the OpenMP wait policy before torch loads OpenMP.
import gswap_core  # noqa: F401  # isort: skip

import torch
import tyro
from torch import Tensor
from torch.nn import functional

from gswap_core import splat
from gswap_core.geometry.cameras import Cameras
from gswap_core.splat import Splats, reference

HEAD_RADII = (0.08, 0.11, 0.095)
HEAD_AREA = 0.113
TRIANGLE_COUNT = 9000


def make_ellipsoid_scene(gaussian_count: int, image_size: int = 512) -> tuple[Splats, Cameras]:
    """Return flat Gaussians in random order on an ellipsoid, and a camera in which it spans 80% of the image height.

    Their scale equals their mean spacing, so the number that overlap a pixel is nearly independent of `gaussian_count`.
    """
    torch.manual_seed(0)
    directions, radii = functional.normalize(torch.randn(gaussian_count, 3)), torch.tensor(HEAD_RADII)
    means = directions * radii + 0.001 * torch.randn(gaussian_count, 3)
    x, y, z = functional.normalize(directions / radii).unbind(-1)
    quats = functional.normalize(torch.stack([1 + z, -y, x, torch.zeros(gaussian_count)], -1))
    scales = (
        math.sqrt(HEAD_AREA / gaussian_count) * torch.tensor([1, 1, 0.2]) * (0.3 * torch.randn(gaussian_count, 3)).exp()
    )
    splats = Splats(
        means, quats, scales, torch.empty(gaussian_count).uniform_(0.3, 0.99), torch.rand(gaussian_count, 3)
    )
    camera_from_world = torch.eye(4)
    camera_from_world[2, 3] = 0.6
    return splats, Cameras.from_intrinsics(camera_from_world, 2.15 * image_size, image_size, image_size)


def make_forward_backward_call(function: Callable[..., Any], parameters: Sequence[Tensor]) -> Callable[[], object]:
    """Return a callable that runs `function(*parameters)` and its backward pass with fixed random output gradients."""
    leaves = [tensor.clone().requires_grad_() for tensor in parameters]
    with torch.no_grad():
        outputs = function(*leaves)
    gradients = [torch.randn(output.shape) for output in (outputs if isinstance(outputs, tuple) else [outputs])]
    return lambda: torch.autograd.grad(function(*leaves), leaves, gradients)


def measure_milliseconds(function: Callable[[], object], thread_count: int) -> float:
    torch.set_num_threads(thread_count)
    start_time = time.perf_counter()
    function()
    return 1000 * (time.perf_counter() - start_time)


def print_timing_row(
    name: str,
    kernel_function: Callable[..., Any],
    reference_function: Callable[..., Any],
    parameters: Sequence[Tensor],
    round_count: int,
) -> None:
    """Time `kernel_function` and `reference_function`, and print one table row.

    Their runs are interleaved and the minimum time is reported, which reduces the effect of system load.
    """
    run_kernel = make_forward_backward_call(kernel_function, parameters)
    run_reference = make_forward_backward_call(reference_function, parameters)
    one_thread_ms = two_thread_ms = reference_ms = math.inf
    for _ in range(round_count):
        reference_ms = min(reference_ms, measure_milliseconds(run_reference, 1))
        for _ in range(20):
            one_thread_ms = min(one_thread_ms, measure_milliseconds(run_kernel, 1))
            two_thread_ms = min(two_thread_ms, measure_milliseconds(run_kernel, 2))
    speedup = reference_ms / one_thread_ms
    print(f"| {name} | {one_thread_ms:.2f} | {two_thread_ms:.2f} | {reference_ms:.1f} | {speedup:.0f} |", flush=True)


def benchmark_binding_and_losses(gaussian_count: int, image_size: int, round_count: int) -> None:
    vertices, faces = torch.randn(TRIANGLE_COUNT // 2, 3), torch.randint(TRIANGLE_COUNT // 2, (TRIANGLE_COUNT, 3))
    frames, triangles = splat.compute_triangle_frames(vertices, faces), torch.randint(TRIANGLE_COUNT, (gaussian_count,))
    local_parameters = [torch.randn(gaussian_count, *shape) for shape in ((3,), (4,), (3,), (), (4, 3))]
    view_arguments, limits = (torch.ones(3), torch.eye(3, 4)), torch.ones(gaussian_count)
    rendered, target = torch.rand(2, image_size, image_size, 4)
    loss_arguments = target, torch.rand(3), torch.ones(image_size, image_size), 0.2
    cases = [
        (
            "compute_triangle_frames",
            f"{TRIANGLE_COUNT:,} triangles",
            [vertices],
            lambda function, vertex_leaf: function(vertex_leaf, faces),
        ),
        (
            "bind_splats",
            f"{gaussian_count:,}",
            [frames, *local_parameters],
            lambda function, frames, *other_inputs: function(frames, triangles, *other_inputs, *view_arguments),
        ),
        (
            "photometric_loss",
            f"{image_size} x {image_size}",
            [rendered],
            lambda function, image: function(image, *loss_arguments),
        ),
        (
            "binding_penalty",
            f"{gaussian_count:,}",
            [local_parameters[0], local_parameters[2]],
            lambda function, *leaves: function(*leaves, limits, limits),
        ),
    ]
    for name, workload, parameters, call_function in cases:
        kernel_function, reference_function = (
            partial(call_function, getattr(module, name)) for module in (splat, reference)
        )
        print_timing_row(f"`{name}`, {workload}", kernel_function, reference_function, parameters, round_count)


def main(counts: tuple[int, ...] = (10_000, 30_000, 100_000), size: int = 512, rounds: int = 2) -> None:
    """Print a Markdown table of timings.

    Args:
        counts: Numbers of Gaussians to rasterize.
        size: Image width and height in pixels.
        rounds: Number of runs of each reference implementation. The kernels run 20 times as often.
    """
    print("| Forward and backward | One thread, ms | Two threads, ms | Reference on one thread, ms | Ratio |")
    print("|---|---|---|---|---|")
    for gaussian_count in counts:
        splats, camera = make_ellipsoid_scene(gaussian_count, size)
        kernel_function, reference_function = (
            partial(module.rasterize_splats, camera=camera) for module in (splat, reference)
        )
        print_timing_row(f"`rasterize_splats`, {gaussian_count:,}", kernel_function, reference_function, splats, rounds)
    benchmark_binding_and_losses(30_000, size, rounds)


if __name__ == "__main__":
    tyro.cli(main)
