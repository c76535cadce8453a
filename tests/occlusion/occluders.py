"""Synthetic occluders with ground-truth masks for head crops. Lengths are in crop widths, about 0.4 m."""

from dataclasses import replace

import cv2
import numpy as np

from gswap_core.image.color import srgb_to_linear
from gswap_core.image.morphology import dilate_mask
from gswap_core.occlusion.analysis_image import ANALYSIS_SIZE
from gswap_core.occlusion.gbuffer import GBufferSequence
from gswap_core.track.tracks import HeadCrops

_SUPERSAMPLED_SIZE = 1024


def _draw_line(start, end, width):
    endpoints = [tuple(int(_SUPERSAMPLED_SIZE * value) for value in point) for point in (start, end)]
    return cv2.line(
        np.zeros((_SUPERSAMPLED_SIZE, _SUPERSAMPLED_SIZE), np.float32),
        *endpoints,
        1.0,
        max(round(width * _SUPERSAMPLED_SIZE), 1),
    )


def _draw_card(time):
    corners = cv2.boxPoints(
        (
            (_SUPERSAMPLED_SIZE * (0.15 + 0.7 * time), _SUPERSAMPLED_SIZE * 0.5),
            (_SUPERSAMPLED_SIZE * 0.15, _SUPERSAMPLED_SIZE * 0.34),
            8,
        )
    )
    return cv2.fillConvexPoly(
        np.zeros((_SUPERSAMPLED_SIZE, _SUPERSAMPLED_SIZE), np.float32), corners.astype(np.int32), 1.0
    )


def _draw_microphone(time):
    tip = (0.47 + 0.05 * time, 0.92 - 0.28 * np.sin(np.pi * time))
    return np.maximum(_draw_line(tip, tip, 0.11), _draw_line(tip, (0.3, 1.3), 0.05))


def _draw_pen(time):
    return _draw_line((0.3 + 0.3 * time, 0.45), (0.1 + 0.6 * time, 1.0), 0.022)


def _draw_hair(time):
    offset_x = 0.2 * np.sin(np.pi * time)
    return np.maximum.reduce([_draw_line((0.36, 0.22), (0.24 + offset_x + 0.009 * k, 0.62), 0.006) for k in range(7)])


def _draw_board(time):
    return _draw_line((-0.5, 0.62), (0.05 + 0.42 * np.sin(np.pi * time), 0.62), 0.3)


# Each entry has a function that draws the mask at a time in [0, 1], a display color and a texture contrast.
OCCLUDERS = {
    "skin card": (_draw_card, (0.784, 0.565, 0.439), 0.0),
    "white card": (_draw_card, (0.9, 0.9, 0.88), 0.01),
    "patterned card": (_draw_card, (0.45, 0.5, 0.4), 0.2),
    "microphone": (_draw_microphone, (0.1, 0.1, 0.11), 0.03),
    "blue pen": (_draw_pen, (0.15, 0.25, 0.6), 0.01),
    "hair": (_draw_hair, (0.2, 0.13, 0.08), 0.02),
    "wooden board": (_draw_board, (0.55, 0.38, 0.22), 0.03),
}


def _compute_frame_times(frame_count):
    """Return the normalized time of each frame. It is outside [0, 1] in the first and last sixth of the shot."""
    return np.linspace(-0.25, 1.25, frame_count)


def add_occluder(head_crops, name):
    """Return `head_crops` with the moving occluder `name`, and its bool masks [T, ANALYSIS_SIZE, ANALYSIS_SIZE]."""
    draw_mask, color, contrast = OCCLUDERS[name]
    rng, size = np.random.default_rng(0), head_crops.size
    texture = cv2.resize(rng.normal(size=(48, 48, 3)), (size, size), interpolation=cv2.INTER_CUBIC)
    if contrast < 0.1:
        texture = texture[..., :1]
    crops, expected_masks = np.array(head_crops.crops), np.zeros((len(head_crops), ANALYSIS_SIZE, ANALYSIS_SIZE), bool)
    for frame_index, time in enumerate(_compute_frame_times(len(head_crops))):
        if 0 <= time <= 1:
            supersampled_mask = draw_mask(time)
            alpha = cv2.GaussianBlur(
                cv2.resize(supersampled_mask, (size, size), interpolation=cv2.INTER_AREA), (0, 0), size / 512
            )
            foreground = np.roll(color + contrast * texture, int(0.7 * time * size), 1)
            foreground = srgb_to_linear((foreground + rng.normal(0, 0.004, foreground.shape)).clip(0, 1))
            crops[frame_index, ..., :3] += alpha[..., None] * (foreground - crops[frame_index, ..., :3])
            expected_masks[frame_index] = (
                cv2.resize(supersampled_mask, (ANALYSIS_SIZE, ANALYSIS_SIZE), interpolation=cv2.INTER_AREA) > 0.5
            )
    return replace(head_crops, crops=crops), expected_masks


def add_shadow(head_crops, transmittance=(0.35, 0.37, 0.42), relative_sigma=0.008):
    """Return `head_crops` with a moving card-shaped shadow, which multiplies the color by `transmittance`."""
    crops, size = np.array(head_crops.crops), head_crops.size
    for frame_index, time in enumerate(_compute_frame_times(len(head_crops))):
        shadow = cv2.GaussianBlur(cv2.resize(_draw_card(time), (size, size)), (0, 0), relative_sigma * size)
        crops[frame_index, ..., :3] *= 1 - shadow[..., None] * (1 - np.array(transmittance))
    return replace(head_crops, crops=crops)


def compute_face_masks(head, head_crops, track):
    """Return bool masks [T, ANALYSIS_SIZE, ANALYSIS_SIZE] of the tracked face, limited to the plate."""
    gbuffers = GBufferSequence(head, HeadCrops(head_crops.landmark_track, head_crops.crops), track)
    return np.stack(
        [
            (gbuffer := gbuffers[frame_index]).valid_mask & (gbuffer.face_sdf > 0)
            for frame_index in range(len(head_crops))
        ]
    )


def score_mattes(mattes, expected_masks, face_masks):
    """Return the recall and the false positive rate of `mattes` within `face_masks`.

    Recall counts only fully opaque pixels. The feathered band of 3 pixels (5 mm) around the occluder is excluded from
    both.
    """
    unoccluded_masks = face_masks & ~np.stack([dilate_mask(mask, 3) for mask in expected_masks])
    recall = (mattes[face_masks & expected_masks] == 255).mean() if expected_masks.any() else np.nan
    return recall, mattes[unoccluded_masks].mean() / 255
