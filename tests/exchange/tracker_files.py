"""Writers of test files in each third-party tracker's format.

Each track writer returns the track's path and the expected pixel coordinates of the vertices in the plate.
"""

import json
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from gswap_core.plate import write_video

from ..head.flame_files import build_flame_arrays, compute_smplx_vertices

WIDTH, HEIGHT = 1280, 720


@dataclass
class FlameSequence:
    shape: np.ndarray
    expression: np.ndarray
    pose: np.ndarray
    translation: np.ndarray
    offset: np.ndarray

    def __len__(self):
        return len(self.pose)

    def compute_vertices(self):
        flame_offsets = self.offset[: len(build_flame_arrays()["v_template"])]
        return compute_smplx_vertices(self.shape, self.expression, self.pose, flame_offsets) + self.translation[:, None]

    def to_arrays(self, frame_indices=slice(None)):
        poses = zip(
            ("rotation", "neck_pose", "jaw_pose", "eyes_pose"),
            np.split(self.pose[frame_indices], [3, 6, 9], 1),
            strict=True,
        )
        per_frame_arrays = {"expr": self.expression[frame_indices], "translation": self.translation[frame_indices]}
        arrays = dict(poses) | per_frame_arrays | {"shape": self.shape, "static_offset": self.offset[None]}
        return {key: values.astype(np.float32) for key, values in arrays.items()}


def make_random_sequence(frame_count=4):
    rng = np.random.default_rng(frame_count)
    offset = np.vstack([0.002 * np.sin(40 * build_flame_arrays()["v_template"][:, ::-1]), np.ones((120, 3))])
    pose, translation = rng.normal(0, 0.15, (frame_count, 15)), rng.normal(0.03, 0.02, (frame_count, 3))
    return FlameSequence(rng.normal(0, 0.7, 300), rng.normal(0, 0.7, (frame_count, 100)), pose, translation, offset)


def write_blank_plate(directory, frame_count, frame_rate=25, size=(WIDTH, HEIGHT)):
    write_video(
        directory / "video.mp4", [np.zeros((size[1], size[0], 3), np.uint8)] * frame_count, Fraction(frame_rate)
    )
    return directory / "video.mp4"


def project_opengl_points(camera_points, focal_px, cx, cy):
    x, y, z = np.moveaxis(camera_points, -1, 0)
    return np.stack([cx + focal_px * x / -z, cy - focal_px * y / -z], -1)


def rotvec_to_6d(rotvecs):
    """Return the first two rows of the rotation matrix, scaled and skewed like unconstrained optimizer output."""
    first_row, second_row, _ = np.moveaxis(Rotation.from_rotvec(rotvecs).as_matrix(), -2, 0)
    return np.hstack([1.3 * first_row, 0.8 * second_row + 0.2 * first_row]).reshape(1, -1).astype(np.float32)


def write_vhap_raw_track(directory, sequence):
    """Write a raw VHAP track at half resolution. VHAP's camera is always centered, so the head is off center."""
    (directory / "2024-01-01_00-00-00").mkdir()
    metadata = {"focal_length": [1.4], "image_size": [HEIGHT // 2, WIDTH // 2], "n_processed_frames": len(sequence)}
    timestep_ids = [f"{frame_index:06}" for frame_index in range(len(sequence))]
    np.savez(
        directory / "2024-01-01_00-00-00/tracked_flame_params_30.npz",
        **sequence.to_arrays(),
        **metadata,
        timestep_id=timestep_ids,
    )
    np.savez(directory / "2024-01-01_00-00-00/tracked_flame_params_9.npz", stale=[0])
    return directory, project_opengl_points(sequence.compute_vertices() - [0, 0, 1], 1.4 * WIDTH, WIDTH / 2, HEIGHT / 2)


def write_vhap_export(directory, sequence, camera_ids=("0",)):
    (directory / "flame_param").mkdir()
    world_from_camera = np.eye(4)
    world_from_camera[:3, :3] = Rotation.from_rotvec([0.1, 0.2, -0.1]).as_matrix()
    world_from_camera[:3, 3] = [0.25, -0.1, 0.9]
    frames = []
    for frame_index in range(len(sequence)):
        np.savez(directory / f"flame_param/{frame_index:05}.npz", **sequence.to_arrays([frame_index]))
        frames += [
            {
                "timestep_index": frame_index,
                "timestep_index_original": frame_index,
                "timestep_id": f"{frame_index:06}",
                "camera_id": camera_id,
                "fl_x": 800.0,
                "fl_y": 800.0,
                "cx": 350.0 + 9 * camera_index,
                "cy": 160.0,
                "w": WIDTH // 2,
                "h": HEIGHT // 2,
                "transform_matrix": world_from_camera.tolist(),
                "flame_param_path": f"flame_param/{frame_index:05}.npz",
            }
            for camera_index, camera_id in enumerate(camera_ids)
        ]
    stale_intrinsics = {"fl_x": 512, "fl_y": 512, "cx": 0, "cy": 0}
    (directory / "transforms.json").write_text(json.dumps({"frames": frames[::-1]} | stale_intrinsics))
    camera_points = (sequence.compute_vertices() - world_from_camera[:3, 3]) @ world_from_camera[:3, :3]
    return directory, 2 * project_opengl_points(camera_points, 800, 350, 160)


def write_gaussian_avatars_track(directory, sequence):
    """Write a GaussianAvatars model, and the VHAP training dataset that contains its camera."""
    _, pixels = write_vhap_export(directory, sequence)
    (directory / "model/point_cloud/iteration_600000").mkdir(parents=True)
    zero_offsets = np.zeros((len(sequence), *sequence.offset.shape), np.float32)
    np.savez(
        directory / "model/point_cloud/iteration_600000/flame_param.npz",
        **sequence.to_arrays(),
        dynamic_offset=zero_offsets,
    )
    return directory / "model", pixels


def write_plain_track(directory, sequence):
    camera_from_world = np.diag([1.0, -1, -1, 1])
    camera_from_world[:3, 3] = 0.1, 0.05, 0.8
    camera = {
        "camera_from_world": camera_from_world,
        "focal_px": 1500,
        "centre_px": [500, 300],
        "image_size": [HEIGHT, WIDTH],
    }
    np.savez(directory / "track.npz", **sequence.to_arrays(), **camera)
    camera_points = sequence.compute_vertices() + np.array([0.1, -0.05, -0.8])
    return directory / "track.npz", project_opengl_points(camera_points, 1500, 500, 300)


def _make_flame_parameters(sequence, frame_index):
    eyes = np.hstack([rotvec_to_6d(sequence.pose[frame_index, 9:12]), rotvec_to_6d(sequence.pose[frame_index, 12:])])
    arrays = {"exp": sequence.expression[[frame_index]], "shape": sequence.shape[None], "eyelids": np.zeros((1, 2))}
    return arrays | {"eyes": eyes, "jaw": rotvec_to_6d(sequence.pose[frame_index, 6:9])}


def write_metrical_track(directory, sequence):
    """Write a metrical-tracker track, which stores the head motion in the camera extrinsics.

    The crop is 600 by 700 pixels, padded to a square.
    """
    (directory / "checkpoint").mkdir()
    torch.save(np.array([400, 1000, 10, 710]), directory / "bbox.pt")
    pixels = []
    local_meshes = compute_smplx_vertices(sequence.shape, sequence.expression, sequence.pose * (np.arange(15) >= 6))
    for frame_index, local_vertices in enumerate(local_meshes):
        rotation = np.diag([1, -1, -1]) @ Rotation.from_rotvec(sequence.pose[frame_index, :3]).as_matrix()
        translation = sequence.translation[frame_index] + [0, 0, 1.2]
        intrinsics = np.array([[2000, 0, 230], [0, 2000, 275.0], [0, 0, 1]])
        camera = {"R": rotation[None], "t": translation[None], "K": intrinsics[None]}
        frame = {
            "flame": _make_flame_parameters(sequence, frame_index),
            "opencv": camera,
            "img_size": np.array([512, 512]),
        }
        torch.save(
            frame | {"frame_id": f"{frame_index:05}", "global_step": 7},
            directory / f"checkpoint/{frame_index:05}.frame",
        )
        projected = (local_vertices @ rotation.T + translation) @ intrinsics.T
        pixels.append(projected[:, :2] / projected[:, 2:] * 700 / 512 + [350, 10])
    return directory, np.array(pixels)


def write_pixel3dmm_track(directory, sequence, focal_increment=0.0):
    (directory / "checkpoint").mkdir()
    np.save(directory / "crop_ymin_ymax_xmin_xmax.npy", [60, 700, 500, 1140])
    pixels = []
    local_meshes = compute_smplx_vertices(sequence.shape, sequence.expression, sequence.pose * (np.arange(15) >= 3))
    for frame_index, local_vertices in enumerate(local_meshes):
        head_pose = {
            "neck": rotvec_to_6d(sequence.pose[frame_index, 3:6]),
            "R": rotvec_to_6d(sequence.pose[frame_index, :3]),
            "t": sequence.translation[[frame_index]],
        }
        intrinsics = {
            "fl": np.array([[3.6 + focal_increment * frame_index]]),
            "pp": np.array([[-0.1, 0.07 + focal_increment * frame_index / 10]]),
        }
        camera = {"R_base_0": np.eye(3)[None], "t_base_0": np.array([[0, 0, -1.0]])} | intrinsics
        frame = {
            "flame": _make_flame_parameters(sequence, frame_index) | head_pose,
            "camera": camera,
            "img_size": np.array([256, 256]),
        }
        torch.save(
            frame | {"frame_id": frame_index, "global_step": 7}, directory / f"checkpoint/{frame_index:05}.frame"
        )
        world_vertices = (
            Rotation.from_rotvec(sequence.pose[frame_index, :3]).apply(local_vertices)
            + sequence.translation[frame_index]
        )
        crop_pixels = project_opengl_points(
            world_vertices - [0, 0, 1], intrinsics["fl"].item() * 256, *128.5 * (1 + intrinsics["pp"][0])
        )
        pixels.append(crop_pixels * 640 / 256 + [500, 60])
    return directory, np.array(pixels)
