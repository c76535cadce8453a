"""Procedural blinks for the intervals of a performance that contain none."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from gswap_core.animate.face_controls import FaceControls
from gswap_core.head.model import Performance
from gswap_core.image.ramps import smoothstep

# All values are in seconds. Eyelids close faster than they open.
_BLINK_INTERVAL_RANGE, _MIN_BLINK_SEPARATION = (2.0, 4.5), 1.5
_CLOSING_DURATION, _OPENING_DURATION = 0.09, 0.2


def add_blinks(face: FaceControls, performance: Performance, times: Tensor, voice_activity: Tensor) -> Performance:
    """Return `performance` with blinks inserted between its existing blinks.

    Each blink is shifted to a nearby frame with low `voice_activity` [T], since natural blinks occur in speech pauses.
    The result is deterministic.
    """
    apertures = face.compute_eye_apertures(performance.expression)
    existing_blink_times = times[apertures.mean(1) < 0.6 * apertures.mean(1).median()].tolist()
    rng, closure = np.random.default_rng(0), torch.zeros(len(times))
    start_time = float(times[0]) - _MIN_BLINK_SEPARATION
    end_time = float(times[-1]) + _MIN_BLINK_SEPARATION - _OPENING_DURATION
    for blink_time, next_blink_time in pairwise([start_time, *existing_blink_times, end_time]):
        latest_time = next_blink_time - _MIN_BLINK_SEPARATION
        while (blink_time := blink_time + rng.uniform(*_BLINK_INTERVAL_RANGE)) < latest_time:
            time_offsets = (times - times[((times - blink_time).abs() + 0.4 * voice_activity).argmin()]).float()
            closure = closure.maximum(
                smoothstep(time_offsets, -_CLOSING_DURATION, 0) * smoothstep(time_offsets, _OPENING_DURATION, 0.02)
            )
    return replace(
        performance, expression=face.apply_eye_apertures(performance.expression, apertures * (1 - closure[:, None]))
    )
