from fractions import Fraction
from types import SimpleNamespace

import av
import cv2
import numpy as np
import OpenImageIO as oiio
import pytest
from av.video.reformatter import Interpolation

from gswap_core.plate import plan_output

ACCURATE_INTERPOLATION = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
MATRIX_NAMES = {1: "itu709", 2: "itu601", 5: "itu601", 6: "itu601", 9: "bt2020"}
CODEC_OPTIONS = {
    "libx264": {"crf": "4"},
    "libx265": {"crf": "4", "preset": "ultrafast", "x265-params": "log-level=none"},
    "dnxhd": {"profile": "dnxhr_hqx"},
}


def make_test_image(index=0, width=64, height=48):
    """Return an asymmetric RGB gradient whose blue channel increases with `index`."""
    y, x = np.mgrid[:height, :width]
    return np.dstack([40 + 150 * x / width, 50 + 120 * y / height, np.full(x.shape, 40 + 5 * index)]).astype(np.uint8)


def make_chirp(seconds, sample_rate=48_000):
    time = np.arange(round(seconds * sample_rate)) / sample_rate
    return (0.5 * np.sin(2 * np.pi * (200 + 300 * time) * time)).astype(np.float32)


def make_video(
    path,
    frame_count=6,
    size=(64, 48),
    codec="libx264",
    pixel_format="yuv420p",
    frame_rate=Fraction(25),
    timestamps=None,
    color_tags=(2, 1, 2, 2),
    audio_codecs=(),
    pixel_aspect=None,
    rotation=None,
    timecode=None,
    options=None,
    muxer_options=None,
):
    """Write a test video. `color_tags` are matrix, range, primaries and transfer; `audio_codecs` has one per track."""
    timestamps = timestamps or range(frame_count)
    with av.open(f"file:{path}", "w", container_options=muxer_options) as container:
        stream = container.add_stream(codec, frame_rate, CODEC_OPTIONS.get(codec, {}) | (options or {}))
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = *size, pixel_format
        context.colorspace, context.color_range, context.color_primaries, context.color_trc = color_tags
        if pixel_aspect:
            context.sample_aspect_ratio = pixel_aspect
        if rotation:
            stream.set_display_rotation(*rotation)
        if timecode:
            stream.metadata["timecode"] = timecode
        audio_streams = [container.add_stream(audio_codec, 48_000, layout="mono") for audio_codec in audio_codecs]
        for index, timestamp in enumerate(timestamps):
            frame = av.VideoFrame.from_ndarray(make_test_image(index, *size), "rgb24").reformat(
                format=pixel_format, dst_colorspace=MATRIX_NAMES[color_tags[0]], dst_color_range=color_tags[1]
            )
            frame.colorspace, frame.color_range, frame.color_primaries, frame.color_trc = color_tags
            frame.pts, frame.time_base = timestamp, 1 / frame_rate
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        for audio_stream in audio_streams:
            frame = av.AudioFrame.from_ndarray(make_chirp(len(timestamps) / frame_rate)[None], "flt", "mono")
            frame.sample_rate, frame.pts = 48_000, 0
            container.mux(audio_stream.encode(frame) + audio_stream.encode(None))
    return path


def make_sequence(directory, frame_numbers=(1, 2, 3), name_template="p.{:04d}.png"):
    directory.mkdir(exist_ok=True)
    for index, frame_number in enumerate(frame_numbers):
        (directory / name_template.format(frame_number)).write_bytes(
            cv2.imencode(".png", make_test_image(index)[..., ::-1])[1]
        )
    return directory


def make_image_file(path, pixels, pixel_type=None, channel_names=None, **attributes):
    """Write `pixels` with OpenImageIO. A value in `attributes` may be (type, value); `__` in a key becomes `:`."""
    spec = oiio.ImageSpec(
        pixels.shape[1], pixels.shape[0], pixels.shape[2], pixel_type or pixels.dtype.name.removesuffix("32")
    )
    spec.channelnames = channel_names or spec.channelnames
    for name, value in attributes.items():
        spec.attribute(name.replace("__", ":"), *(value if isinstance(value, tuple) else [value]))
    path.parent.mkdir(exist_ok=True)
    file = oiio.ImageOutput.create(str(path))
    assert file.open(str(path), spec) and file.write_image(pixels) and file.close(), file.geterror()
    return path


def read_image_file(path, part_index=0):
    """Return the header and the float32 pixels of the part `part_index`."""
    reader_config = oiio.ImageSpec()
    reader_config["oiio:UnassociatedAlpha"] = 1
    file = oiio.ImageInput.open(str(path), reader_config)
    file.seek_subimage(part_index, 0)
    return oiio.ImageSpec(file.spec()), file.read_image(part_index, 0, 0, file.spec().nchannels, "float")


def make_ffmpeg_image(path, pixel_format, size=(64, 48), pixel_aspect=None):
    """Write an image with FFmpeg, with random values in every bit."""
    codec = av.CodecContext.create({".tif": "tiff"}.get(path.suffix, path.suffix[1:]), "w")
    codec.width, codec.height, codec.pix_fmt = *size, pixel_format
    codec.time_base, codec.sample_aspect_ratio = Fraction(1, 24), pixel_aspect or Fraction(1)
    noise = np.random.default_rng(0).integers(0, 65536, (*size[::-1], 4), np.uint16)
    frame = av.VideoFrame.from_ndarray(noise, "rgba64le").reformat(format=pixel_format)
    path.write_bytes(b"".join(map(bytes, codec.encode(frame) + codec.encode(None))))
    return path


def decode_video_frames(path):
    with av.open(f"file:{path}") as container:
        return list(container.decode(video=0))


def frame_to_rgb(frame):
    """Convert `frame` to float RGB in 0..255 with FFmpeg."""
    return frame.to_ndarray(format="gbrpf32le", interpolation=ACCURATE_INTERPOLATION) * 255


def write_plate(plate, path, edit_frame=lambda frame: None, provenance_tags=None):
    with plan_output(path, plate).open_writer(provenance_tags or {}) as write_frame:
        for frame in plate.read_frames():
            edit_frame(frame)
            write_frame(frame)
    return path


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in ("OCIO", "GSWAP_C2PA_CERT", "GSWAP_C2PA_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def media():
    """Provide helpers that write and read test media. Only `write_plate` uses the code under test."""
    helpers = (
        make_test_image,
        make_chirp,
        make_video,
        make_sequence,
        make_image_file,
        read_image_file,
        make_ffmpeg_image,
        decode_video_frames,
        frame_to_rgb,
        write_plate,
    )
    return SimpleNamespace(**{helper.__name__: helper for helper in helpers})
