"""Recording of a step's metrics and run time in the shot's report."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gswap_core.shot import Shot


@contextmanager
def record_step_metrics(shot: Shot, section: str) -> Iterator[dict[str, Any]]:
    """Yield a dict for the step's metrics, then save it as the report's `section` with the wall and CPU time."""
    metrics: dict[str, Any] = {}
    start_time, cpu_start_time = time.perf_counter(), time.process_time()
    yield metrics
    wall_seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - cpu_start_time
    shot.write_report_section(
        section, {**metrics, "seconds": round(wall_seconds, 1), "cpu_seconds": round(cpu_seconds, 1)}
    )
