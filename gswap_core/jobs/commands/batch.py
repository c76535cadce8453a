"""The command that swaps the shots of a batch file."""

from __future__ import annotations

import shlex
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from gswap_core import progress
from gswap_core.errors import UserError
from gswap_core.jobs.commands import option_types as options
from gswap_core.jobs.commands.option_types import PathInput, make_path_option
from gswap_core.options import Option, define_command

if TYPE_CHECKING:
    from gswap_core.jobs.batch import BatchResult


@define_command
def run_batch(
    file: Annotated[PathInput, make_path_option("A TOML file of [[shots]].", "FILE")],
    *,
    scheduler: Annotated[str | None, Option("A Dask scheduler. By default, this machine.", "ADDRESS")] = None,
    workers: Annotated[int | None, Option("The number of commands that this machine runs concurrently.", "N")] = None,
    print_commands: Annotated[bool, Option("Run nothing, and print the commands for another farm manager.")] = False,
    overwrite: options.Overwrite = False,
) -> BatchResult:
    """Swap many shots, on this machine or on a farm. Finished work is skipped.

    A failed shot does not stop the others. If any shot fails, `UserError` is raised after the others have finished.
    """
    from gswap_core.jobs import batch

    if print_commands:
        result = batch.plan_batch(Path(file), overwrite)
        join_arguments = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
        for plan in result.plans.values():
            commands = plan.training_command, *plan.chunk_commands
            progress.print_result("".join(join_arguments(["gswap", *command]) + "\n" for command in commands))
    else:
        result = batch.run_batch(Path(file), scheduler, workers, overwrite)
    if result.failures:
        shot_count = len(result.plans | result.failures)
        failed_names = ", ".join(shot_directory.name for shot_directory in result.failures)
        raise UserError(f"{file}: {len(result.failures)} of {shot_count} shots failed: {failed_names}")
    if not print_commands:
        progress.log_message(f"Every shot of {file} is finished.")
    return result
