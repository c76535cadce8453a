import cv2
import numpy as np
import OpenImageIO as oiio
import pytest
import torch

from gswap_core.avatar.drawing import pose_mesh
from gswap_core.composite import camera_effects
from gswap_core.composite.blending import HoldoutMatte, blend_patch
from gswap_core.composite.compositor import Compositor
from gswap_core.composite.relighting import Relighter
from gswap_core.composite.warp import PlateWarp
from gswap_core.geometry import landmarks
from gswap_core.head.deformation_basis import compute_lip_gaps
from gswap_core.head.model import JAW
from gswap_core.head.regions import compute_face_regions
from gswap_core.image.filters import apply_gaussian_blur, sample_image
from gswap_core.jobs.composite import composite
from gswap_core.presets import CompositeSettings
from gswap_core.shot import open_shot

GREEN = np.float32([0, 1, 0])


@pytest.fixture(scope="module")
def measure_visible_fraction(step_outputs):
    """Return a function that measures the fraction of a plate region that is still visible after compositing.

    It fills the landmark polygon `contour` with green, composites the frame, and counts the remaining green pixels.
    """
    settings = CompositeSettings(match_plate=False)
    compositor = Compositor(
        step_outputs.head, step_outputs.footage, step_outputs.track, step_outputs.avatar, step_outputs.swapped, settings
    )

    def measure_fraction(frame_index, contour, performance=None):
        frame = list(step_outputs.plate.read_frames())[frame_index]
        polygon = step_outputs.footage.landmark_track.landmarks[frame_index, contour, :2].int().numpy()
        frame.paste_region(
            0, 0, np.tile(GREEN, (256, 256, 1)), cv2.fillPoly(np.zeros((256, 256), np.uint8), [polygon], 1)
        )
        green_pixel_count = compute_green_mask(frame).sum()
        if patch := compositor.render_patch(
            frame, frame_index, performance or step_outputs.track.performance[[frame_index]], step_outputs.track.camera
        ):
            blend_patch(frame, patch, HoldoutMatte.from_head_crops(step_outputs.footage, frame_index, None))
        return compute_green_mask(frame).sum() / green_pixel_count

    return measure_fraction


@pytest.fixture(scope="module")
def open_mouth_frame_index(step_outputs):
    """Return the index of the frame with the largest lip gap."""
    posed_vertices = step_outputs.head.pose_vertices(
        step_outputs.track.neutral_vertices, step_outputs.track.performance
    ).transpose(0, 1)
    return int(compute_lip_gaps(step_outputs.head, posed_vertices)[4].norm(dim=1).argmax())


def compute_green_mask(frame):
    image = frame.read_region(0, 0, 256, 256)
    return image[..., 1] > image[..., 0] + 0.15


def test_plate_mouth_is_visible_unless_animation_closes_jaw(
    step_outputs, measure_visible_fraction, open_mouth_frame_index
):
    assert measure_visible_fraction(open_mouth_frame_index, landmarks.INNER_LIPS) > 0.6
    closed_mouth_performance = step_outputs.track.performance[[open_mouth_frame_index]]
    closed_mouth_performance.pose[0, JAW] = 0
    closed_mouth_performance.expression.zero_()
    assert measure_visible_fraction(open_mouth_frame_index, landmarks.INNER_LIPS, closed_mouth_performance) == 0


@pytest.mark.parametrize("contour", [landmarks.LEFT_EYE, landmarks.RIGHT_BROW])
def test_composite_covers_original_eye_and_brow(measure_visible_fraction, contour):
    assert measure_visible_fraction(0, contour) == 0


def test_head_outside_view_leaves_plate_visible(step_outputs, measure_visible_fraction):
    offscreen_performance = step_outputs.track.performance[[0]]
    offscreen_performance.translation[0, 2] += 50
    assert measure_visible_fraction(0, landmarks.LEFT_EYE, offscreen_performance) == 1


def test_plate_warp_follows_face_and_is_zero_far_from_it(step_outputs):
    head, camera = step_outputs.head, step_outputs.track.camera.crop_viewport(-128, -128, 1, 512, 512)
    tracked_vertices = head.pose_vertices(step_outputs.track.neutral_vertices, step_outputs.track.performance[[0]])[0]
    swapped_vertices = tracked_vertices + torch.tensor([0.006, 0, 0])
    displacement = PlateWarp(head, compute_face_regions(head)).compute_displacement_field(
        tracked_vertices, camera, swapped_vertices, camera, torch.ones(8, 8, 1)
    )
    tracked_points, swapped_points = (
        camera.project_points(head.interpolate_landmarks(mesh))[landmarks.EYES, :2]
        for mesh in (tracked_vertices, swapped_vertices)
    )
    torch.testing.assert_close(
        sample_image(displacement, swapped_points), tracked_points - swapped_points, atol=0.2, rtol=0
    )
    assert not displacement[:40].any()


def test_relighting_gain_scales_with_frame_tint(step_outputs):
    tint = np.float16([0.4, 0.6, 0.8, 1])
    relighter = Relighter(
        step_outputs.head,
        compute_face_regions(step_outputs.head),
        step_outputs.footage,
        step_outputs.track,
        step_outputs.avatar,
    )
    mesh = pose_mesh(step_outputs.avatar.rig(step_outputs.head), step_outputs.track.performance[[2]])
    crop = step_outputs.footage.get_crop(2, 256).numpy()
    nose_position = step_outputs.footage.landmark_track.landmarks[2, landmarks.NOSE_BASE, :2, None, None].numpy()
    gains = [relighter.compute_gain(2, mesh, image, wrinkle_weight=0) for image in (crop, crop * tint)]
    assert (
        gains[1].sample_points(nose_position) / gains[0].sample_points(nose_position)
    ).ravel().tolist() == pytest.approx(tint, abs=0.02)


@pytest.mark.parametrize("noise_std", [0.002, 0.02])
def test_face_grain_level_matches_plate(noise_std):
    plate = 0.3 + noise_std * torch.randn(96, 96, 3, generator=torch.Generator().manual_seed(0))
    face = torch.tensor([0.3, 0.3, 0.3, 1]).repeat(96, 96, 1)
    camera_effects.add_grain(face.numpy(), plate.numpy(), np.ones((96, 96), bool), seed=1)
    face_rgb = face[..., :3]
    assert float(
        (face_rgb - apply_gaussian_blur(face_rgb, 1)).std() / (plate - apply_gaussian_blur(plate, 1)).std()
    ) == pytest.approx(1, abs=0.2)


def test_motion_blur_distributes_impulse_along_motion_vector():
    impulse = np.zeros((41, 41, 2), np.float32)
    impulse[20, 20] = 1
    moments = cv2.moments(camera_effects.apply_motion_blur(impulse, np.array([12.0, 0]))[..., 0].copy())
    assert (moments["m00"], moments["m10"], moments["mu02"]) == pytest.approx((1, 20, 0), abs=1e-3)
    assert moments["mu20"] == pytest.approx(12**2 / 12, rel=0.1)


def test_comp_and_passes_are_independent_of_thread_count(shot_copy, run_with_threads):
    def composite_and_read_pixels(name):
        out, passes = (shot_copy.root / name / f"{output_name}.####.exr" for output_name in ("comp", "passes"))
        with open_shot(shot_copy.directory, read_only=True) as shot:
            files = composite(shot, out, CompositeSettings(), (2, 6), passes=passes).files
        return np.concatenate([oiio.ImageBuf(str(file)).get_pixels().ravel() for file in files])

    assert np.array_equal(
        run_with_threads(1, lambda: composite_and_read_pixels("single_thread")),
        run_with_threads(3, lambda: composite_and_read_pixels("three_threads")),
    )
