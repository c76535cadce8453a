"""The MediaPipe networks that are bundled into this package at build time.

The build imports this module before any dependency is installed.
"""

from __future__ import annotations

import hashlib
import subprocess
import sys
import zipfile
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from gswap_core.errors import UserError

WEIGHTS_DIRECTORY = Path(__file__).with_name("tflite")
# The last release whose wheel contains the networks. It is extracted, not installed, so one wheel works on all
# platforms.
_WHEEL_PIP_ARGUMENTS = "mediapipe==0.10.21", "--python-version=3.12", "--abi=cp312", "--platform=manylinux_2_28_x86_64"
_WHEEL_SHA256 = "956eb1ebc275c629e61b085b2cab89c3a5b9e93bad1bb107348d98dafb5a4bb5"
_WHEEL_MEMBERS = (
    "mediapipe-0.10.21.dist-info/LICENSE",
    "mediapipe/modules/face_detection/face_detection_full_range_sparse.tflite",
    "mediapipe/modules/face_detection/face_detection_short_range.tflite",
    "mediapipe/modules/face_landmark/face_landmark_with_attention.tflite",
    "mediapipe/modules/hand_landmark/hand_landmark_full.tflite",
    "mediapipe/modules/palm_detection/palm_detection_full.tflite",
    "mediapipe/modules/selfie_segmentation/selfie_segmentation.tflite",
)


def read_weights(name: str) -> bytes:
    """Return the contents of the bundled TFLite file called `name`."""
    path = WEIGHTS_DIRECTORY / f"{name}.tflite"
    if not path.is_file():
        raise UserError(f"{path} is missing: reinstall GaussianSwap, or run `python build.py` in its source directory")
    return path.read_bytes()


def bundle_weights() -> None:
    """Extract the networks from MediaPipe's wheel into `WEIGHTS_DIRECTORY`, unless all of them are present.

    pip downloads the wheel from its configured index.
    """
    destinations = {member: WEIGHTS_DIRECTORY / PurePosixPath(member).name for member in _WHEEL_MEMBERS}
    if all(destination.is_file() for destination in destinations.values()):
        return
    WEIGHTS_DIRECTORY.mkdir(exist_ok=True)
    # Extract inside the destination directory, so that each file reaches its final path by an atomic rename.
    with TemporaryDirectory(prefix=".", dir=WEIGHTS_DIRECTORY) as temporary_directory:
        pip_command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        if subprocess.run([*pip_command, "--dest", temporary_directory, *_WHEEL_PIP_ARGUMENTS]).returncode:
            raise UserError(f"pip could not download {_WHEEL_PIP_ARGUMENTS[0]}, which contains the bundled networks")
        (wheel,) = Path(temporary_directory).glob("*.whl")
        if hashlib.sha256(wheel.read_bytes()).hexdigest() != _WHEEL_SHA256:
            raise UserError(f"{wheel.name}: its sha256 digest does not match MediaPipe's release ({_WHEEL_SHA256})")
        with zipfile.ZipFile(wheel) as archive:
            for member, destination in destinations.items():
                Path(archive.extract(member, temporary_directory)).replace(destination)
