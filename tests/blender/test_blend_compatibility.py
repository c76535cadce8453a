"""Compatibility tests for a .blend file that release 0.1.0 saved in Blender 5.2. Never regenerate that file."""

import shutil

import bpy
import numpy as np
import pytest
from harness import REPOSITORY_ROOT, get_world_vertices, import_shot, read_image, read_shot, render_frame


@pytest.fixture
def project_directory(tmp_path):
    directory = shutil.copytree(REPOSITORY_ROOT / "tests/pipeline/fixtures/format1", tmp_path / "job")
    bpy.ops.wm.open_mainfile(
        filepath=str(shutil.copy(REPOSITORY_ROOT / "tests/fixtures/format1/scene.blend", directory))
    )
    return directory


def measure_jaw_displacement(rig):
    """Return the increase, from frame 0 to frame 1, of the distance between the jaw centroid and the highest vertex."""
    distances = []
    for frame in (0, 1):
        bpy.context.scene.frame_set(frame)
        points = get_world_vertices(rig.gswap.head)
        jaw_vertex_indices = [
            vertex.index
            for vertex in rig.gswap.head.data.vertices
            if any(vertex_group.group == 2 and vertex_group.weight > 0.9 for vertex_group in vertex.groups)
        ]
        distances.append(np.linalg.norm(points[jaw_vertex_indices].mean(0) - points[points[:, 1].argmax()]))
    return distances[1] - distances[0]


def test_legacy_blend_file_renders_keyframes_over_plate(project_directory):
    rig = bpy.data.objects["take"]
    assert measure_jaw_displacement(rig) > 0.005 and rig["jaw_open"] == pytest.approx(0.25)
    plate = read_image(project_directory / "plate" / "0001.png")
    changed_mask = (render_frame(sample_count=2, suffix=".png")[..., :3] != plate).any(-1)
    assert changed_mask[110:150, 110:150].mean() > 0.8 and not changed_mask[:, :24].any()


def test_legacy_blend_file_remaps_shot_path_and_supports_reimport(project_directory):
    rig = bpy.data.objects["take"]
    initial_displacement = measure_jaw_displacement(rig)
    assert bpy.context.scene.gswap.directory == str(project_directory / "take.shot") and bpy.ops.gswap.deliver.poll()
    assert rig.gswap.track_digest == read_shot(project_directory / "take.shot").track.digest
    assert import_shot(project_directory / "take.shot") == rig
    assert measure_jaw_displacement(rig) == pytest.approx(initial_displacement, abs=1e-6)
