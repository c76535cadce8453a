from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from gswap_core.errors import UserError
from gswap_core.image.color import srgb_to_linear
from gswap_core.plate import Passes, open_plate, plan_passes_output

RNG = np.random.default_rng(0)
MATTE = RNG.uniform(-0.5, 1.5, (20, 24)).clip(0, 1).astype(np.float32)
FACE = RNG.random((20, 24, 3), np.float32)
PASSES = Passes(
    left=8,
    top=4,
    matte=MATTE,
    holdout=np.full((20, 24), 0.25),
    depth=np.full((20, 24), 2.0001),
    normals=np.tile([0, 0.5, 0.75], (20, 24, 1)),
    motion=np.tile([[-4, -2], [6, 8]], (20, 24, 1, 1)),
    unswapped=np.tile([0.1, 0.1, 0.1, 0.5], (20, 24, 1)),
    regions={"lips": np.ones((20, 24))},
)


def blend_test_face(frame):
    if frame.frame_number != 2:
        frame.paste_region(5, 2, frame.read_region(6, 2, 10, 10), np.ones((10, 10), bool))
        frame.blend_region(8, 4, FACE, MATTE)
        frame.passes = PASSES


def write_passes(plate, directory, media):
    """Write the passes of `plate`, and return each frame's channels by name."""
    output = plan_passes_output(directory / "passes" / "####.exr", plate, ["lips", "hair"])
    with output.open_writer({}) as write_frame:
        for frame in plate.read_frames():
            blend_test_face(frame)
            write_frame(frame)
    images = map(media.read_image_file, output.files)
    return [dict(zip(spec.channelnames, np.moveaxis(pixels, 2, 0), strict=True)) for spec, pixels in images]


def reconstruct_comp(channels, plate_pixels):
    return np.dstack([channels[f"face.{name}"] for name in "RGB"]) + (1 - channels["face.A"][..., None]) * plate_pixels


@pytest.mark.parametrize("attributes", [{}, {"PixelAspectRatio": 2.0, "Orientation": 6}])
def test_face_pass_over_acescg_plate_reconstructs_comp(tmp_path, media, attributes):
    pixels = RNG.uniform(-0.1, 16, (48, 64, 3)).astype(np.float32)
    plate = open_plate(media.make_image_file(tmp_path / "a.exr", pixels, colorInteropID="lin_ap1_scene", **attributes))
    _, comp = media.read_image_file(media.write_plate(plate, tmp_path / "b.exr", blend_test_face))
    [channels] = write_passes(plate, tmp_path, media)
    assert np.abs(comp - pixels).max() > 5
    np.testing.assert_allclose(reconstruct_comp(channels, pixels), comp, atol=2e-5)
    spec, _ = media.read_image_file(tmp_path / "passes" / "0000.exr")
    assert (spec["colorInteropID"], spec.getattribute("chromaticities")) == ("lin_ap1_scene", None)


def test_face_pass_reconstructs_srgb_comp_and_untracked_frame_has_zero_channels(tmp_path, media):
    plate = open_plate(media.make_sequence(tmp_path / "in", (1, 2)))
    media.write_plate(plate, tmp_path / "out" / "#.png", blend_test_face)
    swapped_channels, untracked_channels = write_passes(plate, tmp_path, media)
    comp = srgb_to_linear(np.asarray(Image.open(tmp_path / "out" / "1.png")) / 255)
    np.testing.assert_allclose(
        reconstruct_comp(swapped_channels, srgb_to_linear(media.make_test_image() / 255)), comp, atol=0.005
    )
    assert untracked_channels.keys() == swapped_channels.keys()
    assert not np.any(list(untracked_channels.values()))
    assert all(name.count(".") == 1 for name in swapped_channels)

    np.testing.assert_allclose(swapped_channels["matte.A"][4:24, 8:32], MATTE, atol=1e-3)
    expected = {"holdout.A": 0.25, "lips.A": 1, "hair.A": 0, "normal.Y": 0.5, "unswapped.A": 0.5, "depth.Z": 2.0001}
    expected |= {"motion.X": -4, "motion.Y": 2, "motion.Z": -6, "motion.W": 8}
    assert {name: swapped_channels[name][10, 10] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert swapped_channels["unswapped.R"][10, 10] == pytest.approx(0.1, abs=1e-4)


def test_passes_use_stored_raster_of_rotated_anamorphic_plate(tmp_path, media):
    plate = open_plate(media.make_video(tmp_path / "a.mp4", 1, rotation=(90,), pixel_aspect=Fraction(2)))
    [channels] = write_passes(plate, tmp_path, media)
    rows, columns = np.nonzero(np.rot90(channels["lips.A"]))
    assert (columns.min(), columns.max(), rows.min(), rows.max()) == (8, 31, 2, 11)
    # Up in the upright image maps to right in the stored raster, and left maps to up.
    assert set(zip(channels["motion.X"].flat, channels["motion.Y"].flat, strict=True)) == {(0, 0), (1, 4)}


def test_plan_passes_output_rejects_invalid_paths(tmp_path, media):
    plate = open_plate(media.make_image_file(tmp_path / "a.1.exr", FACE))
    for name, expected_message in {"p.####.png": "written as EXR", "a.#.exr": "would overwrite"}.items():
        with pytest.raises(UserError, match=expected_message):
            plan_passes_output(tmp_path / name, plate, [])
