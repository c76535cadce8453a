"""Batch job: run the swap for every shot in a batch file."""

from __future__ import annotations

from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from gswap_core import progress
from gswap_core.errors import ExitStatus, UserError, format_install_hint
from gswap_core.farm.batch_file import format_for_batch, read_batch_file
from gswap_core.farm.plan import ShotPlan, plan_shot
from gswap_core.jobs.commands.swap import swap_face
from gswap_core.messages import format_message
from gswap_core.options import get_parameters


@dataclass(frozen=True)
class BatchResult:
    """The plans and results of a batch, keyed by shot directory."""

    plans: dict[Path, ShotPlan] = field(default_factory=dict)
    failures: dict[Path, str] = field(default_factory=dict)
    shots_with_missed_frames: set[Path] = field(default_factory=set)

    @property
    def status(self) -> ExitStatus:
        if self.failures:
            return ExitStatus.FAILED
        return ExitStatus.MISSED_FRAMES if self.shots_with_missed_frames else ExitStatus.DONE

    def record_failure(self, shot_directory: Path, error_message: str) -> None:
        """Record and log `error_message` for `shot_directory`, unless that shot already has a failure."""
        if shot_directory not in self.failures:
            error_message = self.failures[shot_directory] = format_for_batch(error_message)
            progress.log_message(format_message("{} failed: {}", shot_directory.name, error_message))


def plan_batch(file: Path, overwrite: bool = False) -> BatchResult:
    """Plan the commands of every shot in the batch `file`, without running them.

    A shot whose plate cannot be read is recorded as failed.
    """
    batch = BatchResult()
    for entry in read_batch_file(file, get_parameters(swap_face)):
        try:
            batch.plans[entry.shot_directory] = plan_shot(entry, overwrite)
        except UserError as error:
            batch.record_failure(entry.shot_directory, error.message)
    return batch


def run_batch(
    file: Path, scheduler: str | None = None, worker_count: int | None = None, overwrite: bool = False
) -> BatchResult:
    """Run every shot in the batch `file`, and return the results.

    The commands run on the Dask scheduler at the address `scheduler`, or else locally, `worker_count` at a time.
    """
    if worker_count is not None and (scheduler or worker_count < 1):
        raise UserError(format_message("{workers} must be 1 or more, and cannot be combined with {scheduler}"))
    if not (find_spec("distributed") and find_spec("cryptography")):
        raise UserError(f"a batch runs on Dask, which is not installed: {format_install_hint('farm')}")
    from gswap_core.farm.scheduling import open_client, run_plans

    batch, logged_messages = plan_batch(file, overwrite), set()
    with open_client(scheduler, worker_count) as client:
        for shot_directory, result in run_plans(client, batch.plans):
            for text in result.messages:
                message = format_message("{}: {}", shot_directory.name, format_for_batch(text))
                if message not in logged_messages:
                    logged_messages.add(message)
                    progress.log_message(message)
            if result.error:
                batch.record_failure(shot_directory, result.error)
            if result.status == ExitStatus.MISSED_FRAMES:
                batch.shots_with_missed_frames.add(shot_directory)
    return batch
