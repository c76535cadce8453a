"""Rendering of synthetic shots and portraits."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gswap_core import progress
from gswap_core.demo.animation import generate_performance, set_expression
from gswap_core.demo.character import Character
from gswap_core.demo.subjects import PERFORMER, SOURCE, Subject
from gswap_core.geometry.cameras import Cameras
from gswap_core.head.builtin import load_builtin_head
from gswap_core.head.model import Performance
from gswap_core.head.shading import create_look_at_camera
from gswap_core.image.color import linear_to_srgb8
from gswap_core.image.filters import make_pixel_grid
from gswap_core.image.ramps import smoothstep
from gswap_core.plate import write_png, write_video

FRAME_RATE = Fraction(24)
_CAMERA_TARGET = torch.tensor([0.0, 0.03, 0.08])
# The camera distance, and the extent that the image's shorter side covers at that distance, in meters.
_CAMERA_DISTANCE, _VIEW_EXTENT = 0.9, 0.4


@dataclass(frozen=True)
class SyntheticShot:
    """T frames rendered with the built-in head model, and their ground truth."""

    frames: np.ndarray
    """Display-referred RGB images, uint8, shape [T, H, W, 3]."""
    mattes: np.ndarray
    """Alpha mattes of the subject, uint8, shape [T, H, W]."""
    camera: Cameras
    """The camera, oriented along -Z with +Y up like a track's camera, but at a different position."""
    neutral_vertices: Tensor
    performance: Performance


def render_shot(
    frame_count: int = 48,
    size: int | tuple[int, int] = 512,
    subject: Subject = PERFORMER,
    speed: float = 1.0,
    performance: Performance | None = None,
) -> SyntheticShot:
    """Render `subject` talking, blinking and rotating the head.

    `size` is a side length, or a width and height. A `speed` above 1 compresses the procedural animation into fewer
    frames. If `performance` is set, it replaces the procedural animation.
    """
    if performance is None:
        performance = generate_performance(load_builtin_head(), torch.arange(frame_count) * speed / float(FRAME_RATE))
    width, height = (size, size) if isinstance(size, int) else size
    short_side = min(width, height)
    camera = create_look_at_camera(
        _CAMERA_TARGET, torch.tensor([0.0, 0.0, 1.0]), _CAMERA_DISTANCE, _VIEW_EXTENT, short_side
    )
    camera = camera.crop_viewport((short_side - width) / 2, (short_side - height) / 2, 1, width, height)
    character, background = _get_character(subject), _render_background(width, height, subject.appearance.seed)
    images, mattes = [], []
    for frame_index in progress.report_progress(range(len(performance)), "Rendering a synthetic person"):
        color, alpha = character.render_frame(performance[[frame_index]], camera).split([3, 1], 2)
        images.append(linear_to_srgb8((color + (1 - alpha) * background).numpy()))
        mattes.append((alpha[..., 0] * 255).round().byte().numpy())
    return SyntheticShot(np.stack(images), np.stack(mattes), camera, character.neutral_vertices, performance)


def render_portrait(size: int = 640, subject: Subject = SOURCE) -> SyntheticShot:
    """Render a single frontal frame of `subject`."""
    head = load_builtin_head()
    performance = head.create_rest_performance()
    set_expression(head, performance, {"mouthSmile": torch.tensor([0.15])})
    return render_shot(size=size, subject=subject, performance=performance)


def write_plate(path: Path, shot: SyntheticShot) -> Path:
    """Write the frames of `shot` to `path`, and return `path`.

    The output is a video, or a directory of 0000.png, 0001.png and so on if `path` has no suffix.
    """
    if path.suffix:
        write_video(path, shot.frames, FRAME_RATE)
    else:
        path.mkdir(parents=True, exist_ok=True)
        for frame_number, frame in enumerate(shot.frames):
            write_png(path / f"{frame_number:04d}.png", frame)
    return path


def write_portrait(path: Path, size: int = 640, subject: Subject = SOURCE) -> Path:
    """Write a portrait of `subject` to `path` as a PNG, and return `path`."""
    write_png(path, render_portrait(size, subject).frames[0])
    return path


@cache
def _get_character(subject: Subject) -> Character:
    return Character(load_builtin_head(), subject)


def _render_background(width: int, height: int, seed: int) -> Tensor:
    """Render a gradient background with defocused lights, in linear RGB."""
    coordinates = (make_pixel_grid(height, width) - torch.tensor([width, height]) / 2) / min(width, height)
    falloff = (-2.5 * (coordinates - torch.tensor([-0.15, -0.1])).square().sum(2, keepdim=True)).exp()
    background = torch.tensor([0.035, 0.055, 0.07]).lerp(torch.tensor([0.17, 0.21, 0.22]), falloff)
    for x, y, radius, warm_fraction, intensity in torch.rand(36, 5, generator=torch.Generator().manual_seed(seed)):
        distance = (coordinates - torch.stack([2 * x - 1, 0.75 * y - 0.5])).norm(dim=2, keepdim=True)
        color = torch.tensor([0.3, 0.6, 1.0]).lerp(torch.tensor([1.0, 0.5, 0.15]), warm_fraction.sqrt())
        background += 0.16 * intensity.square() * color * smoothstep(distance / (0.035 + 0.04 * radius), 1.1, 0.85)
    return background
