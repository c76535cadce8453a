"""A bounded thread pool for work that releases the GIL, such as image codecs."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

_CODEC_THREAD_COUNT = min(os.cpu_count() or 1, 4)


class OrderedThreadPool[T](ThreadPoolExecutor):
    """A thread pool that returns results in submission order.

    It bounds the number of pending tasks, so memory use stays constant.
    """

    def __init__(self, thread_count: int = _CODEC_THREAD_COUNT, initializer: Callable[[], None] | None = None) -> None:
        super().__init__(thread_count, initializer=initializer)
        self._max_pending_count = thread_count
        self._pending: deque[Future[T]] = deque()

    def submit_task(self, task: Callable[[], T]) -> list[T]:
        """Submit `task`. If too many tasks are pending, wait for the oldest and return its result in a list.

        Otherwise, return an empty list.
        """
        self._pending.append(self.submit(task))
        return [self._pending.popleft().result()] if len(self._pending) > self._max_pending_count else []

    def drain_results(self) -> Iterator[T]:
        """Yield the results of all pending tasks, in submission order."""
        while self._pending:
            yield self._pending.popleft().result()
