"""Helpers that build small tracks and audio files for the animation tests."""

from fractions import Fraction

import av
import numpy as np
import torch

from gswap_core.animate.timeline import make_ping_pong_animation
from gswap_core.head.model import JAW
from gswap_core.head.performance import compute_posed_landmarks
from gswap_core.head.shading import create_look_at_camera
from gswap_core.track.tracks import HeadTrack

CAMERA = create_look_at_camera(torch.zeros(3), torch.tensor([0.0, 0.0, 1.0]), 1.0, 0.4, 256)


def make_track(face, performance):
    identity = torch.zeros(face.head.identity_basis.shape[2])
    return HeadTrack(torch.arange(len(performance)), CAMERA, identity, face.neutral_vertices, performance)


def make_static_base_animation(face, duration, frame_rate=25):
    return make_ping_pong_animation(
        make_track(face, face.head.create_rest_performance(4)), range(4), Fraction(frame_rate), duration
    )


def compute_face_landmarks(face, performance):
    """Return the posed landmarks with the head motion and the eye rotations removed."""
    performance = performance.remove_head_motion()
    performance.pose[:, JAW + 1 :] = 0
    return compute_posed_landmarks(face.head, face.neutral_vertices, performance)


def measure_lip_gaps(face, performance):
    """Return the lip gaps of the posed mesh relative to the neutral face, in millimeters."""
    neutral_landmarks = face.head.interpolate_landmarks(face.neutral_vertices)
    landmark_offsets = compute_face_landmarks(face, performance) - neutral_landmarks
    return 1000 * (landmark_offsets[:, 13, 1] - landmark_offsets[:, 14, 1]).numpy()


def write_audio(path, samples, sample_rate, codec, layout="mono", include_video=False):
    with av.open(path, "w") as container:
        audio_stream = container.add_stream(codec, sample_rate, layout=layout)
        if include_video:
            video_stream = container.add_stream("mpeg4", 25, width=32, height=32)
            container.mux(video_stream.encode(av.VideoFrame(32, 32, "yuv420p")) + video_stream.encode(None))
        planes = np.tile(samples.astype(np.float32), (len(av.AudioLayout(layout).channels), 1))
        frame = av.AudioFrame.from_ndarray(planes, "fltp", layout)
        frame.sample_rate, frame.pts = sample_rate, 0
        container.mux(audio_stream.encode(frame) + audio_stream.encode(None))
    return path
