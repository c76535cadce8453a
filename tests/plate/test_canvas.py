import wave
from fractions import Fraction

import av
import numpy as np
import pytest

from gswap_core.errors import UserError
from gswap_core.image.color import linear_to_srgb
from gswap_core.plate import Canvas, open_plate, plan_output

COLOR = np.array([0.5, 0.25, 0.125])
ALPHA = np.tile(np.linspace(0, 1, 64), (48, 1))[..., None]
RENDER = np.dstack([COLOR * ALPHA, ALPHA])


def write_render(path, frame_count=1, audio_path=None):
    canvas = Canvas(64, 48, range(1, frame_count + 1), Fraction(25), audio_path)
    with plan_output(path, canvas).open_writer({}) as write_frame:
        for frame_number in canvas.frame_numbers:
            write_frame(canvas.make_frame(frame_number, RENDER))
    return path


@pytest.mark.parametrize(
    ("name", "expected", "tolerance"),
    [
        ("a.exr", RENDER, 5e-4),
        ("a.png", np.dstack([linear_to_srgb(COLOR) * (ALPHA > 0), ALPHA]), 2e-4),
        ("a.mov", np.dstack([linear_to_srgb(COLOR) * (ALPHA > 0), ALPHA]), 0.01),
        ("a.mp4", np.dstack([linear_to_srgb(COLOR * ALPHA), ALPHA * 0 + 1]), 0.03),
    ],
)
def test_render_uses_alpha_convention_of_output_format(tmp_path, media, name, expected, tolerance):
    [frame] = media.decode_video_frames(write_render(tmp_path / name))
    np.testing.assert_allclose(frame.to_ndarray(format="gbrapf32le")[:, 8:], expected[:, 8:], atol=tolerance)


@pytest.mark.parametrize("name", ["a.mov", "a.mp4", "a.mkv"])
def test_audio_is_muxed_and_trimmed_to_video_duration(tmp_path, media, name):
    source_samples = media.make_chirp(1, 16_000)
    with wave.open(str(tmp_path / "speech.wav"), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes((source_samples * 32767).astype("<i2").tobytes())
    with av.open(write_render(tmp_path / name, 10, tmp_path / "speech.wav")) as container:
        decoded_samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    assert 6400 <= len(decoded_samples) < 6400 + 1024
    assert np.corrcoef(decoded_samples[:6400], source_samples[:6400])[0, 1] > 0.99


def test_render_rejects_invalid_audio_path(tmp_path, media):
    with pytest.raises(UserError, match="contains no audio"):
        write_render(tmp_path / "b.mov", audio_path=media.make_video(tmp_path / "a.mp4"))
    with pytest.raises(UserError, match="would overwrite"):
        write_render(tmp_path / "a.mp4", audio_path=media.make_video(tmp_path / "a.mp4", audio_codecs=["aac"]))


def test_external_audio_replaces_plate_audio_from_first_output_frame(tmp_path, media):
    plate = open_plate(media.make_video(tmp_path / "a.mp4", 10, audio_codecs=["aac", "aac"]), (4, 8))
    with plan_output(
        tmp_path / "b.mov", plate, audio_path=media.make_video(tmp_path / "s.mov", audio_codecs=["pcm_f32le"])
    ).open_writer({}) as write_frame:
        for frame in plate.read_frames():
            write_frame(frame)
    with av.open(tmp_path / "b.mov") as container:
        [audio_stream] = container.streams.audio
        decoded_samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio_stream)])
    assert np.array_equal(decoded_samples, media.make_chirp(0.2))
