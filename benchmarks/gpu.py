"""Comparison of the CUDA and CPU back ends, and GPU benchmarks: python benchmarks/gpu.py

The comparisons require torch, numba, Triton, roma and tyro. With `--shot`, training and rendering also require
scipy, but no video or landmark library. Only the end-to-end swap requires the full installation. Without a GPU,
`--quick` runs on the CPU.
"""

from __future__ import annotations

import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

# Imported first, because it sets the OpenMP wait policy before torch loads OpenMP.
import gswap_core  # noqa: F401  # isort: skip

import numpy as np
import torch
import tyro
from common import TaskTimer, start_markdown_table, write_synthetic_plate
from rasteriser import make_ellipsoid_scene
from torch import Tensor

from gswap_core import progress, splat
from gswap_core.presets import PRESETS, Preset
from gswap_core.utils.serialization import load_record
from gswap_core.utils.tensors import capture_cuda_graph, to_device

KERNEL_TOLERANCE, ENCODER_TOLERANCE = 0.002, 0.001
TRAINING_TASK, IDENTITY_TASK = "Training the avatar", "Refining the identity"
CONSENT, FRAME_COUNT = "benchmark", 250
ResultRow = tuple[str, float, str]


def get_synchronized_time() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def compute_max_relative_error(function: Callable[..., Any], inputs: Sequence[Tensor], device: torch.device) -> float:
    """Return the maximum relative error of `function` on `device` against the CPU, over all outputs and gradients."""

    def run_forward_backward(target_device: torch.device | str) -> list[Tensor]:
        leaves = [tensor.detach().to(target_device).requires_grad_() for tensor in inputs]
        outputs = function(*leaves)
        outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
        generator = torch.Generator().manual_seed(0)
        weights = [torch.rand(output.shape, generator=generator).to(target_device) for output in outputs]
        return [tensor.detach().cpu() for tensor in (*outputs, *torch.autograd.grad(outputs, leaves, weights))]

    pairs = zip(run_forward_backward("cpu"), run_forward_backward(device), strict=True)
    return float(torch.stack([(a - b).norm() / a.norm().clamp(min=1e-12) for a, b in pairs]).max())


def measure_kernel_errors(device: torch.device, gaussian_count: int, image_size: int) -> Iterator[tuple[str, float]]:
    splats, camera = make_ellipsoid_scene(gaussian_count, image_size)
    vertices, faces = torch.randn(3000, 3), torch.randperm(3000).view(-1, 3)
    frames, triangles = splat.compute_triangle_frames(vertices, faces), torch.randint(len(faces), (gaussian_count,))
    local_parameters = [torch.randn(gaussian_count, *shape) for shape in ((3,), (4,), (3,), (), (4, 3))]
    view_arguments, limits = (torch.ones(3), torch.eye(3, 4)), (torch.ones(gaussian_count),) * 2
    rendered, target = torch.rand(2, image_size, image_size, 4)
    loss_arguments = target, torch.rand(3), torch.ones(image_size, image_size)

    def move_to_same_device(reference_tensor: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.to(reference_tensor.device) for tensor in tensors]

    cases: dict[str, tuple[Callable[..., Any], Sequence[Tensor]]] = {
        "rasterize": (lambda *leaves: splat.rasterize_splats(*leaves, camera), splats),
        "triangle_frames": (lambda leaf: splat.compute_triangle_frames(leaf, faces.to(leaf.device)), [vertices]),
        "bind": (
            lambda frame_leaf, *leaves: splat.bind_splats(
                frame_leaf, triangles.to(frame_leaf.device), *leaves, *move_to_same_device(frame_leaf, view_arguments)
            ),
            [frames, *local_parameters],
        ),
        "photometric_loss": (
            lambda leaf: splat.photometric_loss(leaf, *move_to_same_device(leaf, loss_arguments)),
            [rendered],
        ),
        "binding_penalty": (
            lambda means, log_scales: splat.binding_penalty(means, log_scales, *move_to_same_device(means, limits)),
            [local_parameters[0], local_parameters[2]],
        ),
    }
    for name, (function, inputs) in cases.items():
        yield name, compute_max_relative_error(function, inputs, device)


def measure_encoder_errors(device: torch.device) -> Iterator[tuple[str, float]]:
    """Yield each encoder's maximum cosine distance between float32 on the CPU and the dtype used on `device`."""
    from gswap_core.networks.encoders import load_encoders
    from gswap_core.networks.store import find_networks

    model_paths, low_resolution_noise = find_networks(download=False), torch.rand(4, 3, 8, 8)
    for reference_encoder, device_encoder in zip(
        load_encoders(model_paths, "cpu", torch.float32), load_encoders(model_paths, device), strict=True
    ):
        chips = torch.nn.functional.interpolate(low_resolution_noise, reference_encoder.size, mode="bilinear")
        similarities = torch.cosine_similarity(reference_encoder(chips), device_encoder(chips).cpu())
        yield f"{device_encoder.name} in {device_encoder.dtype}", float(1 - similarities.min())


def benchmark_rasterizer(gaussian_counts: Sequence[int], image_size: int, device: torch.device) -> Iterator[ResultRow]:
    """Yield timings of the rasterizer's forward and backward passes, called as in training.

    gsplat is included if it is installed.
    """
    for gaussian_count in gaussian_counts:
        splats, camera = make_ellipsoid_scene(gaussian_count, image_size)
        leaves = [tensor.to(device).requires_grad_() for tensor in splats]
        gradient = torch.randn(image_size, image_size, 4, device=device)
        camera = to_device(camera, device)

        def run_forward_backward(
            rasterize_function: Callable[..., Tensor], *arguments: Any, leaves: Any = leaves, d_image: Tensor = gradient
        ) -> Tensor:
            return torch.autograd.grad(rasterize_function(*leaves, *arguments), leaves, d_image)[0]

        run_rasterizer = partial(run_forward_backward, splat.rasterize_splats, camera)
        implementations = {"CUDA graph": capture_cuda_graph(run_rasterizer, device), "eager": run_rasterizer}
        if find_spec("gsplat") and device.type == "cuda":
            gsplat_arguments = camera.camera_from_world[None], camera.intrinsics[None], image_size
            implementations["gsplat"] = partial(run_forward_backward, _rasterize_with_gsplat, *gsplat_arguments)
            error = float((implementations["gsplat"]() - run_rasterizer()).norm() / run_rasterizer().norm())
            yield f"Relative error of the means' gradient against gsplat, {gaussian_count:,} Gaussians", error, ""
        for name, implementation in implementations.items():
            milliseconds = 1000 * measure_seconds_per_call(implementation, 100)
            yield f"Milliseconds for both passes, {gaussian_count:,} Gaussians: {name}", milliseconds, ""


def _rasterize_with_gsplat(*arguments: Any) -> Tensor:
    import gsplat

    return torch.cat(gsplat.rasterization(*arguments, arguments[-1], packed=False)[:2], -1)[0]


def measure_seconds_per_call(function: Callable[[], object], repeat_count: int) -> float:
    """Return the seconds per call of `function`, as the median of three rounds of `repeat_count` calls.

    An initial warm-up round, which compiles kernels and captures CUDA graphs, is excluded.
    """
    round_seconds = []
    for _ in range(4):
        start_time = get_synchronized_time()
        for _ in range(repeat_count):
            function()
        round_seconds.append((get_synchronized_time() - start_time) / repeat_count)
    return median(round_seconds[1:])


def benchmark_avatar(shot_directory: Path, preset: Preset, device: torch.device) -> Iterator[ResultRow]:
    from gswap_core.avatar.drawing import PosedMeshCache, draw
    from gswap_core.avatar.reconstruct import reconstruct
    from gswap_core.head.model import HeadModel
    from gswap_core.render.head import render_head
    from gswap_core.track.tracks import HeadCrops, HeadTrack, LandmarkTrack

    head = load_record(shot_directory / "head.npz", HeadModel)
    track = load_record(shot_directory / "track.npz", HeadTrack)
    head_crops = HeadCrops(
        load_record(shot_directory / "sightings.npz", LandmarkTrack),
        np.load(shot_directory / "crops.npy", mmap_mode="r"),
    )
    # These steps are too few to trigger densification, which synchronizes with the host.
    short_settings = replace(preset.avatar, steps=9, frames=4)
    yield from count_host_synchronizations(
        lambda: reconstruct(head, head_crops, track, short_settings, device=device), TRAINING_TASK, device
    )
    with progress.listening(timer := TaskTimer(get_synchronized_time)):
        avatar = reconstruct(head, head_crops, track, preset.avatar, device=device)
    steps_per_second = preset.avatar.steps / timer.seconds[TRAINING_TASK]
    yield f"Training images per second at {head_crops.size} x {head_crops.size}", steps_per_second, "1,300"

    shaped_head, gaussians = avatar.rig(head), avatar.gaussians.to(device)

    def render_all_frames(render_frame: Callable[..., Tensor]) -> None:
        meshes = PosedMeshCache(shaped_head, track.performance, device)
        for frame_index in range(len(head_crops)):
            render_frame(gaussians, meshes[frame_index], head_crops.get_crop_camera(track.camera, frame_index, 512))

    for name, render_frame, target in (
        ("posed and rasterized", draw, "800"),
        ("supersampled and copied to the host", render_head, ""),
    ):
        seconds = measure_seconds_per_call(partial(render_all_frames, render_frame), 1)
        yield f"Frames per second, {name}", len(head_crops) / seconds, target


def count_host_synchronizations(function: Callable[[], object], task: str, device: torch.device) -> Iterator[ResultRow]:
    """Run `function`, and yield the number of torch's CUDA synchronization warnings in the last step of `task`."""

    class SyncDebugListener(progress.Listener):
        def progress(self, name: str, done: int, total: int) -> None:
            torch.cuda.set_sync_debug_mode("warn" if (name, done) == (task, total - 1) else "default")

    if device.type == "cuda":
        with (
            progress.listening(SyncDebugListener()),
            warnings.catch_warnings(record=True, action="always") as caught_warnings,
        ):
            function()
        synchronization_count = sum("called a synchronizing" in str(warning.message) for warning in caught_warnings)
        yield f"{task}: host synchronizations per step", synchronization_count, "0"


def benchmark_swap(
    directory: Path, plate_path: Path, photo_path: Path, preset: Preset, device: torch.device
) -> Iterator[ResultRow]:
    from gswap_core.jobs.identity import Source, give_identity
    from gswap_core.jobs.swap import swap
    from gswap_core.jobs.track import track
    from gswap_core.networks.store import find_networks
    from gswap_core.plate import open_plate
    from gswap_core.shot import open_shot

    frame_numbers = open_plate(plate_path).frame_numbers
    model_paths = find_networks(download=False)
    output_path = directory / "out.mp4"
    plate, warm_up_plate = (
        open_plate(plate_path, (frame_numbers[0], frame_numbers[:frame_count][-1])) for frame_count in (FRAME_COUNT, 4)
    )
    with open_shot(directory / "warm_up", create=True) as shot:
        # This warm-up swap excludes kernel compilation, which occurs once per installation, from the timings.
        swap(shot, warm_up_plate, [photo_path], CONSENT, directory / "warm_up.mp4", PRESETS["smoke"], model_paths)
        source = Source.read([photo_path], CONSENT, model_paths)
        short_settings = replace(PRESETS["smoke"].identity, steps=20)
        yield from count_host_synchronizations(
            lambda: give_identity(shot, source, short_settings), IDENTITY_TASK, device
        )
    with (
        open_shot(directory / "shot", create=True) as shot,
        progress.listening(timer := TaskTimer(get_synchronized_time)),
    ):
        start_time = get_synchronized_time()
        track(shot, plate, preset.track, model_paths)
        tracking_end_time = get_synchronized_time()
        swap(shot, plate, [photo_path], CONSENT, output_path, preset, model_paths)
        swap_seconds = get_synchronized_time() - tracking_end_time
        yield f"Seconds for a swap of {len(plate.frame_numbers)} tracked frames", swap_seconds, "60"
        yield "Seconds for tracking", tracking_end_time - start_time, ""
        yield from (
            (f"Seconds in the step `{name}`", step_metrics["seconds"], "")
            for name, step_metrics in shot.read_report().items()
            if "seconds" in step_metrics
        )
    yield "Identity steps per second", preset.identity.steps / timer.seconds[IDENTITY_TASK], ""
    yield from benchmark_avatar(shot.directory, preset, device)


def run_speed_benchmarks(
    shot_directory: Path | None, plate_path: Path | None, source_path: Path | None, quick: bool, device: torch.device
) -> Iterator[ResultRow]:
    preset = PRESETS["smoke" if quick else "standard"]
    if shot_directory:
        yield from benchmark_avatar(shot_directory, preset, device)
    else:
        from gswap_core import demo

        with tempfile.TemporaryDirectory() as directory:
            plate_path = plate_path or write_synthetic_plate(
                Path(directory, "plate.mp4"), *((4, 256, 256) if quick else (FRAME_COUNT, 640, 640))
            )
            source_path = source_path or demo.write_portrait(Path(directory, "source.png"))
            yield from benchmark_swap(Path(directory), plate_path, source_path, preset, device)
    yield from benchmark_rasterizer(*(((2000,), 128) if quick else ((30_000, 100_000, 1_000_000), 512)), device)


def main(shot: Path | None = None, plate: Path | None = None, source: Path | None = None, quick: bool = False) -> int:
    """Print Markdown tables of errors and timings. The exit status is 1 if an error exceeds its tolerance.

    Args:
        shot: Tracked shot to train on, instead of running an end-to-end swap.
        plate: Plate whose first 250 frames are swapped. Defaults to a synthetic video.
        source: Source photo. Defaults to a synthetic portrait.
        quick: Use small inputs, and run on the CPU if there is no GPU.
    """
    with progress.listening(_MessagePrinter()):
        device = splat.select_device()
    if device.type != "cuda" and not quick:
        print("Not run: requires a GPU that Triton supports.")
        return int(torch.cuda.is_available())
    print(f"{torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU, compared with itself'}\n")

    print_row = start_markdown_table("Values and gradients", "Error against the CPU", "Within tolerance")
    has_mismatch = False
    kernel_errors = measure_kernel_errors(device, *((2000, 128) if quick else (30_000, 512)))
    for errors, tolerance in ((kernel_errors, KERNEL_TOLERANCE), (measure_encoder_errors(device), ENCODER_TOLERANCE)):
        try:
            for name, error in errors:
                print_row(name, error, "yes" if error <= tolerance else "NO")
                has_mismatch |= not error <= tolerance
        except ModuleNotFoundError as import_error:
            print_row(f"Remaining comparisons: {import_error}", "", "not run")

    print()
    print_row = start_markdown_table("Speed", "Measured", "Target on an H100")
    for cells in run_speed_benchmarks(shot, plate, source, quick, device):
        print_row(*cells)
    return int(has_mismatch)


class _MessagePrinter(progress.Listener):
    def note(self, text: str) -> None:
        print(text)


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
