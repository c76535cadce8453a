"""Reading and writing of animation files, which hold keyframes for `composite`, `render` and `export`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from torch import Tensor

from gswap_core.avatar.data import Animation
from gswap_core.geometry.cameras import Cameras
from gswap_core.head.model import Performance
from gswap_core.shot import Shot
from gswap_core.shot.validation import validate_animation
from gswap_core.utils.serialization import load_record
from gswap_core.utils.stored_keys import Key
from gswap_core.utils.tensors import map_tensors


@dataclass(frozen=True)
class AnimationRecord:
    """The arrays of an animation file. The image size is not stored: it is read from the shot's track."""

    frame_numbers: Annotated[Tensor, Key("numbers")]
    performance: Annotated[Performance, Key("performance")]
    camera_from_world: Annotated[Tensor, Key("camera_from_world")]
    focal_px: Annotated[Tensor, Key("focal_px")]
    principal_point: Annotated[Tensor, Key("centre_px")]

    @classmethod
    def from_animation(cls, animation: Animation) -> AnimationRecord:
        cameras = animation.cameras
        camera_arrays = cameras.camera_from_world, cameras.focal_px, cameras.principal_point
        return cls(animation.frame_numbers, animation.performance, *camera_arrays)


def read_animation(path: Path, shot: Shot) -> Animation:
    """Load the animation file at `path`, and validate its array shapes against the head model of `shot`.

    The file must have at least one frame, increasing frame numbers and positive focal lengths.
    """
    record = load_record(path, AnimationRecord)
    validate_animation(path, record, shot.head())
    plate_camera = shot.track().camera
    cameras = Cameras(
        record.camera_from_world, record.focal_px, record.principal_point, plate_camera.width, plate_camera.height
    )
    return Animation(record.frame_numbers.long(), *map_tensors(Tensor.float, (record.performance, cameras)))
