import os
import pickle

import av
import numpy as np
import pytest
import roma
import torch

from gswap_core.errors import UserError
from gswap_core.exchange.alignment import align_track_to_plate, convert_track
from gswap_core.exchange.data import Hints
from gswap_core.exchange.format_detection import read_track
from gswap_core.head.builtin import load_builtin_head
from gswap_core.head.model import NECK, ROOT
from gswap_core.plate import open_plate
from gswap_core.utils.safe_pickle import read_pickle

from . import tracker_files as files

TRACK_WRITERS = [
    files.write_vhap_raw_track,
    files.write_vhap_export,
    files.write_gaussian_avatars_track,
    files.write_plain_track,
    files.write_metrical_track,
    files.write_pixel3dmm_track,
]


def import_aligned_track(head, path, plate_path, frame_range=None, **hints):
    imported_track = read_track(path, head, Hints(**hints))
    return align_track_to_plate(head, imported_track, open_plate(plate_path, frame_range), hints.get("crop"))


def compute_reprojection_errors(head, track, expected_pixels):
    vertices = head.pose_vertices(track.neutral_vertices, track.performance)[:, : head.source_vertex_count]
    return np.linalg.norm(track.camera.project_points(vertices)[..., :2].numpy() - expected_pixels, axis=2)


@pytest.mark.parametrize("write_track", TRACK_WRITERS)
def test_each_track_format_reprojects_onto_plate(tmp_path, flame_head, write_track, record_property):
    path, expected_pixels = write_track(tmp_path, files.make_random_sequence())
    camera_path = tmp_path / "transforms.json" if write_track is files.write_gaussian_avatars_track else None
    track = import_aligned_track(flame_head, path, files.write_blank_plate(tmp_path, 4), camera=camera_path)
    record_property("pixels", float(compute_reprojection_errors(flame_head, track, expected_pixels).max()))
    assert track.frame_numbers.tolist() == [0, 1, 2, 3]
    assert (track.camera.width, track.camera.height) == (files.WIDTH, files.HEIGHT)
    assert compute_reprojection_errors(flame_head, track, expected_pixels).max() < 0.01


def test_track_with_varying_intrinsics_reprojects_onto_plate(tmp_path, flame_head):
    path, expected_pixels = files.write_pixel3dmm_track(tmp_path, files.make_random_sequence(), focal_increment=0.03)
    track = import_aligned_track(flame_head, path, files.write_blank_plate(tmp_path, 4))
    assert np.median(compute_reprojection_errors(flame_head, track, expected_pixels), axis=1).max() < 0.5


def find_frames_selected_by_ffmpeg(path):
    with av.open(path) as container:
        stream, graph = container.streams.video[0], av.filter.Graph()
        graph.link_nodes(graph.add_buffer(template=stream), graph.add("fps", "25"), graph.add("buffersink")).configure()
        for frame_number, frame in enumerate(container.decode(stream)):
            labeled_frame = av.VideoFrame.from_ndarray(
                np.full((frame.height * 3 // 2, frame.width), frame_number, np.uint8), "yuv420p"
            )
            labeled_frame.pts, labeled_frame.time_base = frame.pts, frame.time_base
            graph.push(labeled_frame)
        graph.push(None)
        selected_frame_numbers = []
        with pytest.raises(EOFError):
            while True:
                selected_frame_numbers.append(int(graph.pull().to_ndarray()[0, 0]))
        return selected_frame_numbers


@pytest.mark.parametrize("frame_rate", [24, "24000/1001", 30, "30000/1001", 50, 60])
def test_retiming_inverts_resampling_to_25_fps(tmp_path, flame_head, frame_rate):
    plate = files.write_blank_plate(tmp_path, 61, frame_rate, (64, 36))
    selected_frame_numbers = find_frames_selected_by_ffmpeg(plate)
    sequence = files.make_random_sequence(len(selected_frame_numbers))
    sequence.translation[:, 0] = np.array(selected_frame_numbers) / 1000
    np.savez(
        tmp_path / "t.npz",
        **sequence.to_arrays(),
        timestep_id=selected_frame_numbers,
        focal_length=[1.0],
        image_size=[36, 64],
    )
    track = import_aligned_track(flame_head, tmp_path / "t.npz", plate)
    assert track.frame_numbers.tolist() == list(range(61))
    assert np.allclose(
        track.performance.translation[:, 0] * 1000,
        np.arange(61).clip(selected_frame_numbers[0], selected_frame_numbers[-1]),
        atol=1e-2,
    )


def test_partial_track_requires_frame_rate_and_preserves_gaps(tmp_path, flame_head):
    path, expected_pixels = files.write_metrical_track(tmp_path, files.make_random_sequence(5))
    (tmp_path / "checkpoint/00002.frame").unlink()
    plate = files.write_blank_plate(tmp_path, 20, 50)
    with pytest.raises(UserError, match="pass the track's frame rate as `track_rate`"):
        import_aligned_track(flame_head, path, plate)
    assert import_aligned_track(flame_head, path, plate, rate=25).frame_numbers.tolist() == [0, 1, 2, 6, 7, 8]
    track = import_aligned_track(flame_head, path, plate, (1, 3), rate=50)
    assert compute_reprojection_errors(flame_head, track, expected_pixels[[1, 3]]).max() < 0.01


def test_alignment_rejects_track_longer_than_plate(tmp_path, flame_head):
    path, _ = files.write_pixel3dmm_track(tmp_path, files.make_random_sequence())
    with pytest.raises(UserError, match="longer than the 3 frames"):
        import_aligned_track(flame_head, path, files.write_blank_plate(tmp_path, 3))


@pytest.mark.parametrize(
    ("write_track", "crop_file_name"),
    [(files.write_metrical_track, "bbox.pt"), (files.write_pixel3dmm_track, "crop_ymin_ymax_xmin_xmax.npy")],
)
def test_alignment_requires_crop_option_when_crop_file_is_missing(tmp_path, flame_head, write_track, crop_file_name):
    path, expected_pixels = write_track(tmp_path, files.make_random_sequence())
    plate = files.write_blank_plate(tmp_path, 4)
    crop_path = (tmp_path / crop_file_name).rename(tmp_path / "renamed_crop")
    with pytest.raises(UserError, match=f"pass the tracker's {crop_file_name} as `crop`"):
        import_aligned_track(flame_head, path, plate)
    track = import_aligned_track(flame_head, path, plate, crop=crop_path)
    assert compute_reprojection_errors(flame_head, track, expected_pixels).max() < 0.01


def test_multi_camera_track_requires_camera_id(tmp_path, flame_head):
    files.write_vhap_export(tmp_path, files.make_random_sequence(), camera_ids=("front", "side"))
    with pytest.raises(UserError, match="`camera_id`, from front, side"):
        read_track(tmp_path, flame_head, Hints())
    assert read_track(tmp_path, flame_head, Hints(camera_id="side")).cameras.principal_point[:, 0].tolist() == [359] * 4


def test_read_track_detects_format_from_content_and_pads_coefficients(tmp_path, flame_head):
    with (tmp_path / "track.dat").open("wb") as file:
        np.savez(file, shape=np.ones((1, 100)), expr=np.ones((3, 50)), eyelids=np.full((3, 2), 0.5))
    track = convert_track(flame_head, read_track(tmp_path / "track.dat", flame_head, Hints()))
    assert track.identity.tolist() == [1] * 100 + [0] * 200
    assert track.performance.expression[0].tolist() == [1] * 50 + [0] * 50 + [0.5] * 2
    assert (track.camera.project_points(track.neutral_vertices)[:, :2] - 512).abs().max() < 512


def test_real_pixel3dmm_track_matches_stored_joint_rotations(shared_directory, flame_head):
    directory = shared_directory / "tracks/pixel3dmm"
    track = convert_track(flame_head, read_track(directory, flame_head, Hints()))
    assert track.frame_numbers.tolist() == list(range(12))
    assert track.camera.focal_px == pytest.approx(3.594 * 256, abs=0.1)
    frames = [read_pickle(file) for file in sorted(directory.glob("checkpoint/*.frame"))]
    local_rotations = roma.rotvec_to_rotmat(track.performance.pose)
    accumulated_rotations = torch.cat(
        [local_rotations[:, [NECK]], local_rotations[:, [NECK]] @ local_rotations[:, 2:]], 1
    )
    assert np.allclose(accumulated_rotations, [frame["joint_transforms"][0, 1:, :3, :3] for frame in frames], atol=1e-5)
    assert np.allclose(
        local_rotations[:, ROOT], [frame["flame"]["R_rotation_matrix"][0] for frame in frames], atol=1e-5
    )
    landmarks = track.camera.project_points(
        flame_head.interpolate_landmarks(flame_head.pose_vertices(track.neutral_vertices, track.performance)[0])
    )
    assert (landmarks[:, :2] - 128).abs().max() < 128


@pytest.mark.parametrize("write_track", TRACK_WRITERS)
def test_read_track_rejects_truncated_files(tmp_path, flame_head, write_track):
    path, _ = write_track(tmp_path, files.make_random_sequence())
    for file in [*tmp_path.rglob("*.npz"), *tmp_path.rglob("00002.frame")]:
        os.truncate(file, file.stat().st_size // 2)
    with pytest.raises(UserError, match=r"\.(npz|frame): truncated"):
        read_track(path, flame_head, Hints())


@pytest.mark.parametrize("write_track", TRACK_WRITERS)
def test_read_track_rejects_flame_tracks_for_builtin_head(tmp_path, write_track):
    with pytest.raises(UserError, match=r"made for another head model.*`head`"):
        read_track(write_track(tmp_path, files.make_random_sequence())[0], load_builtin_head(), Hints())


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"static_offset": np.zeros((1, 17821, 3))}, "another head model: it has 17821 vertices"),
        ({"expr": np.zeros((4, 383))}, "another head model: it has 383 expression"),
        ({"expression_names": ["browDownLeft"]}, "another head model"),
        ({"jaw_pose": np.zeros((3, 3))}, r"`jaw_pose` has shape \(3, 3\), not \(4, 3\)"),
        ({"translation": np.full((4, 3), np.nan)}, "finite"),
        ({"frames": [0, 1, 1, 2]}, "not strictly increasing"),
        ({"fps": 0}, "outside the range 1 to 1000"),
        ({"shape": np.array([{}])}, "Object arrays cannot be loaded"),
        ({"focal_px": 1, "image_size": [9, 9], "camera_from_world": np.ones((4, 4))}, "not a rigid transform"),
        (
            {"focal_px": 1, "image_size": [9, 9], "camera_from_world": np.eye(4) - np.eye(4, k=1) * [0, 0, 0, 1]},
            "behind",
        ),
    ],
)
def test_import_rejects_invalid_parameters(tmp_path, flame_head, overrides, expected_message):
    np.savez(tmp_path / "track.npz", **files.make_random_sequence().to_arrays() | overrides)
    with pytest.raises(UserError, match=expected_message):
        convert_track(flame_head, read_track(tmp_path / "track.npz", flame_head, Hints()))


def test_read_track_rejects_pickle_that_references_class(tmp_path, flame_head):
    (tmp_path / "00000.frame").write_bytes(pickle.dumps({"flame": Hints()}))
    with pytest.raises(UserError, match=r"rejected, because it references .*Hints"):
        read_track(tmp_path, flame_head, Hints())


def test_read_track_rejects_unrecognized_and_missing_paths(tmp_path, flame_head):
    (tmp_path / "notes.txt").write_text("hello")
    for path, expected_message in (
        (tmp_path, "contains no meshes and no VHAP"),
        (tmp_path / "notes.txt", "known format"),
        (tmp_path / "x", "read"),
    ):
        with pytest.raises(UserError, match=expected_message):
            read_track(path, flame_head, Hints())
