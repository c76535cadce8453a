"""Device transfer of nested tensors, Adam helpers, and CUDA graph capture for steps without host synchronization."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import fields, is_dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Return a copy of `tree` (nested dataclasses and plain tuples) with `function` applied to each tensor."""
    if isinstance(tree, Tensor):
        return function(tree)
    if type(tree) is tuple:
        return tuple(map_tensors(function, child) for child in tree)
    if is_dataclass(tree) and not isinstance(tree, type):
        return replace(tree, **{field.name: map_tensors(function, getattr(tree, field.name)) for field in fields(tree)})
    return tree


def to_device[T](tree: T, device: torch.device) -> T:
    """Return a copy of `tree` (nested dataclasses and plain tuples) with each tensor on `device`."""
    return map_tensors(lambda tensor: tensor.to(device), tree)


@cache
def get_constant_tensor(values: Hashable, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return `values` (nested tuples) as a cached tensor on `device`. The result must not be modified in place."""
    return torch.tensor(values, device=device, dtype=dtype)


def create_adam(parameters: Iterable[Tensor], **adam_options: Any) -> torch.optim.Adam:
    """Create a fused Adam optimizer with one parameter group per tensor, for use with `step_optimizer`."""
    return torch.optim.Adam([{"params": [parameter]} for parameter in parameters], fused=True, **adam_options)


def step_optimizer(optimizer: torch.optim.Optimizer, loss: Tensor, learning_rates: Tensor) -> None:
    """Backpropagate `loss`, step `optimizer` and clear the gradients. `learning_rates` has one entry per group."""
    loss.backward()
    for group, learning_rate in zip(optimizer.param_groups, learning_rates, strict=True):
        # Adam requires `capturable` during CUDA graph capture, and emits a warning if it is set outside a capture.
        group["lr"], group["capturable"] = learning_rate, loss.is_cuda and torch.cuda.is_current_stream_capturing()
    optimizer.step()
    optimizer.zero_grad()


def capture_cuda_graph(step_function: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    """Wrap `step_function` so that its arguments are moved to `device`. Each result is valid until the next call.

    On CUDA the kernels are captured as a graph, because launching them from Python takes longer than running them.
    Every value that differs between calls must therefore be an argument or be updated in place, and `step_function`
    must not transfer data to or from the host.
    """
    return (
        CudaGraphRunner(step_function, device)
        if device.type == "cuda"
        else lambda *arguments: step_function(*to_device(arguments, device))
    )


class CudaGraphRunner:
    """A callable that captures and replays one CUDA graph per signature of tensor shapes and non-tensor values."""

    def __init__(self, step_function: Callable[..., Tensor], device: torch.device) -> None:
        self._step_function, self._device, self._stream = step_function, device, _get_side_stream(device)
        self._warmed_up_signatures: set[Hashable] = set()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def __call__(self, *arguments: Any) -> Tensor:
        tensors, signature = _flatten_tree(arguments)
        if signature not in self._warmed_up_signatures:
            self._warmed_up_signatures.add(signature)
            return self._warm_up(to_device(arguments, self._device))
        if signature not in self._graphs:
            graph = torch.cuda.CUDAGraph()
            static_arguments = map_tensors(lambda argument: argument.to(self._device, copy=True), arguments)
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._graphs[signature] = (
                    graph,
                    _flatten_tree(static_arguments)[0],
                    self._step_function(*static_arguments),
                )
        graph, static_inputs, result = self._graphs[signature]
        for static_input, tensor in zip(static_inputs, tensors, strict=True):
            static_input.copy_(tensor, non_blocking=True)
        graph.replay()
        return result

    def _warm_up(self, arguments: tuple[Any, ...]) -> Tensor:
        """Run the step eagerly to compile kernels and allocate state, which must not be part of the captured graph.

        torch requires the warm-up to run on a side stream.
        """
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            result = self._step_function(*arguments)
        self._stream.synchronize()
        return result


@cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the single cached side stream of `device`. Each additional stream would retain its own memory pool."""
    return torch.cuda.Stream(device)


def _flatten_tree(tree: Any) -> tuple[list[Tensor], Hashable]:
    """Return the tensors of `tree`, and a hashable copy of `tree` with each tensor replaced by its shape."""
    tensors: list[Tensor] = []

    def collect_tensor(tensor: Tensor) -> torch.Size:
        tensors.append(tensor)
        return tensor.shape

    return tensors, map_tensors(collect_tensor, tree)
