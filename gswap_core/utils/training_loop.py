"""Resumable training loops. A loop iterates over `iterate_steps`, and its caller supplies the `TrainingHooks`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gswap_core import progress

CheckpointState = dict[str, Tensor]


class TrainingTask(NamedTuple):
    """The names of one training loop."""

    label: str
    """The text shown in progress reports."""
    checkpoint_id: str
    """The part of the checkpoint's file name that identifies the loop. It never changes once it is released."""


class CheckpointStore(Protocol):
    """Storage for the training state of each loop. It also determines when a checkpoint is saved."""

    def load_state(self, checkpoint_id: str) -> CheckpointState | None: ...

    def is_save_due(self) -> bool: ...

    def save_state(self, checkpoint_id: str, state: CheckpointState) -> None: ...


@dataclass(frozen=True)
class TrainingHooks:
    """The side effects of a training loop. With the defaults, it writes no files."""

    checkpoint_store: CheckpointStore | None = None
    on_render: Callable[[Tensor], None] = lambda render: None
    """Callback that receives each step's render, as premultiplied linear RGBA [H, W, 4] on any device."""


NO_HOOKS = TrainingHooks()


def iterate_steps(
    task: TrainingTask,
    step_count: int,
    store: CheckpointStore | None,
    optimizer: torch.optim.Optimizer,
    generator: torch.Generator,
    get_extra_state: Callable[[], Sequence[Tensor]] = tuple,
) -> Iterator[int]:
    """Yield the remaining step indices and report progress. A resumed loop matches an uninterrupted one exactly.

    All state that persists between steps must be in `optimizer`, `generator` or the tensors that `get_extra_state`
    returns. The tensors may change size. Learning rates must be a function of the step index.
    """

    def collect_tensors() -> list[Tensor]:
        return [*(parameter for group in optimizer.param_groups for parameter in group["params"]), *get_extra_state()]

    start_step = 0
    if store and (state := store.load_state(task.checkpoint_id)):
        start_step = int(state["done"])
        _restore_state(state, collect_tensors(), optimizer, generator)
        progress.log_message(f"{task.label}: resuming from step {start_step} of {step_count}")
    for step in progress.report_progress(range(start_step, step_count), task.label):
        yield step
        if store and store.is_save_due():
            state = {"done": torch.tensor(step + 1), **_capture_state(collect_tensors(), optimizer, generator)}
            store.save_state(task.checkpoint_id, state)


def _capture_state(
    tensors: list[Tensor], optimizer: torch.optim.Optimizer, generator: torch.Generator
) -> CheckpointState:
    state = {"random": generator.get_state()} | {f"tensor.{index}": tensor for index, tensor in enumerate(tensors)}
    for index, moments in optimizer.state_dict()["state"].items():
        state |= {f"optimiser.{index}.{name}": tensor for name, tensor in moments.items()}
    return state


def _restore_state(
    state: CheckpointState, tensors: list[Tensor], optimizer: torch.optim.Optimizer, generator: torch.Generator
) -> None:
    generator.set_state(state["random"])
    for index, tensor in enumerate(tensors):
        tensor.data = state[f"tensor.{index}"].to(tensor.device)
    moments: dict[int, CheckpointState] = {}
    for key, tensor in state.items():
        if key.startswith("optimiser."):
            _, parameter_index, name = key.split(".")
            moments.setdefault(int(parameter_index), {})[name] = tensor
    optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
