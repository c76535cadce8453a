import hashlib
import os
import zipfile

import pytest

from gswap_core.errors import UserError
from gswap_core.networks import bundled_weights
from gswap_core.networks.landmarker import Landmarker


@pytest.fixture
def weights_directory(tmp_path, monkeypatch):
    """Return an unpopulated weights directory, and restrict pip to the wheels in `tmp_path`."""
    for name, value in {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(bundled_weights, "WEIGHTS_DIRECTORY", tmp_path / "tflite")
    return bundled_weights.WEIGHTS_DIRECTORY


@pytest.fixture
def wheel_path(tmp_path):
    path = tmp_path / "mediapipe-0.10.21-cp312-cp312-manylinux_2_28_x86_64.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mediapipe-0.10.21.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        archive.writestr(
            "mediapipe-0.10.21.dist-info/METADATA", "Metadata-Version: 2.1\nName: mediapipe\nVersion: 0.10.21\n"
        )
        for member in bundled_weights._WHEEL_MEMBERS:
            archive.writestr(member, member)
    return path


def test_bundle_weights_extracts_wheel_only_once(weights_directory, wheel_path, monkeypatch):
    monkeypatch.setattr(bundled_weights, "_WHEEL_SHA256", hashlib.sha256(wheel_path.read_bytes()).hexdigest())
    bundled_weights.bundle_weights()
    wheel_path.unlink()
    bundled_weights.bundle_weights()
    assert bundled_weights.read_weights("palm_detection_full").endswith(b"/palm_detection_full.tflite")
    assert len(list(weights_directory.iterdir())) == len(bundled_weights._WHEEL_MEMBERS)


def test_bundle_weights_rejects_checksum_mismatch(weights_directory, wheel_path):
    with pytest.raises(UserError, match="sha256"):
        bundled_weights.bundle_weights()
    assert not list(weights_directory.iterdir())


def test_bundle_weights_reports_download_failure(weights_directory):
    with pytest.raises(UserError, match="could not download mediapipe"):
        bundled_weights.bundle_weights()


def test_landmarker_reports_missing_weights_file(weights_directory):
    with pytest.raises(UserError, match=r"\.tflite is missing"), Landmarker():
        pass
