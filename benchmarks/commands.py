"""Benchmark of each CLI command in a subprocess, on short, long and large plates: python benchmarks/commands.py"""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import tyro
from common import start_markdown_table, write_synthetic_plate

from gswap_core import demo
from gswap_core.presets import PresetName

# The frame count, width and height of each synthetic plate.
PLATE_DIMENSIONS = {"short": (100, 640, 360), "long": (1000, 640, 360), "large": (100, 3840, 2160)}
COMMAND_TEMPLATES = (
    "--help",
    "track plate.mp4 --shot shot --preset {preset}",
    "train shot",
    "identity shot --source source.png --consent benchmark",
    "composite shot --out comp.mp4",
    "render shot --out head.mp4 --background white",
    "render shot --out body.mp4 --background source.png --body --orbit 10",
    "evaluate shot",
    "reuse shot plate.mp4 --out reused.mp4",
    "reenact shot --driver plate.mp4 --out keys.npz",
    "export shot --format npz --out track.npz",
    "import-track track.npz --shot imported",
)
# On Linux a child process inherits its parent's peak RSS, so a small intermediate process starts the command.
_MEASUREMENT_SCRIPT = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))
sys.exit(bool(status))
"""


def measure_command(command: str, directory: Path) -> tuple[float, float]:
    """Run the gswap `command` in `directory`, and return its CPU seconds and peak resident memory in megabytes."""
    arguments = [sys.executable, "-c", _MEASUREMENT_SCRIPT, sys.executable, "-m", "gswap_core", *shlex.split(command)]
    completed_process = subprocess.run(
        arguments, cwd=directory, capture_output=True, text=True, env=os.environ | {"GSWAP_OFFLINE": "1"}
    )
    if completed_process.returncode:
        raise SystemExit(f"gswap {command}\n{completed_process.stderr}")
    seconds, megabytes = map(float, completed_process.stdout.split())
    return seconds, megabytes


def main(
    plates: tuple[str, ...] = tuple(PLATE_DIMENSIONS),
    preset: PresetName = "draft",
    first: int = 99,
    quick: bool = False,
) -> None:
    """Print a Markdown table of CPU time and peak memory. Requires Linux or macOS.

    Args:
        plates: Names of the synthetic plates to use.
        preset: Quality preset for the shot.
        first: Number of commands to run. The first five complete a swap.
        quick: Run a smoke test on one small plate.
    """
    print_row = start_markdown_table("Plate", "Command", "CPU seconds", "CPU ms per frame", "Peak memory, MB")
    for frame_count, width, height in [(4, 256, 256)] if quick else map(PLATE_DIMENSIONS.__getitem__, plates):
        with tempfile.TemporaryDirectory() as directory:
            write_synthetic_plate(Path(directory, "plate.mp4"), frame_count, width, height)
            demo.write_portrait(Path(directory, "source.png"))
            for command_template in COMMAND_TEMPLATES[:first]:
                command = command_template.format(preset="smoke" if quick else preset)
                seconds, megabytes = measure_command(command, Path(directory))
                plate_label = f"{frame_count} x {width} x {height}"
                print_row(
                    plate_label, f"`gswap {command}`", seconds, round(1000 * seconds / frame_count), round(megabytes)
                )


if __name__ == "__main__":
    tyro.cli(main)
