"""Color tests, with reference values from ARRI's LogC3 paper, ITU-R BT.2100 and BT.2087, and the ACEScg matrix."""

import av
import numpy as np
import PyOpenColorIO as ocio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gswap_core.errors import UserError
from gswap_core.image.color import srgb_to_linear
from gswap_core.plate import open_plate
from gswap_core.plate.color.color_space import LINEAR, get_color_space

REC709_FROM_AP1 = np.array([[1.70505, -0.62179, -0.08326], [-0.13026, 1.14080, -0.01055], [-0.024, -0.12897, 1.15297]])
REC2020_FROM_709 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
AP1_CHROMATICITIES = ("float[8]", (0.713, 0.293, 0.165, 0.83, 0.128, 0.044, 0.32168, 0.33767))
SKIN_COLOR = np.array([0.45, 0.25, 0.15])


def make_solid_image(color):
    return np.tile(np.asarray(color, np.float32), (48, 64, 1))


def read_sample_pixel(path, color_space_name=None):
    return next(open_plate(path, colorspace=color_space_name).read_frames()).read_region(30, 30, 1, 1)[0, 0]


def encode_pq(nits):
    power = (nits / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def encode_hlg(nits):
    luminance = nits @ (0.2627, 0.678, 0.0593) / 1000
    scene_linear = nits / 1000 * luminance ** (-0.2 / 1.2)
    return np.where(
        scene_linear < 1 / 12,
        np.sqrt(3 * scene_linear),
        0.17883277 * np.log(np.abs(12 * scene_linear - 0.28466892)) + 0.55991073,
    )


def make_solid_video(path, signal, color_tags, options=None):
    """Write one frame of the color `signal` as 10-bit limited-range H.265 with the BT.2020 matrix."""
    luma = signal @ (0.2627, 0.678, 0.0593)
    code_values = 64 + 876 * luma, 512 + 896 * (signal[2] - luma) / 1.8814, 512 + 896 * (signal[0] - luma) / 1.4746
    frame = av.VideoFrame(64, 64, "yuv420p10le")
    for plane, code_value in zip(frame.planes, code_values, strict=True):
        np.frombuffer(plane, np.uint16)[:] = round(code_value)
    with av.open(path, "w") as container:
        settings = {"x265-params": f"log-level=none:lossless=1:{options or ''}"}
        stream = container.add_stream("libx265", 24, settings, width=64, height=64, pix_fmt="yuv420p10le")
        for tagged_object in (stream.codec_context, frame):
            tagged_object.colorspace, tagged_object.color_range = 9, 1
            tagged_object.color_primaries, tagged_object.color_trc = color_tags
        container.mux(stream.encode(frame) + stream.encode(None))
    return path


@pytest.mark.parametrize(
    ("attributes", "color_space_name"),
    [
        ({}, "ACEScg"),
        ({}, "acescg"),
        ({"chromaticities": AP1_CHROMATICITIES}, None),
        ({"colorInteropID": "lin_ap1_scene"}, None),
    ],
)
def test_acescg_plate_is_converted_to_srgb_primaries(tmp_path, media, attributes, color_space_name):
    path = media.make_image_file(
        tmp_path / "a.exr", make_solid_image(np.linalg.solve(REC709_FROM_AP1, SKIN_COLOR)), **attributes
    )
    np.testing.assert_allclose(read_sample_pixel(path, color_space_name), SKIN_COLOR, atol=1e-4)


def test_acescg_plate_preserves_highlights_and_negative_values(tmp_path, media):
    pixels = np.random.default_rng(0).uniform(-0.05, 0.6, (48, 64, 3)).astype(np.float32)
    pixels[::5, ::5] = 16
    plate = open_plate(media.make_image_file(tmp_path / "a.exr", pixels), colorspace="ACEScg")
    assert 1 < next(plate.read_frames()).read_region(0, 0, 64, 48).max() < 1.5
    matte = np.tile(np.linspace(0, 1, 32, dtype=np.float32), (48, 1))

    def edit_frame(frame):
        frame.paste_region(0, 0, frame.read_region(0, 0, 16, 48), np.ones((48, 16), bool))
        frame.blend_region(16, 0, make_solid_image(SKIN_COLOR)[:, :32], matte)

    _, result = media.read_image_file(media.write_plate(plate, tmp_path / "b.exr", edit_frame))
    np.testing.assert_allclose(result[:, :16], pixels[:, :16], rtol=1e-4, atol=1e-5)
    face_color, matte = np.linalg.solve(REC709_FROM_AP1, SKIN_COLOR), matte[..., None]
    np.testing.assert_allclose(result[:, 16:48], face_color * matte + pixels[:, 16:48] * (1 - matte), atol=1e-4)
    assert np.array_equal(result[:, 48:], pixels[:, 48:])
    assert np.array_equal(result[:, 16], pixels[:, 16])


def test_paste_clamps_out_of_range_values(tmp_path, media):
    plate = open_plate(media.make_image_file(tmp_path / "a.exr", make_solid_image(SKIN_COLOR)))
    result = media.write_plate(
        plate,
        tmp_path / "b.exr",
        lambda frame: frame.paste_region(0, 0, make_solid_image([9, 9, 9]), np.ones((48, 64))),
    )
    assert media.read_image_file(result)[1].max() == pytest.approx(1)


@given(st.lists(st.floats(-2, 60_000, width=32), min_size=3, max_size=3))
def test_highlight_compression_is_invertible(linear):
    linear = np.array([[linear]], np.float32)
    np.testing.assert_allclose(
        LINEAR.expand_highlights(LINEAR.compress_highlights(linear)), linear, rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize(
    "name", ["ARRI LogC4", "ACEScct", "ADX10", "S-Log3 S-Gamut3.Cine", "Rec.1886 Rec.709 - Display"]
)
def test_camera_color_space_round_trip_preserves_skin_color(name):
    color_space = get_color_space(name)
    np.testing.assert_allclose(
        color_space.decode(color_space.encode(make_solid_image(SKIN_COLOR))), make_solid_image(SKIN_COLOR), atol=1e-3
    )


def test_log_plate_is_decoded_to_linear_and_written_as_log(tmp_path, media):
    def encode_logc(linear):
        return 0.247190 * np.log10(5.555556 * linear + 0.052272) + 0.385537

    path = media.make_image_file(
        tmp_path / "a.dpx", make_solid_image([encode_logc(0.18)] * 3), "uint16", oiio__BitsPerSample=10
    )
    np.testing.assert_allclose(read_sample_pixel(path, "ARRI LogC3 (EI800)"), 0.18, atol=1e-3)
    plate = open_plate(path, colorspace="ARRI LogC3 (EI800)")
    assert abs(int(next(plate.read_frames()).make_proxy(8)[0, 0, 0]) - 118) <= 1
    assert plate.compute_fingerprint() != open_plate(path).compute_fingerprint()

    def edit_frame(frame):
        frame.paste_region(0, 0, make_solid_image([0.5] * 3)[:8], np.ones((8, 64), bool))

    for name, expected in {"b.dpx": encode_logc(0.5), "b.tif": encode_logc(0.5), "b.exr": 0.5}.items():
        result = media.read_image_file(media.write_plate(plate, tmp_path / name, edit_frame))[1]
        np.testing.assert_allclose(result[0, 0], expected, atol=0.51 / 1023)
    assert media.decode_video_frames(media.write_plate(plate, tmp_path / "b.mov"))[0].color_trc == 2


def test_dpx_printing_density_is_detected_from_header(tmp_path, media):
    pixels = make_solid_image([445 / 1023] * 3)
    path = media.make_image_file(tmp_path / "a.dpx", pixels, "uint16", dpx__Transfer="Printing density")
    np.testing.assert_allclose(read_sample_pixel(path), 0.18, atol=0.01)
    assert (
        media.read_image_file(media.write_plate(open_plate(path), tmp_path / "b.dpx"))[0]["dpx:Transfer"]
        == "Printing density"
    )


@pytest.mark.parametrize(
    ("transfer", "encode"),
    [
        (16, lambda linear: encode_pq(203 * linear)),
        (18, lambda linear: encode_hlg(203 * linear)),
        (14, lambda linear: 1.055 * linear ** (1 / 2.4) - 0.055),
    ],
)
def test_wide_gamut_and_hdr_videos_preserve_color_and_tags(tmp_path, media, transfer, encode):
    path = make_solid_video(tmp_path / "a.mp4", encode(REC2020_FROM_709 @ SKIN_COLOR), (9, transfer))
    np.testing.assert_allclose(read_sample_pixel(path), SKIN_COLOR, atol=0.006)
    face_color = SKIN_COLOR[::-1]
    for name in ("b.mp4", "b.mov", "b.png"):
        result = media.write_plate(
            open_plate(path),
            tmp_path / name,
            lambda frame: frame.paste_region(0, 0, make_solid_image(face_color), np.ones((48, 64))),
        )
        np.testing.assert_allclose(read_sample_pixel(result), face_color, atol=0.015)
        [frame] = media.decode_video_frames(result)
        assert (frame.color_primaries, frame.color_trc) == (9, transfer)
        assert frame.format.components[0].bits >= 10
    with av.open(tmp_path / "b.mp4") as container:
        assert container.streams.video[0].codec_context.codec_tag == "hvc1"


def test_hdr10_output_preserves_mastering_metadata(tmp_path, media):
    options = "master-display=G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50):max-cll=900,300"
    path = make_solid_video(tmp_path / "a.mp4", encode_pq(203 * SKIN_COLOR), (9, 16), options)
    [source_frame], [output_frame] = map(
        media.decode_video_frames, (path, media.write_plate(open_plate(path), tmp_path / "b.mp4"))
    )
    for side_data_type in ("MASTERING_DISPLAY_METADATA", "CONTENT_LIGHT_LEVEL"):
        assert bytes(output_frame.side_data[side_data_type]) == bytes(source_frame.side_data[side_data_type])


def test_blend_preserves_super_white_values_under_partial_matte(tmp_path, media):
    plate = open_plate(make_solid_video(tmp_path / "a.mp4", np.full(3, 1.08), (1, 1)))
    result = media.write_plate(
        plate,
        tmp_path / "b.exr",
        lambda frame: frame.blend_region(0, 0, make_solid_image([0] * 3), np.full((48, 64), 0.1)),
    )
    np.testing.assert_allclose(
        media.read_image_file(result)[1][[0, -1], 0, 1], srgb_to_linear(np.array(1.08)) * np.array([0.9, 1]), atol=2e-3
    )


def test_ocio_config_provides_names_roles_and_file_rules(tmp_path, media, monkeypatch):
    config = ocio.Config.CreateFromFile("ocio://cg-config-v2.1.0_aces-v1.3_ocio-v2.3")
    space = config.getColorSpace("ACEScct")
    config.addColorSpace(
        ocio.ColorSpace(name="show_log", toReference=space.getTransform(ocio.COLORSPACE_DIR_TO_REFERENCE))
    )
    rules = config.getFileRules()
    rules.insertRule(0, "scans", "show_log", "*_scan*", "tif")
    rules.insertPathSearchRule(1)
    config.setFileRules(rules)
    (tmp_path / "show.ocio").write_text(config.serialize())
    monkeypatch.setenv("OCIO", str(tmp_path / "show.ocio"))

    scan_path = media.make_image_file(tmp_path / "a_scan.tif", make_solid_image([0.4135884] * 3), "uint16")
    np.testing.assert_allclose(read_sample_pixel(scan_path), 0.18, atol=1e-3)
    assert open_plate(scan_path, colorspace="ARRI LogC4").color_space.name == "ARRI LogC4"
    assert (
        open_plate(media.make_image_file(tmp_path / "b.exr", make_solid_image(SKIN_COLOR))).color_space.name == "ACEScg"
    )
    assert (
        open_plate(media.make_image_file(tmp_path / "lin_ap0.png", media.make_test_image())).color_space.name == "sRGB"
    )


def test_ocio_config_without_primaries_applies_transfer_curve(tmp_path, media, monkeypatch):
    (tmp_path / "old.ocio").write_text(
        "ocio_profile_version: 1\nroles: {default: linear, scene_linear: linear}\ncolorspaces:\n"
        "- !<ColorSpace> {name: linear}\n"
        "- !<ColorSpace> {name: square, to_reference: !<ExponentTransform> {value: [2, 2, 2, 1]}}\n"
    )
    monkeypatch.setenv("OCIO", str(tmp_path / "old.ocio"))
    np.testing.assert_allclose(
        read_sample_pixel(media.make_image_file(tmp_path / "a.tif", make_solid_image([0.5] * 3), "uint16"), "square"),
        0.25,
        atol=1e-4,
    )


def test_open_plate_rejects_invalid_color_space_or_config(tmp_path, media, monkeypatch):
    path = media.make_image_file(tmp_path / "a.exr", make_solid_image(SKIN_COLOR))
    for name, expected_message in {"logc": "try 'ARRI LogC3", "ACESgc": "'ACEScg'", "Raw": "is a data space"}.items():
        with pytest.raises(UserError, match=expected_message):
            open_plate(path, colorspace=name)
    monkeypatch.setenv("OCIO", str(tmp_path / "missing.ocio"))
    with pytest.raises(UserError, match=r"missing\.ocio: the config in \$OCIO"):
        open_plate(path)
