"""The timeline of a new performance, and the tracked animation that the performance modifies."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from gswap_core.avatar.data import Animation
from gswap_core.head.model import Performance
from gswap_core.track.tracks import HeadTrack


@dataclass(frozen=True)
class BaseAnimation:
    """The tracked animation and frame times to which a new performance is applied."""

    animation: Animation
    times: Tensor
    """Frame times in seconds from the start of the new performance, float64, shape [T]."""
    tracked_performance: Performance
    """The shot's complete tracked performance, used to estimate the performer's rest pose."""


def make_plate_animation(track: HeadTrack, frame_numbers: range, frame_rate: Fraction) -> BaseAnimation:
    """Return the base animation of the tracked frames in `frame_numbers`, each with its tracked pose."""
    frame_indices = _find_frame_indices(track, frame_numbers)
    animation = Animation.from_static_camera(
        track.frame_numbers[frame_indices], track.performance[frame_indices], track.camera
    )
    return BaseAnimation(
        animation, (animation.frame_numbers - frame_numbers[0]).double() / float(frame_rate), track.performance
    )


def make_ping_pong_animation(
    track: HeadTrack, frame_numbers: range, frame_rate: Fraction, duration: float
) -> BaseAnimation:
    """Return a base animation that lasts `duration` seconds and starts at the first of `frame_numbers`.

    The first contiguous run of tracked frames in `frame_numbers` loops forward and backward to fill the duration.
    """
    frame_indices = _find_frame_indices(track, frame_numbers)
    # The difference between frame number and index is constant within a contiguous run.
    run_ids = track.frame_numbers[frame_indices] - frame_indices
    frame_indices = frame_indices[run_ids == run_ids[0]]
    frame_offsets = torch.arange(max(math.ceil(duration * frame_rate - 1e-3), 1))
    ping_pong_indices = torch.cat([frame_indices, frame_indices.flip(0)[1:-1]])
    animation = Animation.from_static_camera(
        frame_numbers[0] + frame_offsets,
        track.performance[ping_pong_indices[frame_offsets % len(ping_pong_indices)]],
        track.camera,
    )
    return BaseAnimation(animation, frame_offsets.double() / float(frame_rate), track.performance)


def _find_frame_indices(track: HeadTrack, frame_numbers: range) -> Tensor:
    return ((track.frame_numbers >= frame_numbers.start) & (track.frame_numbers < frame_numbers.stop)).nonzero()[:, 0]
