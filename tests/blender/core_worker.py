"""A worker process that writes test shots and computes reference results with the core.

It runs in the core's interpreter, because the Blender tests cannot import the core.
"""

import json
import sys
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch

from gswap_core.avatar.data import Animation, Avatar
from gswap_core.avatar.drawing import draw, pose_mesh, transform_gaussians
from gswap_core.avatar.surfels import create_surfels, sample_surface
from gswap_core.head.builtin import load_builtin_head
from gswap_core.head.model import JAW, HeadPart, Performance
from gswap_core.head.shading import create_look_at_camera
from gswap_core.jobs.animation_file import read_animation
from gswap_core.plate import open_plate, write_png, write_video
from gswap_core.shot import open_shot
from gswap_core.track.tracks import HeadTrack


def make_flame_like_head(head):
    """Return `head` with FLAME-like bases: 100 dense expressions that displace the joints, and dense correctives."""

    def make_smooth_basis(component_count, amplitude):
        return amplitude * torch.sin(
            head.template @ (20 * torch.randn(3, 3 * component_count)) + 6 * torch.rand(3 * component_count)
        )

    return replace(
        head,
        expression_basis=make_smooth_basis(100, 2e-4).unflatten(1, (3, 100)),
        expression_names=(*(f"expression_{index:03}" for index in range(99)), 'quote" ] back\\slash'),
        expression_limits=torch.tensor([[-3.0, 3.0]] * 100),
        expression_std=torch.ones(100),
        control_names=(*head.control_names, "one", "two", "three", "four"),
        control_weights=torch.randn(len(head.control_names) + 4, 100) / 4,
        pose_basis=make_smooth_basis(36, 4e-3).unflatten(1, (3, 36)),
    )


def make_random_track(head, frame_numbers, camera, expression_std, rotation_std):
    frame_count = len(frame_numbers)
    pose = torch.randn(frame_count, 5, 3) * torch.tensor([rotation_std, rotation_std, 0.03, 0.15, 0.15])[:, None]
    pose[:, JAW, 0] = torch.rand(frame_count) * 0.3
    expression = torch.randn(frame_count, len(head.expression_names)) * expression_std
    identity = torch.randn(head.identity_basis.shape[2]) / 2
    performance = Performance(expression, pose, torch.randn(frame_count, 3) * 0.01)
    return HeadTrack(
        torch.tensor(frame_numbers), camera, identity, head.compute_neutral_vertices(identity), performance
    )


def make_striped_avatar(head, neutral_vertices, gaussian_count):
    """Return an avatar with striped skin, a pure blue mouth interior, and perturbed means, rotations and SH."""
    points = sample_surface(neutral_vertices, head.faces, torch.ones(len(head.faces)), gaussian_count)
    positions = points.interpolate_attributes(head.faces, neutral_vertices)
    part_labels = head.parts[head.faces[points.triangles, 0]]
    colors = torch.tensor([0.5, 0.3, 0.15]) * (1 + 0.4 * torch.sin(positions * 150))
    colors[part_labels >= HeadPart.TEETH] = torch.tensor([0.0, 0.0, 1.0])
    gaussians = create_surfels(neutral_vertices, head.faces, points, colors, 0.9)
    gaussians.sh[:, 1:] = torch.tensor([[0.2, 0, 0], [0, 0.2, 0], [0.3, -0.3, 0]])
    gaussians.quats.add_(0.1 * torch.randn_like(gaussians.quats)).mul_(2)
    gaussians.means.add_(0.05 * torch.randn_like(gaussians.means))
    face_weights = ((positions[:, 2] - 0.07) / 0.02).clamp(0, 1)
    return Avatar(gaussians, face_weights, neutral_vertices, head.expression_basis * 0.9)


def save_shot(directory, head, track, plate=None, avatar=None):
    with open_shot(directory, create=True) as shot:
        if plate:
            shot.set_plate(plate, plate.compute_fingerprint())
        shot.save_track("test", head, track)
        if avatar:
            shot.save_avatar("test", avatar)


def make_camera(width, height, direction=(0.0, 0.0, 1.0)):
    direction = torch.nn.functional.normalize(torch.tensor(direction), dim=0)
    camera = create_look_at_camera(torch.tensor([0.0, 0.03, 0.08]), direction, 0.8, 0.34, min(width, height))
    return replace(
        camera,
        principal_point=camera.principal_point.new_tensor([width / 2 + 7.5, height / 2 - 4]),
        width=width,
        height=height,
    )


def write_shots(directory):
    torch.manual_seed(0)
    directory, head = Path(directory), load_builtin_head()
    rng = np.random.default_rng(0)

    for frame_number in range(1001, 1009):
        write_png(directory / f"plate/frame.{frame_number}.png", rng.integers(0, 256, (96, 128, 3), np.uint8))
    track = make_random_track(head, [1002, 1003, 1004, 1007, 1008], make_camera(128, 96), 0.1, 0.12)
    plate = open_plate(directory / "plate/frame.####.png", (1002, 1008))
    save_shot(directory / "tracked", head, track, plate)
    avatar = make_striped_avatar(head, head.compute_neutral_vertices(torch.randn_like(track.identity)), 12_000)
    save_shot(directory / "trained", head, track, plate, avatar)

    flame_head = make_flame_like_head(head)
    gray_frames = np.arange(30, 230, 20, np.uint8)[:, None, None, None] * np.ones((128, 96, 3), np.uint8)
    write_video(directory / "gray.mp4", gray_frames, Fraction(30000, 1001))
    track = make_random_track(flame_head, range(2, 8), make_camera(96, 128, (0.3, 0.2, 1.0)), 1.5, 0.5)
    track.performance.expression[1, :3] = torch.tensor([14.0, -23.0, 9.0])
    avatar = make_striped_avatar(flame_head, track.neutral_vertices, 9_000)
    save_shot(directory / "flame", flame_head, track, open_plate(directory / "gray.mp4", (2, 7)), avatar)
    save_shot(directory / "plateless", flame_head, track)
    write_speech_inputs(directory)


def write_long_shot(directory, head_type, frame_count, gaussian_count):
    torch.manual_seed(0)
    head = make_flame_like_head(load_builtin_head()) if head_type == "flame" else load_builtin_head()
    track = make_random_track(head, range(int(frame_count)), make_camera(1920, 1080), 0.1, 0.1)
    avatar = make_striped_avatar(head, track.neutral_vertices, int(gaussian_count))
    selected_indices = torch.randperm(len(avatar.face_weights))[: int(gaussian_count)].sort().values
    gaussians, face_weights = avatar.gaussians[selected_indices], avatar.face_weights[selected_indices]
    save_shot(Path(directory), head, track, avatar=replace(avatar, gaussians=gaussians, face_weights=face_weights))


def write_clip_and_photo(directory, frame_count="6", image_size="256"):
    from gswap_core import demo

    shot = demo.render_shot(int(frame_count), int(image_size), speed=3)
    demo.write_plate(Path(directory, "clip é"), shot)
    demo.write_portrait(Path(directory, "photo.png"), 320)
    source_portrait = demo.render_portrait(int(image_size), demo.SOURCE).frames[0]
    for frame_number, frame in enumerate(shot.frames[:3]):
        write_png(Path(directory, f"two.{frame_number:04}.png"), np.hstack([source_portrait, frame]))


def write_speech_inputs(directory):
    """Write speech.wav, a tone that starts at 0.2 s, and jaw.onnx, a model that maps audio amplitude to `jawOpen`."""
    import onnx
    from scipy.io import wavfile

    sample_times = np.arange(16000) / 16000
    samples = 16000 * np.sin(2000 * sample_times) * (sample_times > 0.2)
    wavfile.write(Path(directory, "speech.wav"), 16000, samples.astype(np.int16))
    model_text = """<ir_version: 7, opset_import: ["": 11]> jaw (float[1, N] audio) => (float[1, T, 1] weights) {
        amplitude = Abs (audio)
        channels = Unsqueeze <axes = [1]> (amplitude)
        envelope = AveragePool <kernel_shape = [533], strides = [533]> (channels)
        weights = Transpose <perm = [0, 2, 1]> (envelope) }"""
    onnx.save(onnx.parser.parse_model(model_text), Path(directory, "jaw.onnx"))
    Path(directory, "config.json").write_text('{"blendshape_names": ["jawOpen"]}')


def evaluate_shot(directory, output_path, animation_path=None):
    """Save the core's vertices, projections, splats and renders for each frame to `output_path`.

    If `animation_path` is None, the shot's track is evaluated.
    """
    with open_shot(Path(directory)) as shot:
        head, track = shot.head(), shot.track()
        avatar = (
            shot.swapped() if shot.is_up_to_date("swapped") else shot.avatar() if shot.is_up_to_date("avatar") else None
        )
    animation = read_animation(Path(animation_path), shot) if animation_path else Animation.tracked(track)
    shaped_head = avatar.rig(head) if avatar else replace(head, template=track.neutral_vertices)
    frame_results = []
    for frame_index, frame_number in enumerate(animation.frame_numbers):
        mesh = pose_mesh(shaped_head, animation.performance[[frame_index]])
        camera = animation.cameras[frame_index]
        pixels = camera.project_points(mesh.vertices)[:, :2]
        frame_results.append({"frame_numbers": frame_number, "vertices": mesh.vertices, "pixels": pixels})
        if avatar:
            image = draw(avatar.gaussians, mesh, camera, avatar.face_weights[:, None])
            frame_results[-1] |= transform_gaussians(avatar.gaussians, mesh, camera)._asdict()
            frame_results[-1] |= {"image": image[..., [0, 1, 2, 4]], "matte": image[..., 3]}
    arrays = {key: torch.stack([result[key] for result in frame_results]).numpy() for key in frame_results[0]}
    np.savez(output_path, **arrays)


if __name__ == "__main__":
    for name, *arguments in map(json.loads, sys.stdin):
        globals()[name](*arguments)
        print("done", flush=True)
