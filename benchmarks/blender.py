"""Benchmark of the extension's speed, and of the PSNR of Blender's renders against the core's.

Run it with an interpreter that has the bpy wheel. GSWAP_PYTHON is the path of the core's interpreter. Timings are CPU
times, summed over Blender's threads.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "blender"))
import harness  # `harness` must be imported before `bpy`.

# isort: split
import bpy
import numpy as np


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def benchmark_import_and_playback() -> None:
    for head_type in ("embedded", "flame"):
        shot_directory = harness.SCRATCH_DIRECTORY / head_type
        harness.call_core_worker("write_long_shot", shot_directory, head_type, 1000, 50_000)
        import_seconds = []
        for _ in range(3):
            bpy.ops.wm.read_homefile(use_factory_startup=True)
            import_seconds.append(measure_cpu_seconds(partial(harness.import_shot, shot_directory)))
        frame_seconds = [
            measure_cpu_seconds(partial(bpy.context.scene.frame_set, frame_number)) for frame_number in range(100, 200)
        ]
        splat_count = len(bpy.context.object.gswap.splats.data.points)
        print(f"{head_type}: 1,000 frames import in {np.median(import_seconds):.2f} s", end="; ")
        print(f"a frame of {splat_count:,} splats evaluates in {1000 * np.median(frame_seconds):.1f} ms")


def measure_render_psnr(shot_directory: Path, sample_count: int, engines: list[str]) -> None:
    """Print each engine's face PSNR against the core's render at the shot's middle frame, tracked and keyframed."""
    rig, scene = harness.import_shot(shot_directory), bpy.context.scene
    frame_number = (scene.frame_start + scene.frame_end) // 2
    harness.insert_keyframes(rig, frame_number, jaw_open=0, smile=0, neck_turn=0)
    harness.insert_keyframes(rig, frame_number + 1, jaw_open=0.2, smile=0.8, neck_turn=0.17)
    core_output = harness.compute_core_result(shot_directory, rig, [frame_number, frame_number + 1])
    harness.measure_max_errors(core_output, rig.gswap.head, rig)
    for frame_offset, name in enumerate(("tracked", "keyframed")):
        scene.frame_set(frame_number + frame_offset)
        for engine in engines:
            psnr = harness.compute_face_psnr(harness.render_frame(engine, sample_count), core_output, frame_offset)
            print(f"{name}, {engine}: {psnr:.1f} dB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shot", type=Path, help="measure render PSNR on this trained shot instead of speed")
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--engines", nargs="*", default=["BLENDER_EEVEE", "CYCLES"])
    options = parser.parse_args()
    harness.install_extension()
    print(f"Blender {bpy.app.version_string}")
    if options.shot:
        measure_render_psnr(options.shot.resolve(), options.samples, options.engines)
    else:
        benchmark_import_and_playback()
