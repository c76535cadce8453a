"""End-to-end tests of the `swap` command on an ACEScg plate, with roto and passes."""

import shutil

import numpy as np
import pytest
from PIL import Image

from gswap_core import demo
from gswap_core.cli.main import main
from gswap_core.image.color import srgb_to_linear
from gswap_core.image.filters import make_pixel_grid
from gswap_core.shot import open_shot

AP1_FROM_709 = np.array([[0.6131, 0.3395, 0.0474], [0.0702, 0.9164, 0.0134], [0.0206, 0.1096, 0.8698]])
ROTO_ROI = np.s_[120:160, 130:150]
CONSENT = "Release 7, Jane Doe"


@pytest.fixture(scope="module")
def swap_directory(tmp_path_factory, media):
    directory = tmp_path_factory.mktemp("swap")
    for frame_number, image in enumerate(demo.render_shot(3, 256).frames, 1001):
        pixels = (srgb_to_linear(np.asarray(image) / 255) @ AP1_FROM_709.T).astype(np.float32)
        pixels[60:200, 64:70], pixels[60:200, 186:192] = 16, -0.02
        media.make_image_file(directory / "plate" / f"p.{frame_number}.exr", pixels, "half")
    roto = np.zeros((256, 256), np.uint8)
    roto[ROTO_ROI] = 255
    Image.fromarray(roto).save(directory / "roto.png")
    demo.write_portrait(directory / "portrait.png", 320)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        monkeypatch.setenv("GSWAP_OFFLINE", "1")
        command = "swap plate --source portrait.png --preset smoke --shot a.shot --out out/####.exr --colorspace ACEScg"
        assert (
            main([*command.split(), "--holdout", "roto.png", "--passes", "passes/####.exr", "--consent", CONSENT]) == 0
        )
    return directory


def test_passes_reconstruct_comp_and_unmasked_pixels_equal_plate(swap_directory, media):
    (_, plate), (comp_spec, comp), (spec, passes) = (
        media.read_image_file(swap_directory / name) for name in ("plate/p.1002.exr", "out/1002.exr", "passes/1002.exr")
    )

    def get_layer_channels(name, channels):
        return passes[..., [spec.channelindex(f"{name}.{channel}") for channel in channels]]

    face, alpha = get_layer_channels("face", "RGB"), get_layer_channels("face", "A")
    assert str(comp_spec.format) == "half"
    assert np.abs(comp - plate)[get_layer_channels("matte", "A")[..., 0] > 0.9].mean() > 0.003
    np.testing.assert_allclose(face + (1 - alpha) * plate, comp, rtol=1e-3, atol=1e-4)
    assert np.array_equal(comp[alpha[..., 0] == 0], plate[alpha[..., 0] == 0])
    assert comp.max() == pytest.approx(16, rel=0.05) and comp.min() < -0.019

    assert np.array_equal(comp[ROTO_ROI], plate[ROTO_ROI])
    assert (get_layer_channels("holdout", "A")[ROTO_ROI] == 1).all()
    assert not get_layer_channels("matte", "A")[ROTO_ROI].any()
    head_mask = get_layer_channels("depth", "Z")[..., 0] > 0
    np.testing.assert_allclose(np.linalg.norm(get_layer_channels("normal", "XYZ")[head_mask], axis=1), 1, atol=0.01)
    assert get_layer_channels("normal", "Z")[head_mask].mean() > 0.5
    centroid_rows = {
        name: np.average(np.arange(256), weights=get_layer_channels(name, "A").sum((1, 2)))
        for name in ("brows", "eyes", "lips")
    }
    assert centroid_rows["brows"] < centroid_rows["eyes"] < centroid_rows["lips"]


def test_outputs_contain_no_consent_text_or_paths(swap_directory):
    with open_shot(swap_directory / "a.shot") as shot:
        consent_id = shot.manifest.consent_id
    for file in (swap_directory / "out" / "1001.exr", swap_directory / "passes" / "1001.exr"):
        data = file.read_bytes()
        assert consent_id.encode() in data
        assert not any(private_text.encode() in data for private_text in (CONSENT, swap_directory.name, "portrait"))


def test_roto_pixels_are_excluded_from_training(swap_directory):
    with open_shot(swap_directory / "a.shot") as shot:
        head_crops = shot.footage()
        crop_box, valid_mask = head_crops.landmark_track.crop_boxes[0], head_crops.compute_valid_mask(0, 128)
    x, y = (crop_box[:2] + make_pixel_grid(128, 128) * crop_box[2] / 128).unbind(2)
    assert not valid_mask[(x > 130) & (x < 150) & (y > 120) & (y < 160)].any()
    assert valid_mask[(x > 105) & (x < 120) & (y > 120) & (y < 160)].float().mean() > 0.9


def test_moved_shot_preserves_color_space_and_roto(swap_directory, tmp_path, media):
    moved_shot_directory = shutil.copytree(swap_directory / "a.shot", tmp_path / "a.shot")
    assert (
        main(["composite", str(moved_shot_directory), "--out", str(tmp_path / "####.exr"), "--frames", "1001-1003"])
        == 0
    )
    _, actual = media.read_image_file(tmp_path / "1002.exr")
    _, expected = media.read_image_file(swap_directory / "out" / "1002.exr")
    np.testing.assert_allclose(actual, expected, atol=1e-3)
