"""Benchmark of reading, blending and writing each plate format: python benchmarks/plates.py"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import tyro

from gswap_core.plate import (
    Canvas,
    Output,
    Passes,
    Plate,
    generate_consent_id,
    make_provenance_tags,
    open_plate,
    plan_output,
    plan_passes_output,
)

FACE_SIZE = 512
PLATE_FORMATS = {
    "H.264, 8 bits": ("a.mp4", None),
    "ProRes": ("a.mov", None),
    "PNG, 16 bits": ("png/#.png", None),
    "DPX, 16 bits, LogC4": ("dpx/#.dpx", "ARRI LogC4"),
    "EXR, half, ACEScg": ("exr/#.exr", "ACEScg"),
}


def write_noisy_plate(path: Path, width: int, height: int, frame_count: int) -> None:
    """Write a plate of smooth color with multiplicative noise, since grain makes real plates slow to compress."""
    rng, canvas = np.random.default_rng(0), Canvas(width, height, range(frame_count), Fraction(24))
    smooth_image = cv2.resize(rng.random((9, 16, 3), np.float32), (width, height))
    with plan_output(path, canvas).open_writer({}) as write_frame:
        for frame_number in canvas.frame_numbers:
            color = smooth_image * (1 + 0.02 * rng.standard_normal(smooth_image.shape, np.float32))
            write_frame(canvas.make_frame(frame_number, np.dstack([color, np.ones((height, width), np.float32)])))


def read_and_crop_frames(plate: Plate) -> None:
    for frame in plate.read_frames():
        frame.sample_square(100, 100, 2 * FACE_SIZE, FACE_SIZE)


def blend_and_write_frames(plate: Plate, output: Output) -> None:
    matte, make_zeros = np.full((FACE_SIZE, FACE_SIZE), 0.5, np.float32), partial(np.zeros, dtype=np.float32)
    passes = Passes(
        100,
        100,
        matte,
        matte,
        matte,
        *map(make_zeros, [(FACE_SIZE, FACE_SIZE, 3), (FACE_SIZE, FACE_SIZE, 2, 2), (FACE_SIZE, FACE_SIZE, 4)]),
    )
    with output.open_writer(make_provenance_tags(generate_consent_id())) as write_frame:
        for frame in plate.read_frames():
            frame.blend_region(100, 100, frame.read_region(101, 101, FACE_SIZE, FACE_SIZE), matte)
            frame.passes = passes
            write_frame(frame)


def measure_milliseconds_per_frame(workload: Callable[[], None], frame_count: int) -> str:
    start_time = time.process_time()
    workload()
    return f"{(time.process_time() - start_time) / frame_count * 1000:.0f}"


def main(width: int = 1920, height: int = 1080, frames: int = 8) -> None:
    """Print the CPU milliseconds per frame, summed over threads. Each plate is RGBA and is written in its format."""
    print("| Plate | Read and crop | Read, blend and write | Read, blend and write passes |\n|---|---|---|---|")
    for format_name, (file_name, colorspace) in PLATE_FORMATS.items():
        with tempfile.TemporaryDirectory() as directory:
            write_noisy_plate(Path(directory, file_name), width, height, frames)
            plate = open_plate(Path(directory, file_name), colorspace=colorspace)
            outputs = (
                plan_output(Path(directory, "out", file_name), plate),
                plan_passes_output(Path(directory, "#.exr"), plate, []),
            )
            workloads = (
                partial(read_and_crop_frames, plate),
                *(partial(blend_and_write_frames, plate, output) for output in outputs),
            )
            timings = [measure_milliseconds_per_frame(workload, frames) for workload in workloads]
            print(f"| {format_name} | {' | '.join(timings)} |")


if __name__ == "__main__":
    tyro.cli(main)
