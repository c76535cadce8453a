"""A procedural texture of skin, brows, lips and short hair in a head's UV parameterization."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from gswap_core.geometry import landmarks
from gswap_core.head.model import HeadModel, HeadPart
from gswap_core.head.parameterization import project_to_uv
from gswap_core.image.filters import apply_gaussian_blur, sample_image

TEXTURE_SIZE = 1536
Color = tuple[float, float, float]


@dataclass(frozen=True)
class SkinAppearance:
    """Parameters of the procedural texture. Colors are linear RGB."""

    skin_color: Color = (0.55, 0.32, 0.22)
    lip_color: Color = (0.45, 0.16, 0.14)
    iris_color: Color = (0.12, 0.06, 0.025)
    hair_color: Color = (0.03, 0.018, 0.012)
    brow_hair_count: int = 500
    stubble_opacity: float = 0.0
    freckle_count: int = 0
    seed: int = 0


def generate_skin_texture(head: HeadModel, appearance: SkinAppearance) -> Tensor:
    """Generate the albedo texture of `head`, shape [TEXTURE_SIZE, TEXTURE_SIZE, 3]. `head` must have landmarks."""
    rng = np.random.default_rng(appearance.seed)
    landmark_pixels = _project_landmarks_to_texture(head)
    noise_gain = (
        1 + 0.025 * _generate_noise(rng, 14) + 0.02 * _generate_noise(rng, 4) + 0.03 * _generate_noise(rng, 0.8)
    )
    skin_color = np.array(appearance.skin_color, np.float32)
    texture = skin_color * noise_gain[..., None]

    def blend_layer(color: Color | np.ndarray, opacity: np.ndarray) -> None:
        left, top, width, height = cv2.boundingRect((opacity > 0).view(np.uint8))
        roi = np.s_[top : top + height, left : left + width]
        layer = np.broadcast_to(np.asarray(color, np.float32), texture.shape)
        texture[roi] += (layer[roi] - texture[roi]) * opacity[roi].clip(0, 1)[..., None]

    blush_color = skin_color * (1.0, 0.72, 0.72)
    blush_mask = _blur_mask(_rasterize_disks(landmark_pixels[[50, 280, landmarks.NOSE_TIP]], 30), 26)
    blend_layer(blush_color, 0.55 * blush_mask)
    freckle_centers = landmark_pixels[195] + rng.normal(size=(appearance.freckle_count, 2)) * (95, 40)
    blend_layer(skin_color * (0.55, 0.42, 0.33), 0.6 * _blur_mask(_rasterize_disks(freckle_centers, 1), 0.9))

    lip_mask = _blur_mask(_rasterize_polygon(landmark_pixels[landmarks.OUTER_LIPS]), 1.8)
    beard_mask = _rasterize_polygon(
        landmark_pixels[[132, 207, 203, landmarks.NOSE_BASE, 423, 427, 361, *landmarks.OVAL[11:26]]]
    )
    blend_layer(
        appearance.hair_color,
        appearance.stubble_opacity * _blur_mask(beard_mask, 14) * (0.6 + 0.17 * _generate_noise(rng, 0.5)),
    )
    lip_crease_gain = 1 + 0.08 * _generate_noise(rng, 1, 5)
    blend_layer(np.array(appearance.lip_color, np.float32) * lip_crease_gain[..., None], lip_mask)

    for eye_contour, brow_contour in (
        (landmarks.LEFT_EYE, landmarks.LEFT_BROW),
        (landmarks.RIGHT_EYE, landmarks.RIGHT_BROW),
    ):
        eye_pixels = landmark_pixels[eye_contour]
        upper_eyelid, lower_eyelid = eye_pixels[:9], landmark_pixels[eye_contour[8:] + eye_contour[:1]]
        blend_layer(skin_color * (0.62, 0.52, 0.52), 0.7 * _blur_mask(_rasterize_polygon(eye_pixels), 13))
        blend_layer((0.01, 0.008, 0.008), 1.1 * _blur_mask(_rasterize_polylines([upper_eyelid], 4), 1.4))
        blend_layer(appearance.hair_color, 0.35 * _blur_mask(_rasterize_polylines([lower_eyelid], 2), 1.4))
        brow_strokes = _generate_brow_strokes(rng, landmark_pixels[brow_contour], appearance.brow_hair_count)
        blend_layer(appearance.hair_color, 1.05 * _blur_mask(_rasterize_polylines(brow_strokes, 1), 0.8))

    strand_noise = _generate_noise(rng, 0.8, 9)
    hair_mask = _blur_mask(_rasterize_hair_mask(landmark_pixels), 7)
    blend_layer(
        np.array(appearance.hair_color, np.float32) * np.exp(0.45 * strand_noise)[..., None],
        2 * hair_mask - 0.5 + 0.8 * strand_noise * hair_mask**0.5 * (1 - hair_mask),
    )
    return torch.from_numpy(texture)


def compute_scalp_mask(head: HeadModel) -> Tensor:
    """Return a per-vertex mask [V] that is 1 on the hair-covered scalp."""
    hair_mask = torch.from_numpy(_rasterize_hair_mask(_project_landmarks_to_texture(head)))[..., None]
    vertex_pixels = project_to_uv(head, head.template) * TEXTURE_SIZE
    return sample_image(hair_mask, vertex_pixels)[:, 0] * (head.parts == HeadPart.SKIN)


def _project_landmarks_to_texture(head: HeadModel) -> np.ndarray:
    return project_to_uv(head, head.interpolate_landmarks(head.template)).numpy() * TEXTURE_SIZE


def _rasterize_hair_mask(landmark_pixels: np.ndarray) -> np.ndarray:
    """Return a mask of the area above and behind the hairline. `landmark_pixels` are in texture pixels."""
    forehead_contour = landmark_pixels[landmarks.OVAL[-7:] + landmarks.OVAL[:8]]
    hairline = forehead_contour + (forehead_contour - landmark_pixels[landmarks.NOSE_TIP]) * 0.13
    (right, temple_y), (left, _) = hairline[0], hairline[-1]
    outer_boundary = [
        (left + 40, temple_y - 85),
        (left + 150, temple_y - 125),
        (TEXTURE_SIZE, temple_y),
        (TEXTURE_SIZE, 0),
        (0, 0),
        (0, temple_y),
    ]
    return _rasterize_polygon(
        np.concatenate([hairline, outer_boundary, [(right - 150, temple_y - 125), (right - 40, temple_y - 85)]])
    )


def _generate_brow_strokes(rng: np.random.Generator, contour: np.ndarray, stroke_count: int) -> list[np.ndarray]:
    """Generate short line segments that point outward and up, rooted between the upper and lower edges of `contour`."""
    upper_edge, lower_edge = contour[:5], contour[:4:-1]
    length_positions, width_fractions = 4 * rng.random(stroke_count) ** 0.8, rng.random((stroke_count, 1))
    edge_points = [
        np.stack([np.interp(length_positions, range(5), axis) for axis in edge.T], 1)
        for edge in (upper_edge, lower_edge)
    ]
    roots = edge_points[0] * width_fractions + edge_points[1] * (1 - width_fractions)
    outward_sign = np.sign(contour[0, 0] - contour[4, 0])
    jitter = rng.normal(size=(stroke_count, 2))
    directions = np.stack([np.full(stroke_count, 8 * outward_sign), 3 - 2 * length_positions], 1) + jitter
    return list(np.stack([roots, roots + directions], 1))


def _blur_mask(mask: np.ndarray, sigma: float) -> np.ndarray:
    return apply_gaussian_blur(torch.from_numpy(mask)[..., None], sigma)[..., 0].numpy()


def _generate_noise(rng: np.random.Generator, sigma_x: float, sigma_y: float = 0) -> np.ndarray:
    noise = cv2.GaussianBlur(
        rng.standard_normal((TEXTURE_SIZE, TEXTURE_SIZE), np.float32), (0, 0), sigma_x, sigmaY=sigma_y
    )
    return noise / noise.std()


def _rasterize_polygon(corners: np.ndarray) -> np.ndarray:
    return cv2.fillPoly(np.zeros((TEXTURE_SIZE, TEXTURE_SIZE), np.float32), [corners.round().astype(np.int32)], (1,))


def _rasterize_polylines(polylines: list[np.ndarray], width: int) -> np.ndarray:
    integer_polylines = [polyline.round().astype(np.int32) for polyline in polylines]
    return cv2.polylines(np.zeros((TEXTURE_SIZE, TEXTURE_SIZE), np.float32), integer_polylines, False, (1,), width)


def _rasterize_disks(centers: np.ndarray, radius: int) -> np.ndarray:
    return _rasterize_polylines([np.stack([center, center]) for center in centers], 2 * radius)
