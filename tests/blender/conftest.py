"""Fixtures for the Blender tests, which require the bpy wheel and GSWAP_PYTHON. See scripts/test_blender.sh."""

import importlib.util
import shutil

import pytest

if importlib.util.find_spec("bpy") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    import harness


@pytest.fixture(scope="session", autouse=True)
def extension_zip():
    return harness.install_extension()


@pytest.fixture(autouse=True)
def factory_startup_scene(extension_zip):
    harness.bpy.ops.wm.read_homefile(use_factory_startup=True)


@pytest.fixture(scope="session")
def shots_directory(tmp_path_factory):
    """Return the directory written by `core_worker.write_shots`. Tests that modify it must use `shots_copy`."""
    directory = tmp_path_factory.mktemp("shots")
    harness.call_core_worker("write_shots", directory)
    return directory


@pytest.fixture
def shots_copy(shots_directory, tmp_path):
    return shutil.copytree(shots_directory, tmp_path / "projet é 100%")
