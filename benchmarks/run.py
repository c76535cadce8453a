"""A runner that prints the tables of all benchmarks as one Markdown page: python benchmarks/run.py"""

from __future__ import annotations

import os
import platform
import subprocess
import sys
from pathlib import Path

import tyro

BENCHMARK_DIRECTORY = Path(__file__).parent


def main(
    only: tuple[str, ...] = (),
    quick: bool = False,
    speech_shot: Path | None = None,
    blender_python: Path | None = None,
) -> int:
    """Run each benchmark in a separate process, and continue after failures.

    Args:
        only: Names of the benchmarks to run, such as `ratios commands`.
        quick: Run smoke tests on small inputs. The timings are not representative.
        speech_shot: Tracked shot of a video with audio, for the speech benchmark.
        blender_python: Interpreter with the bpy wheel, for the Blender extension benchmark.
    """
    quick_arguments = {
        "rasteriser": "--counts 2000 --size 128 --rounds 1",
        "plates": "--width 320 --height 180 --frames 2",
    }
    commands: dict[str, list[str | Path] | str] = {
        name: [
            sys.executable,
            BENCHMARK_DIRECTORY / f"{name}.py",
            *(quick_arguments.get(name, "--quick").split() if quick else []),
        ]
        for name in ("rasteriser", "plates", "ratios", "commands", "kills", "gpu")
    }
    commands["speech"] = (
        [sys.executable, BENCHMARK_DIRECTORY / "speech.py", speech_shot] if speech_shot else "--speech-shot"
    )
    commands["blender"] = [blender_python, BENCHMARK_DIRECTORY / "blender.py"] if blender_python else "--blender-python"
    if unknown_names := set(only) - set(commands):
        raise SystemExit(f"unknown benchmark {', '.join(unknown_names)}; choose from {', '.join(commands)}")

    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    failed_names = []
    for name in only or commands:
        print(f"\n## {name}\n", flush=True)
        if isinstance(command := commands[name], str):
            print(f"Not run: requires {command}.")
        elif subprocess.run(command, env={"GSWAP_PYTHON": sys.executable} | os.environ).returncode:
            failed_names.append(name)
    if failed_names:
        print(f"\nFailed: {', '.join(failed_names)}")
    return len(failed_names)


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
