import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Triton reads TRITON_INTERPRET at import time, and torch may import Triton at any point.
os.environ.setdefault("TRITON_INTERPRET", "0" if shutil.which("nvidia-smi") else "1")


@pytest.fixture(scope="session")
def shared_directory():
    """The `../shared` directory of development inputs. Skips the test if it is missing, as in a fresh clone."""
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip("needs the real inputs in ../shared")
    return directory


@dataclass(frozen=True)
class SwappedShot:
    """The paths and ground truth of a completed synthetic swap.

    `root` contains the plate (plate/####.png), source.png, take.shot and the comp (out/####.png).
    """

    root: Path
    ground_truth: object
    """The `demo.SyntheticShot` that was written as the plate."""
    consent = "release 7/A, Zoë"

    plate = property(lambda self: self.root / "plate" / "####.png")
    photo = property(lambda self: self.root / "source.png")
    directory = property(lambda self: self.root / "take.shot")
    output_pattern = property(lambda self: self.root / "out" / "####.png")


@pytest.fixture(scope="session")
def swapped_shot(tmp_path_factory):
    """A synthetic 8-frame swap with the smoke preset and the embedded networks. To modify it, use `shot_copy`."""
    from gswap_core import demo
    from gswap_core.jobs.swap import swap
    from gswap_core.networks.store import ModelPaths
    from gswap_core.plate import open_plate
    from gswap_core.presets import PRESETS
    from gswap_core.shot import open_shot

    swap_result = SwappedShot(tmp_path_factory.mktemp("swapped"), demo.render_shot(8, 256, speed=3))
    demo.write_plate(swap_result.plate.parent, swap_result.ground_truth)
    demo.write_portrait(swap_result.photo, 384)
    with open_shot(swap_result.directory, create=True) as shot:
        shot.manifest.preset = "smoke"
        swap(
            shot,
            open_plate(swap_result.plate),
            [swap_result.photo],
            swap_result.consent,
            swap_result.output_pattern,
            PRESETS["smoke"],
            ModelPaths(),
        )
    return swap_result


@pytest.fixture
def shot_copy(swapped_shot, tmp_path):
    """A per-test copy of `swapped_shot`, including its inputs and its comp."""
    return replace(swapped_shot, root=shutil.copytree(swapped_shot.root, tmp_path / "job"))


@pytest.fixture(scope="session")
def step_outputs(swapped_shot):
    """The loaded plate, head, footage, track and both avatars of `swapped_shot`."""
    from gswap_core.shot import open_shot

    with open_shot(swapped_shot.directory, read_only=True) as shot:
        accessor_names = "plate", "head", "footage", "track", "avatar", "swapped"
        return SimpleNamespace(**{name: getattr(shot, name)() for name in accessor_names})


@pytest.fixture
def run_with_threads():
    import torch

    original_thread_count = torch.get_num_threads()

    def call_with_thread_count(thread_count, function):
        torch.set_num_threads(thread_count)
        return function()

    yield call_with_thread_count
    torch.set_num_threads(original_thread_count)
