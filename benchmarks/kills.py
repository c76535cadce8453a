"""Crash recovery test: swaps are killed at random times, resumed, and compared with an uninterrupted run.

    python benchmarks/kills.py

It requires Linux or macOS. Kill times are measured in CPU time, so they do not depend on system load.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
from pathlib import Path

import tyro
from common import start_markdown_table, write_synthetic_plate

from gswap_core import cli, demo
from gswap_core.shot import checkpoints


def run_swap(directory: Path, run_name: str, cpu_timeout: float) -> None:
    """Run a swap in `directory`, and exit with its status.

    Unless `cpu_timeout` is 0, SIGPROF terminates the process after that many CPU seconds. As with SIGKILL, no cleanup
    runs.
    """
    os.chdir(directory)
    checkpoints.CHECKPOINT_INTERVAL_SECONDS = 0.2
    command_line = f"swap plate.mp4 --source source.png --consent test --out {run_name}/####.png --preset smoke --json"
    with Path(f"{run_name}.log").open("w") as sys.stdout:
        signal.setitimer(signal.ITIMER_PROF, cpu_timeout)
        exit_status = cli.main(command_line.split())
        signal.setitimer(signal.ITIMER_PROF, 0)
    Path(f"{run_name}.seconds").write_text(str(sum(resource.getrusage(resource.RUSAGE_SELF)[:2])))
    sys.exit(exit_status)


def main(kills: int = 20, seed: int = 0, quick: bool = False) -> int:
    """Print a Markdown table of results. The exit status is the number of swaps that failed or gave different output.

    Args:
        kills: Total number of kills. Each swap is restarted after a kill until one run completes.
        seed: Random seed for the kill times.
        quick: Use only two kills.
    """
    context, rng = multiprocessing.get_context("forkserver"), random.Random(seed)
    context.set_forkserver_preload(["gswap_core.jobs.swap", "ai_edge_litert.interpreter"])
    remaining_kill_count, failure_count = 2 if quick else kills, 0

    def run_swap_process(run_name: str, cpu_timeout: float = 0) -> int | None:
        process = context.Process(target=run_swap, args=(directory, run_name, cpu_timeout))
        process.start()
        process.join()
        return process.exitcode

    def read_outputs(run_name: str) -> dict[str, bytes]:
        """Return the output files and remaining partial files of `run_name`, as a mapping from file name to bytes.

        Each swap has a unique consent ID in its metadata, so a PNG's bytes are taken from its first IDAT chunk on.
        """
        partial_files = dict.fromkeys((file.name for file in (directory / f"{run_name}.shot").glob(".partial-*")), b"")
        files = (directory / run_name).iterdir()
        return partial_files | {
            file.name: file.read_bytes().partition(b"IDAT")[2] if file.is_file() else b"" for file in files
        }

    def get_last_task(run_name: str) -> str:
        events = map(json.loads, (directory / f"{run_name}.log").read_text().splitlines())
        return ["Starting", *(event["task"] for event in events if "task" in event)][-1]

    print_row = start_markdown_table("Last task before each kill", "Exit status", "Matches an uninterrupted run")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_synthetic_plate(directory / "plate.mp4", 4, 256, 256)
        demo.write_portrait(directory / "source.png", 384)
        assert run_swap_process("baseline") == 0
        baseline_seconds = float((directory / "baseline.seconds").read_text())
        while remaining_kill_count:
            run_name, interrupted_tasks = f"run{remaining_kill_count}-{rng.getrandbits(20)}", []
            while True:
                cpu_timeout = rng.uniform(0, 0.6 * baseline_seconds) if remaining_kill_count else 0
                if (exit_status := run_swap_process(run_name, cpu_timeout)) != -signal.SIGPROF:
                    break
                interrupted_tasks.append(get_last_task(run_name))
                remaining_kill_count -= 1
            matches_baseline = exit_status == 0 and read_outputs(run_name) == read_outputs("baseline")
            failure_count += not matches_baseline
            print_row("; ".join(interrupted_tasks), exit_status, "yes" if matches_baseline else "NO")
    return failure_count


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
