from fractions import Fraction

import cv2
import numpy as np
import pytest

from gswap_core import demo
from gswap_core.head.builtin import load_builtin_head
from gswap_core.head.performance import compute_posed_landmarks
from gswap_core.plate import open_plate, write_video


@pytest.fixture(scope="session")
def synthetic_shots():
    """Return a 5-frame shot of each synthetic person, in which the head rotates by 22 degrees."""
    return [demo.render_shot(5, 256, person, speed=3) for person in (demo.PERFORMER, demo.SOURCE)]


@pytest.fixture(scope="session")
def make_plate(tmp_path_factory):
    def write_plate(frames):
        path = tmp_path_factory.mktemp("plate") / "plate.mkv"
        write_video(path, frames, Fraction(24))
        return open_plate(path)

    return write_plate


@pytest.fixture(scope="session")
def render_frame(synthetic_shots):
    """Return a function that composites people into a frame, back to front.

    Each person is a tuple (person_index, x of the face center[, scale]).
    """
    landmarks = [
        shot.camera.project_points(
            compute_posed_landmarks(load_builtin_head(), shot.neutral_vertices, shot.performance)
        )
        for shot in synthetic_shots
    ]

    def composite_people(frame_number, *people, size=(640, 256), background_seed=0):
        noise = np.random.default_rng(background_seed).integers(40, 200, (4, 8, 3), np.uint8)
        frame = cv2.resize(noise, size, interpolation=cv2.INTER_CUBIC).astype(np.float32)
        # Play the 5-frame performance as a ping-pong loop.
        frame_index = 4 - abs(frame_number % 8 - 4)
        for person_index, x, *scale in people:
            scale_factor = scale[0] if scale else 1
            shot = synthetic_shots[person_index]
            rgba = np.dstack([shot.frames[frame_index], shot.mattes[frame_index]])
            rgba = cv2.resize(rgba, None, fx=scale_factor, fy=scale_factor, interpolation=cv2.INTER_AREA)
            left = x - scale_factor * float(landmarks[person_index][frame_index, :, 0].mean())
            translation_matrix = np.array([[1, 0, left], [0, 1, size[1] - len(rgba)]])
            layer = cv2.warpAffine(rgba, translation_matrix, size)
            frame += (layer[..., :3] - frame) * (layer[..., 3:] / 255)
        return frame.round().astype(np.uint8)

    return composite_people
