"""Synthetic subjects and shots with ground truth, for the demo and the tests."""

from gswap_core.demo.shots import FRAME_RATE, SyntheticShot, render_portrait, render_shot, write_plate, write_portrait
from gswap_core.demo.subjects import PERFORMER, SOURCE, Subject

__all__ = [
    "FRAME_RATE",
    "PERFORMER",
    "SOURCE",
    "Subject",
    "SyntheticShot",
    "render_portrait",
    "render_shot",
    "write_plate",
    "write_portrait",
]
