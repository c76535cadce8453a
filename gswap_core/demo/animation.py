"""A procedural performance with speech, blinks and head rotation."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gswap_core.head.model import JAW, LEFT_EYE, NECK, RIGHT_EYE, ROOT, HeadModel, Performance


def generate_performance(head: HeadModel, times: Tensor) -> Performance:
    """Evaluate the procedural performance at `times`, in seconds. At time 0 the head is frontal, with closed lips."""

    def compute_sine_wave(period: float, phase: float = 0) -> Tensor:
        return (math.tau * times / period + phase).sin()

    def compute_pulse_train(first_peak_time: float, period: float, width: float) -> Tensor:
        peak_offsets = (times - first_peak_time + period / 2) % period - period / 2
        return (math.pi / 2 * (peak_offsets / width).clamp(-1, 1)).cos().square()

    voice_activity = 1 - (2 * compute_pulse_train(0, 1.7, 0.35)).clamp(max=1)
    syllable_envelope = (
        voice_activity * (0.5 + 0.5 * compute_sine_wave(0.29, 2.0)) * (0.7 + 0.3 * compute_sine_wave(0.83))
    )
    smile = 0.55 * compute_pulse_train(1.7, 3.4, 0.6)
    brow_raise = 0.5 * compute_pulse_train(1.0, 2.3, 0.4)
    expression = {
        "eyeBlink": compute_pulse_train(0.62, 1.5, 0.12),
        "browInnerUp": brow_raise,
        "browOuterUp": brow_raise,
        "mouthSmile": smile,
        "cheekSquint": 0.5 * smile,
        "mouthFunnel": 0.4 * voice_activity * compute_sine_wave(0.71).relu().square(),
        "mouthStretch": 0.3 * voice_activity * (-compute_sine_wave(0.71)).relu().square(),
        "mouthUpperUp": 0.25 * syllable_envelope,
        "mouthLowerDown": 0.25 * syllable_envelope,
    }

    performance = head.create_rest_performance(len(times))
    set_expression(head, performance, expression)
    neck_rotation = torch.stack(
        [0.08 * compute_sine_wave(1.45), 0.36 * compute_sine_wave(2.6), 0.05 * compute_sine_wave(3.7)], 1
    )
    performance.pose[:, NECK] = neck_rotation
    performance.pose[:, ROOT] = torch.stack(
        [0.01 * compute_sine_wave(3.1), 0.06 * compute_sine_wave(2.9), -0.02 * compute_sine_wave(4.3)], 1
    )
    performance.pose[:, JAW, 0] = 0.13 * syllable_envelope
    # Counter-rotate the eyes, so that the gaze stays close to the camera.
    performance.pose[:, [LEFT_EYE, RIGHT_EYE], :2] = -0.6 * neck_rotation[:, None, :2]
    performance.translation[:] = torch.stack(
        [0.008 * compute_sine_wave(3.3), 0.002 * compute_sine_wave(1.9), 0.01 * compute_sine_wave(4.1)], 1
    )
    return performance


def set_expression(head: HeadModel, performance: Performance, curves: dict[str, Tensor]) -> None:
    """Assign each of `curves` to the blendshapes whose names start with its key, so one curve can drive both sides."""
    for prefix, curve in curves.items():
        performance.expression[:, [name.startswith(prefix) for name in head.expression_names]] = curve[:, None]
