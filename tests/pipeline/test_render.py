import shutil
from dataclasses import replace
from fractions import Fraction
from itertools import islice

import av
import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from gswap_core.avatar.data import Animation
from gswap_core.head.model import transform_points
from gswap_core.image.alpha import estimate_foreground
from gswap_core.image.color import linear_to_srgb8, srgb_to_linear
from gswap_core.image.filters import make_pixel_grid
from gswap_core.jobs.animation_file import AnimationRecord
from gswap_core.plate import write_video
from gswap_core.render.backgrounds import Background
from gswap_core.render.orbit import apply_orbit
from gswap_core.shot import open_shot
from gswap_core.utils.serialization import save_record


@pytest.fixture
def run_render(shot_copy, run_gswap, tmp_path_factory):
    def render_frames(*options):
        out = tmp_path_factory.mktemp("render") / "####.png"
        run_gswap("render", shot_copy.directory, "--out", out, *options)
        bgra_images = np.stack([cv2.imread(str(file), cv2.IMREAD_UNCHANGED) for file in sorted(out.parent.iterdir())])
        return bgra_images[..., [2, 1, 0, 3]] / 65535

    return render_frames


def test_render_alpha_covers_head_by_default_and_person_with_body_option(shot_copy, run_render):
    person_mask = shot_copy.ground_truth.mattes[2] > 127
    head_mask, body_mask = (
        run_render("--frames", 2, *extra_arguments)[0, ..., 3] > 0.5 for extra_arguments in ([], ["--body"])
    )
    assert (head_mask == person_mask)[:170].mean() > 0.95
    assert head_mask[-1][person_mask[-1]].mean() < 0.6
    assert (body_mask == person_mask).mean() > 0.95
    assert body_mask[-1][person_mask[-1]].mean() > 0.9


def test_render_is_composited_over_background_in_linear_light(run_render):
    color, alpha = np.split(run_render("--frames", 0)[0], [3], 2)
    expected = srgb_to_linear(color) * alpha + (1 - alpha) * srgb_to_linear(np.array([0x20, 0x80, 0xFF]) / 255)
    actual = run_render("--frames", 0, "--background", "#2080ff")[0]
    assert np.abs(actual[..., :3] * 255 - linear_to_srgb8(expected)).max() < 2


def test_render_accepts_missing_plate_and_animation_beyond_shot_range(shot_copy, run_render):
    with open_shot(shot_copy.directory) as shot:
        track = shot.track()
    keyframes = Animation.from_static_camera(torch.tensor([20, 22]), track.performance[[4, 4]], track.camera)
    record = AnimationRecord.from_animation(keyframes)
    save_record(
        shot_copy.root / "keys.npz",
        replace(record, principal_point=record.principal_point + torch.tensor([[0, 0], [16, 0]])),
    )
    tracked_frame = run_render("--frames", 4)[0]
    shutil.rmtree(shot_copy.plate.parent)
    unshifted_frame, empty_frame, shifted_frame = run_render("--animation", shot_copy.root / "keys.npz")
    # Frames are posed in batches, and the batch size changes the floating-point rounding.
    assert np.abs(unshifted_frame - tracked_frame).max() < 0.002
    assert not empty_frame.any()
    assert np.abs(shifted_frame[:, 16:, 3] - unshifted_frame[:, :-16, 3]).max() < 0.02


def test_orbit_moves_camera_right_at_constant_distance(shot_copy):
    with open_shot(shot_copy.directory) as shot:
        shaped_head, track = shot.swapped().rig(shot.head()), shot.track()
    keyframes = apply_orbit(shaped_head, Animation.tracked(track), 0, 70)
    camera_positions, camera_from_world = keyframes.cameras.position, keyframes.cameras.camera_from_world
    face_center = shaped_head.interpolate_landmarks(
        shaped_head.pose_vertices(shaped_head.template, track.performance).mean(0)
    ).mean(0)
    assert torch.allclose(camera_from_world[0], track.camera.camera_from_world)
    assert (transform_points(track.camera.camera_from_world[:3], camera_positions)[:, 0].diff() > 0).all()
    assert (camera_positions - face_center).norm(dim=1).std() < 0.02
    assert camera_from_world[0, 2, :3] @ camera_from_world[7, 2, :3] == pytest.approx(0.342, abs=1e-3)


def test_rendered_video_has_alpha_and_synthetic_source_tag(shot_copy, run_gswap):
    run_gswap("render", shot_copy.directory, "--out", shot_copy.root / "head.mov", "--frames", "0-1", "--orbit", -20)
    with av.open(shot_copy.root / "head.mov") as video:
        assert video.metadata["DigitalSourceType"].endswith("/trainedAlgorithmicMedia")
        alpha = np.stack([frame.to_ndarray(format="rgba")[..., 3] for frame in video.decode(video=0)])
    assert alpha[:, 0, 0].tolist() == [0, 0]
    assert alpha[:, 128, 128].min() > 240


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [(["--background", "whitish"], "whitish"), (["--orbit", "nan"], "--orbit"), (["--frames", "3-8"], "0-7")],
)
def test_render_rejects_invalid_options(shot_copy, run_gswap, options, expected_message):
    run_gswap("render", shot_copy.directory, "--out", shot_copy.root / "r.mov", *options, check=False).assert_error(
        expected_message
    )


def test_render_rejects_overwriting_background(shot_copy, run_gswap):
    arguments = ("--out", shot_copy.photo, "--frames", 0, "--background", shot_copy.photo, "--overwrite")
    run_gswap("render", shot_copy.directory, *arguments, check=False).assert_error("would overwrite")


def test_background_video_preserves_speed_and_loops(tmp_path):
    write_video(tmp_path / "b.mp4", [np.full((32, 32, 3), 100 * level, np.uint8) for level in range(3)], Fraction(12))
    images = islice(
        Background.from_path_or_color(tmp_path / "b.mp4").iterate_images(8, 6, Fraction(24), start_index=1), 8
    )
    assert [round(linear_to_srgb8(image.numpy())[0, 0, 0] / 100) for image in images] == [0, 1, 1, 2, 2, 0, 0, 1]


def test_background_image_is_cropped_to_preserve_aspect_ratio(tmp_path):
    photo = Image.new("RGB", (90, 30), "red")
    photo.paste("blue", (30, 0, 60, 30))
    photo.save(tmp_path / "b.png")
    image = next(Background.from_path_or_color(str(tmp_path / "b.png")).iterate_images(50, 50, Fraction(24)))
    assert torch.allclose(image, torch.tensor([0.0, 0, 1, 1]).expand(50, 50, 4), atol=1e-4)


def test_foreground_estimation_has_no_halo_with_oversized_matte():
    radius = (make_pixel_grid(200, 200) - 100).norm(dim=2, keepdim=True)
    alpha, oversized_matte = ((60 - radius) / 4).clamp(0, 1), ((62 - radius) / 6).clamp(0, 1)
    hair_color, screen_color = torch.tensor([0.05, 0.03, 0.02]), torch.tensor([0.1, 0.8, 0.1])
    image = screen_color.lerp(hair_color, alpha)
    assert (image * oversized_matte - hair_color * alpha).abs().max() > 0.2
    assert (estimate_foreground(image, oversized_matte) - torch.cat([hair_color * alpha, alpha], 2)).abs().max() < 0.04
