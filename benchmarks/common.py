"""Synthetic inputs, timers and table output shared by the benchmarks."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

from gswap_core import progress


def write_synthetic_plate(path: Path, frame_count: int, width: int, height: int, max_rendered_count: int = 16) -> Path:
    """Write a video of `frame_count` frames to `path`, and return `path`.

    Rendering is slow, so at most `max_rendered_count` frames are rendered and then repeated in a ping-pong loop.
    """
    from gswap_core import demo
    from gswap_core.demo.shots import FRAME_RATE
    from gswap_core.plate import write_video

    images = list(demo.render_shot(min(frame_count, max_rendered_count), (width, height), speed=2).frames)
    write_video(path, islice(cycle(images + images[-2:0:-1]), frame_count), FRAME_RATE)
    return path


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    """Return the CPU time of `function()` in seconds, summed over threads.

    Unlike wall-clock time, CPU time is nearly independent of system load.
    """
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


class TaskTimer(progress.Listener):
    """A listener that accumulates the duration of each task that reports progress, excluding setup time."""

    def __init__(self, clock: Callable[[], float] = time.process_time) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.current_task: str | None = None
        self._clock, self._start_time = clock, 0.0

    def progress(self, task: str, done: int, total: int) -> None:
        if done == 0:
            self.current_task, self._start_time = task, self._clock()
        if done == total:
            self.seconds[task] += self._clock() - self._start_time
            self.current_task = None


def start_markdown_table(*column_titles: str) -> Callable[..., None]:
    """Print a Markdown table header with `column_titles`, and return a function that prints one row."""

    def print_row(*cells: object) -> None:
        texts = (f"{cell:.3g}" if isinstance(cell, float) and cell < 1000 else str(cell) for cell in cells)
        print(f"| {' | '.join(texts)} |", flush=True)

    print_row(*column_titles)
    print("|---" * len(column_titles) + "|")
    return print_row
