"""Benchmark of each swap stage's CPU time relative to a baseline: python benchmarks/ratios.py

A stage's baseline is its unavoidable computation. All timings are CPU times from one run, through the Python API.
"""

from __future__ import annotations

import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args
from unittest.mock import patch

# Imported first, because it sets the OpenMP wait policy before torch loads OpenMP.
import gswap_core  # noqa: F401  # isort: skip

import torch
import tyro
from common import TaskTimer, measure_cpu_seconds, start_markdown_table, write_synthetic_plate
from PIL import Image

from gswap_core import demo, progress
from gswap_core.avatar.metrics import compute_reconstruction_metrics
from gswap_core.avatar.reconstruct import reconstruct
from gswap_core.jobs.composite import composite
from gswap_core.jobs.identity import Source, give_identity
from gswap_core.jobs.swap import swap
from gswap_core.networks.encoders import IdentityEncoder
from gswap_core.networks.store import ModelPaths, find_networks
from gswap_core.plate import open_plate, plan_output
from gswap_core.presets import PRESETS, Preset, PresetName
from gswap_core.shot import Shot, open_shot
from gswap_core.splat.cpu.rasterizer import Rasterize
from gswap_core.track.fit import track_head

BenchmarkPart = Literal["swap", "encoders", "paper"]
TRAINING_TASK = "Training the avatar"
IDENTITY_TASK = "Refining the identity"
LANDMARK_TASK = "Detecting faces"
COMPOSITE_TASK = "Compositing"
IRESNET_DEPTHS = {"IResNet-50": (3, 4, 14, 3), "IResNet-100": (3, 13, 30, 3)}
CONSENT = "benchmark"
ResultRow = tuple[str, float, float, str]
"""A label, the measured seconds, the baseline seconds, and the target for their ratio."""


@dataclass(frozen=True)
class BenchmarkContext:
    shot: Shot
    photo_path: Path
    preset: Preset
    model_paths: ModelPaths
    temporary_directory: Path


class SwapProfiler(TaskTimer):
    """A task timer that also accumulates the rasterizer's time in training and the encoders' in the identity loop."""

    rasterizer_seconds = encoder_seconds = 0.0

    @contextmanager
    def enable_profiling(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name in ("forward", "backward"):
                instrumented = staticmethod(self._instrument_rasterizer(getattr(Rasterize, name)))
                stack.enter_context(patch.object(Rasterize, name, instrumented))
            encode = self._instrument_encoder(IdentityEncoder.__call__)
            stack.enter_context(patch.object(IdentityEncoder, "__call__", encode))
            stack.enter_context(progress.listening(self))
            yield

    def _instrument_rasterizer(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_with_timing(*arguments: Any) -> Any:
            start_time, result = time.process_time(), function(*arguments)
            self.rasterizer_seconds += (time.process_time() - start_time) * (self.current_task == TRAINING_TASK)
            return result

        return call_with_timing

    def _instrument_encoder(self, encode: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        """Wrap `encode` so that its forward and backward passes add to `encoder_seconds`.

        The backward pass is timed from the gradient hook on `embeddings` to the hook on `chips`.
        """

        def accumulate_timestamp(sign: int, _: object = None) -> None:
            self.encoder_seconds += sign * time.process_time() * (self.current_task == IDENTITY_TASK)

        def call_with_timing(encoder: IdentityEncoder, chips: torch.Tensor) -> torch.Tensor:
            chips = chips.view_as(chips)
            accumulate_timestamp(-1)
            embeddings = encode(encoder, chips)
            accumulate_timestamp(1)
            if embeddings.requires_grad:
                embeddings.register_hook(partial(accumulate_timestamp, -1))
                chips.register_hook(partial(accumulate_timestamp, 1))
            return embeddings

        return call_with_timing


def measure_swap_ratios(context: BenchmarkContext, plate_path: Path, frame_count: int) -> Iterator[ResultRow]:
    shot = context.shot
    preset = context.preset
    output_path = context.temporary_directory / "out.mp4"
    profiler = SwapProfiler()
    plate = open_plate(plate_path)
    plate = open_plate(plate_path, (plate.frame_numbers[0], plate.frame_numbers[:frame_count][-1]))
    with profiler.enable_profiling():
        swap_seconds = measure_cpu_seconds(
            lambda: swap(shot, plate, [context.photo_path], CONSENT, output_path, preset, context.model_paths)
        )
    training_seconds = profiler.seconds[TRAINING_TASK]
    yield "Reconstruction steps; their rasterizer passes", training_seconds, profiler.rasterizer_seconds, "1.4"
    yield "Identity steps; their encoders", profiler.seconds[IDENTITY_TASK], profiler.encoder_seconds, "1.3"

    solver_seconds = measure_cpu_seconds(partial(track_head, shot.head(), shot.footage(), photometric=False))
    yield "Tracking's landmark stage; decoding and landmarks", solver_seconds, profiler.seconds[LANDMARK_TASK], "5"
    tracking_seconds = sum(shot.read_report()[step]["cpu_seconds"] for step in ("footage", "track"))
    yield "All of tracking, with the mattes; the whole swap", tracking_seconds, swap_seconds, "0.25"

    def transcode_plate() -> None:
        with plan_output(context.temporary_directory / "copy.mp4", plate).open_writer({}) as write_frame:
            for frame in plate.read_frames():
                write_frame(frame)

    composite_seconds = measure_cpu_seconds(partial(composite, shot, output_path, preset.composite))
    transcode_seconds = measure_cpu_seconds(transcode_plate)
    label = f"Rendering and compositing at {plate.width} x {plate.height}; decoding and encoding"
    yield label, composite_seconds - transcode_seconds, transcode_seconds, "2"

    second_photo_path = context.temporary_directory / "second.png"
    Image.open(context.photo_path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(second_photo_path)
    second_swap_seconds = measure_cpu_seconds(
        lambda: swap(shot, plate, [second_photo_path], CONSENT, output_path, preset, context.model_paths)
    )
    yield "A swap with a second photo; the first", second_swap_seconds, swap_seconds, "0.33"


def measure_official_encoder_ratios(context: BenchmarkContext, step_count: int) -> Iterator[ResultRow]:
    """Yield timing ratios for the official IResNet encoders, with random weights that run as fast as trained ones."""
    graph_type = runpy.run_path(str(Path(__file__).parents[1] / "tests/networks/conftest.py"))["RandomGraphBuilder"]
    report = context.shot.read_report()
    other_stage_seconds = sum(
        step_metrics.get("cpu_seconds", 0) for name, step_metrics in report.items() if name != "identity"
    )
    for name, depths in IRESNET_DEPTHS.items():
        graph, profiler = graph_type(), SwapProfiler()
        arcface_path = graph.save_model(
            context.temporary_directory / f"{name}.onnx", graph.add_iresnet(width=64, depths=depths)
        )
        start_time = time.process_time()
        with profiler.enable_profiling():
            source = Source.read([context.photo_path], CONSENT, replace(context.model_paths, arcface=arcface_path))
            give_identity(context.shot, source, replace(context.preset.identity, steps=step_count))
        loop_seconds, identity_seconds = profiler.seconds[IDENTITY_TASK], time.process_time() - start_time
        yield f"{step_count} identity steps with {name}; their encoders", loop_seconds, profiler.encoder_seconds, "1.3"
        swap_seconds = (
            other_stage_seconds + identity_seconds + loop_seconds * (context.preset.identity.steps / step_count - 1)
        )
        label = f"The whole swap with {name}, extrapolated from those steps; its other stages"
        yield label, swap_seconds, other_stage_seconds, ""


def measure_paper_ratios(context: BenchmarkContext, paper_step_count: int) -> Iterator[ResultRow]:
    """Yield the default method's training time relative to the paper's, at equal held-out PSNR.

    The step count doubles until the PSNR on the last 20% of the frames reaches the paper's, or the count exceeds one
    eighth of `paper_step_count`.
    """
    head, head_crops, track = context.shot.head(), context.shot.footage(), context.shot.track()
    training_indices, test_indices = torch.arange(len(head_crops)).tensor_split([len(head_crops) * 4 // 5])

    def train_and_evaluate(preset: Preset, step_count: int) -> tuple[float, float]:
        start_time = time.process_time()
        avatar = reconstruct(head, head_crops, track, replace(preset.avatar, steps=step_count), training_indices)
        seconds = time.process_time() - start_time
        return seconds, compute_reconstruction_metrics(head, head_crops, track, avatar, test_indices, 1.0).head_psnr

    paper_seconds, target_psnr = train_and_evaluate(PRESETS["paper"], paper_step_count)
    step_count = max(paper_step_count // 200, 1)
    seconds, psnr = train_and_evaluate(context.preset, step_count)
    while psnr < target_psnr and 8 * step_count <= paper_step_count:
        step_count *= 2
        seconds, psnr = train_and_evaluate(context.preset, step_count)
    label = f"{step_count} steps to a held-out {psnr:.1f} dB; the paper's {paper_step_count:,} to {target_psnr:.1f} dB"
    yield label, seconds, paper_seconds, "0.1"


def main(
    plate: Path | None = None,
    source: Path | None = None,
    frames: int = 100,
    preset: PresetName = "standard",
    parts: tuple[BenchmarkPart, ...] = get_args(BenchmarkPart),
    paper_steps: int = 20_000,
    quick: bool = False,
) -> None:
    """Print a Markdown table of CPU times and their ratios.

    Args:
        plate: Input plate. Defaults to a synthetic HD video.
        source: Source photo. Defaults to a synthetic portrait.
        frames: Number of frames to swap, from the start of the plate.
        preset: Quality preset for the swap.
        parts: Benchmarks to run. `swap` always runs, because the others use its shot.
        paper_steps: Number of training steps for the paper's reconstruction.
        quick: Run a smoke test on small inputs.
    """
    if quick:
        frames, preset, paper_steps = 5, "smoke", 10
    print_row = start_markdown_table("Stage; its baseline", "CPU seconds", "Baseline", "Ratio", "Target maximum")
    with tempfile.TemporaryDirectory() as directory, open_shot(Path(directory, "shot"), create=True) as shot:
        plate = plate or write_synthetic_plate(
            Path(directory, "plate.mp4"), frames, *((256, 256) if quick else (1920, 1080))
        )
        photo_path = source or demo.write_portrait(Path(directory, "source.png"))
        context = BenchmarkContext(shot, photo_path, PRESETS[preset], find_networks(download=False), Path(directory))
        print(context.model_paths.format_summary(), file=sys.stderr)
        optional_benchmarks = {
            "encoders": measure_official_encoder_ratios(context, 1 if quick else 20),
            "paper": measure_paper_ratios(context, paper_steps),
        }
        for rows in (
            measure_swap_ratios(context, plate, frames),
            *(optional_benchmarks[part] for part in parts if part != "swap"),
        ):
            for name, seconds, baseline_seconds, target_ratio in rows:
                print_row(name, seconds, baseline_seconds, seconds / baseline_seconds, target_ratio)


if __name__ == "__main__":
    tyro.cli(main)
