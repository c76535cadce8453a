"""End-to-end tests of a swap on a plate in which a skin-colored card crosses the face."""

import json
import shutil

import numpy as np
import OpenImageIO
import pytest
from PIL import Image

from gswap_core import demo
from gswap_core.cli import main
from gswap_core.shot import open_shot

FRAME_COUNT = 8


def get_card_region(frame_number):
    return np.s_[70:170, 30 * frame_number : 30 * frame_number + 40]


def run_command(directory, command):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("GSWAP_OFFLINE", "1")
        patch.setenv("GSWAP_MODELS", str(directory))
        assert main(command.split()) == 0


def compute_change_mask(directory, output_name, frame_number):
    comp, plate = (
        np.asarray(Image.open(directory / name / f"{frame_number:04d}.png")) for name in (output_name, "plate")
    )
    return (comp != plate).any(2)


@pytest.fixture(scope="module")
def swap_directory(unoccluded, tmp_path_factory):
    directory = tmp_path_factory.mktemp("card")
    (directory / "plate").mkdir()
    for frame_number, frame in enumerate(unoccluded.shot.frames[:FRAME_COUNT].copy()):
        frame[get_card_region(frame_number)] = 0xC8, 0x90, 0x70
        Image.fromarray(frame).save(directory / "plate" / f"{frame_number:04d}.png")
    demo.write_portrait(directory / "source.png", 256)
    swap_command = "swap plate --source source.png --consent yes --preset smoke --identity-steps 0 --shot a.shot"
    run_command(directory, f"{swap_command} --out out/####.png")
    return directory


def test_swap_preserves_occluder_pixels_and_replaces_face(swap_directory):
    change_masks = [compute_change_mask(swap_directory, "out", frame_number) for frame_number in range(FRAME_COUNT)]
    assert (
        np.mean([change_mask[get_card_region(frame_number)] for frame_number, change_mask in enumerate(change_masks)])
        < 0.02
    )
    assert all(change_mask.sum() > 4000 for change_mask in change_masks)
    assert json.loads((swap_directory / "a.shot" / "report.json").read_text())["occluders"]["frames"]


def test_occluder_pixels_are_excluded_from_training(swap_directory):
    with open_shot(swap_directory / "a.shot", read_only=True) as shot:
        head_crops = shot.footage()
        card_mask = np.abs(head_crops.get_crop(3)[..., :3].numpy() - (0.578, 0.279, 0.162)).max(2) < 0.003
        valid_mask = head_crops.compute_valid_mask(3, head_crops.size).numpy()
    assert card_mask.sum() > 2000
    assert valid_mask[card_mask].mean() < 0.01 < 0.7 < valid_mask[~card_mask].mean()


def test_roto_combines_with_auto_holdout_in_comp_and_pass(swap_directory):
    roto = np.zeros((256, 256), np.uint8)
    roto[120:150, 145:165] = 255
    Image.fromarray(roto).save(swap_directory / "roto.png")
    run_command(
        swap_directory, "composite a.shot --frames 3 --holdout roto.png --out both/####.png --passes passes/####.exr"
    )
    passes = OpenImageIO.ImageBuf(str(swap_directory / "passes" / "0003.exr"))
    holdout = passes.get_pixels(roi=passes.roi_full)[..., passes.spec().channelindex("holdout.A")]
    assert compute_change_mask(swap_directory, "out", 3)[roto > 0].mean() > 0.5
    assert (holdout[roto > 0] == 1).all() and (holdout[get_card_region(3)] == 1).mean() > 0.98
    assert not compute_change_mask(swap_directory, "both", 3)[holdout == 1].any()


def test_no_auto_holdout_option_disables_holdout(swap_directory, tmp_path):
    swap_directory = shutil.copytree(swap_directory, tmp_path / "copy")
    run_command(swap_directory, "composite a.shot --frames 3 --no-auto-holdout --out off/####.png")
    assert compute_change_mask(swap_directory, "off", 3)[get_card_region(3)].mean() > 0.5
    run_command(swap_directory, "track plate --shot a.shot --preset smoke")
    with open_shot(swap_directory / "a.shot") as shot:
        assert shot.is_up_to_date("swapped")
    run_command(swap_directory, "track plate --shot a.shot --preset smoke --no-auto-holdout")
    with open_shot(swap_directory / "a.shot") as shot:
        assert shot.footage().occluders is None and shot.is_up_to_date("track") and not shot.is_up_to_date("avatar")
