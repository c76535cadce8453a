"""Scheduling of the shots' commands on a Dask distributed cluster."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from distributed import Client, Future, KilledWorker, LocalCluster, as_completed

from gswap_core import progress
from gswap_core.errors import ExitStatus, UserError
from gswap_core.farm.plan import Command, ShotPlan
from gswap_core.farm.worker import THREAD_COUNT_VARIABLES, CommandResult, run_command, stop_commands

GPU_RESOURCE = "GPU"
_CONNECT_TIMEOUT_SECONDS = 10
_CORES_PER_COMMAND, _MAX_LOCAL_WORKER_COUNT = 4, 4


@contextmanager
def open_client(scheduler_address: str | None, worker_count: int | None) -> Iterator[Client]:
    """Yield a Dask client connected to `scheduler_address`, or if it is None, to `worker_count` local workers."""
    if scheduler_address is None:
        with _create_local_cluster(worker_count) as cluster:
            try:
                with Client(cluster, set_as_default=False) as client:
                    yield client
            except BaseException:
                stop_commands()
                raise
        return
    try:
        client = Client(scheduler_address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"{scheduler_address}: cannot connect to a Dask scheduler ({error})") from error
    with client:
        yield client


def _create_local_cluster(worker_count: int | None) -> LocalCluster:
    """Create a loopback cluster that requires a temporary TLS certificate.

    The certificate is needed because any client that can connect to a scheduler can execute code on it.
    """
    return LocalCluster(
        n_workers=worker_count or min(max((os.cpu_count() or 1) // _CORES_PER_COMMAND, 1), _MAX_LOCAL_WORKER_COUNT),
        threads_per_worker=1,
        processes=False,
        protocol="tls://",
        host="127.0.0.1",
        security=True,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
        memory_limit=0,
        silence_logs=logging.CRITICAL,
    )


def run_plans(client: Client, plans: Mapping[Path, ShotPlan]) -> Iterator[tuple[Path, CommandResult]]:
    """Run `plans`, and yield the shot directory and result of each command as it completes.

    Dask reschedules the command of a lost worker on another worker.
    """
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    if not workers:
        progress.log_message("The scheduler has no workers yet. Waiting for one.")
    gpu_resources = {GPU_RESOURCE: 1} if any(worker["resources"].get(GPU_RESOURCE) for worker in workers) else None
    thread_variables = {name: os.environ[name] for name in THREAD_COUNT_VARIABLES if name in os.environ}
    completion_queue = as_completed(loop=client.loop)
    pending_tasks: dict[Future, tuple[Path, list[Command]]] = {}

    def submit_command(
        shot_directory: Path, command: Command, dependent_commands: list[Command], resources: dict[str, int] | None
    ) -> None:
        future = client.submit(run_command, list(command), thread_variables, pure=False, resources=resources)
        pending_tasks[future] = shot_directory, dependent_commands
        completion_queue.add(future)

    for shot_directory, plan in plans.items():
        submit_command(shot_directory, plan.training_command, plan.chunk_commands, gpu_resources)
    completed_count, command_count = 0, sum(1 + len(plan.chunk_commands) for plan in plans.values())
    progress.update_progress("Running the batch", completed_count, command_count)
    for future in completion_queue:
        (shot_directory, dependent_commands), result = pending_tasks.pop(future), _get_command_result(future)
        # Release the future, or Dask would rerun the finished command if the worker that stores its result were lost.
        future.release()
        for chunk_command in [] if result.error else dependent_commands:
            submit_command(shot_directory, chunk_command, [], None)
        completed_count += 1 + (len(dependent_commands) if result.error else 0)
        progress.update_progress("Running the batch", completed_count, command_count)
        yield shot_directory, result


def _get_command_result(future: Future) -> CommandResult:
    try:
        return future.result()
    except KilledWorker:
        return CommandResult(ExitStatus.FAILED, [], "every worker that ran the command was lost")
    except Exception as error:  # A worker or scheduler exception must not abort the other shots.
        return CommandResult(ExitStatus.FAILED, [], f"the command could not run ({type(error).__name__}: {error})")
