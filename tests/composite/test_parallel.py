import threading

import pytest
import torch

from gswap_core.utils.parallel import limit_torch_threads, map_ordered


def test_parallel_map_preserves_order_and_limits_workers_to_one_torch_thread(run_with_threads):
    later_item_done = threading.Event()

    def process_item(item):
        if item == 0:
            assert later_item_done.wait(30)
        later_item_done.set()
        return item, torch.get_num_threads()

    assert run_with_threads(3, lambda: list(map_ordered(process_item, range(20)))) == [(item, 1) for item in range(20)]
    assert torch.get_num_threads() == 3


def test_parallel_map_bounds_read_ahead(run_with_threads):
    items = iter(range(100))
    assert run_with_threads(3, lambda: next(map_ordered(abs, items))) == 0
    assert next(items) == 4


def test_parallel_map_propagates_worker_exception(run_with_threads):
    with pytest.raises(ZeroDivisionError):
        run_with_threads(2, lambda: list(map_ordered(lambda item: 1 / item, [2, 1, 0, 3])))


def test_torch_thread_limit_is_restored_after_block(run_with_threads):
    assert run_with_threads(3, limit_torch_threads()(torch.get_num_threads)) == 1
    assert torch.get_num_threads() == 3
