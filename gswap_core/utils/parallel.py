"""Frame-level parallelism over torch's thread count, with results identical to a single-threaded run."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from gswap_core.utils.thread_pool import OrderedThreadPool


def map_ordered[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result]:
    """Yield `function(item)` for each of `items` in order, with about one pending item per thread.

    torch is single-threaded inside `function`, which inherits neither the caller's progress listener nor its `no_grad`
    mode. `items` is iterated on the calling thread.
    """
    thread_count = torch.get_num_threads()
    if thread_count == 1:
        yield from map(function, items)
        return
    with _preserve_thread_count(), OrderedThreadPool[Result](thread_count, _set_single_thread) as pool:
        for item in items:
            yield from pool.submit_task(partial(function, item))
        yield from pool.drain_results()


@contextmanager
def limit_torch_threads() -> Iterator[None]:
    """Limit torch to one thread inside the block, because its reductions round differently at each thread count."""
    with _preserve_thread_count():
        _set_single_thread()
        yield


@contextmanager
def _preserve_thread_count() -> Iterator[None]:
    """Restore torch's thread count when the block exits.

    The count is per thread, but a new thread inherits the value that any thread set last.
    """
    thread_count = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def _set_single_thread() -> None:
    # A thread's first query initializes its count from the process-wide value, which would override the 1 set below.
    torch.get_num_threads()
    torch.set_num_threads(1)
