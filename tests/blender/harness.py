"""Helpers for tests and benchmarks that install the built extension into the bpy module and read its results."""

import atexit
import functools
import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
ADDON_MODULE = "bl_ext.user_default.gaussianswap"
_temporary_directory = tempfile.TemporaryDirectory(prefix="gswap-tests-")
SCRATCH_DIRECTORY = Path(_temporary_directory.name)
# Set BLENDER_USER_RESOURCES before importing bpy, so that the user's preferences and extensions are not modified.
assert "bpy" not in sys.modules
os.environ["BLENDER_USER_RESOURCES"] = str(SCRATCH_DIRECTORY)

import bpy  # noqa: E402
import numpy as np  # noqa: E402

bpy.utils.expose_bundled_modules()
import OpenImageIO  # noqa: E402

HAS_NATIVE_SPLATS = bpy.app.version >= (5, 3)
CORE_FROM_BLENDER = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])


def install_extension():
    """Build and install the extension, and return the path of its zip archive."""
    build_result = subprocess.run(
        [sys.executable, REPOSITORY_ROOT / "build.py", "--out", SCRATCH_DIRECTORY], check=True, capture_output=True
    )
    path = build_result.stdout.decode().strip()
    bpy.ops.extensions.package_install_files(filepath=path, repo="user_default", enable_on_install=True)
    return Path(path)


def import_addon_module(name=""):
    return importlib.import_module(f"{ADDON_MODULE}.{name}".rstrip("."))


@functools.cache
def _get_core_process():
    """Return the cached core worker process. It is shared because importing torch is slower than any single call."""
    command = [os.environ["GSWAP_PYTHON"], Path(__file__).with_name("core_worker.py")]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def call_core_worker(*arguments):
    core_process = _get_core_process()
    print(json.dumps([*map(str, arguments)]), file=core_process.stdin, flush=True)
    if "done\n" not in core_process.stdout:
        _get_core_process.cache_clear()
        raise RuntimeError(f"core_worker.{arguments[0]} failed")


@atexit.register
def _stop_core_process():
    if _get_core_process.cache_info().currsize:
        _get_core_process().communicate()


def read_shot(directory):
    return import_addon_module("shot").read_shot(directory)


def save_animation(path, rig, directory, frame_numbers):
    import_addon_module("scene.bake").save_animation(path, bpy.context, rig, read_shot(directory), frame_numbers)


def compute_core_result(directory, rig=None, frame_numbers=()):
    """Return the core's reference arrays for the shot in `directory`, indexed by frame along the first axis.

    If `rig` is given, its animation baked at `frame_numbers` is evaluated instead of the shot's track.
    """
    output_path, animation_path = SCRATCH_DIRECTORY / "result.npz", SCRATCH_DIRECTORY / "animation.npz"
    if rig:
        save_animation(animation_path, rig, directory, frame_numbers)
    call_core_worker("evaluate_shot", directory, output_path, *([animation_path] if rig else []))
    with np.load(output_path) as arrays:
        return dict(arrays)


def import_shot(directory, **options):
    assert bpy.ops.gswap.import_shot(directory=str(directory), **options) == {"FINISHED"}
    return bpy.context.view_layer.objects.active


def insert_keyframes(rig, frame, **values):
    for name, value in values.items():
        rig[name] = float(value)
        rig.keyframe_insert(f'["{bpy.utils.escape_identifier(name)}"]', frame=frame)


def get_evaluated_object(obj):
    return obj.evaluated_get(bpy.context.evaluated_depsgraph_get())


def read_attribute(data, name):
    attribute = data.attributes[name]
    fields_by_type = {"FLOAT": ("value", 1), "QUATERNION": ("value", 4), "FLOAT2": ("vector", 2)}
    field, component_count = fields_by_type.get(attribute.data_type, ("vector", 3))
    flat_values = np.empty(len(attribute.data) * component_count, np.float32)
    attribute.data.foreach_get(field, flat_values)
    return flat_values.reshape(-1, component_count)


def transform_to_world(obj, points):
    """Transform `points` from the local space of `obj` to world space, in the core's axes."""
    matrix = np.array(obj.matrix_world)
    return (points @ matrix[:3, :3].T + matrix[:3, 3]) @ CORE_FROM_BLENDER.T


def get_world_vertices(head):
    head = get_evaluated_object(head)
    return transform_to_world(head, read_attribute(head.data, "position"))


def get_splat_centers(rig):
    splats = get_evaluated_object(rig.gswap.splats)
    geometry = splats.evaluated_geometry()
    if HAS_NATIVE_SPLATS:
        return transform_to_world(splats, read_attribute(geometry.pointcloud, "position"))
    return transform_to_world(splats, read_attribute(geometry.mesh, "position").reshape(-1, 4, 3).mean(1))


def project_points(points):
    """Project `points` with Blender's projection matrix to pixel coordinates whose origin is the top left corner."""
    scene, depsgraph = bpy.context.scene, bpy.context.evaluated_depsgraph_get()
    camera, size = get_evaluated_object(scene.camera), (scene.render.resolution_x, scene.render.resolution_y)
    matrix = camera.calc_matrix_camera(depsgraph, x=size[0], y=size[1]) @ camera.matrix_world.normalized().inverted()
    clip_coordinates = np.pad(points @ CORE_FROM_BLENDER, ((0, 0), (0, 1)), constant_values=1) @ np.array(matrix).T
    return (clip_coordinates[:, :2] / clip_coordinates[:, 3:] * (1, -1) + 1) / 2 * size


def measure_max_errors(result, head, rig=None):
    """Return the maximum position error in meters and projection error in pixels, over all frames of `result`.

    The position error covers the vertices of `head` and, if `rig` is given, its splats. The projection error covers
    only the vertices.
    """
    position_errors, pixel_errors = [], []
    for frame_index, frame_number in enumerate(result["frame_numbers"].tolist()):
        bpy.context.scene.frame_set(frame_number)
        points = get_world_vertices(head)
        position_errors.append(points - result["vertices"][frame_index])
        position_errors += [get_splat_centers(rig) - result["means"][frame_index]] if rig else []
        pixel_errors.append(project_points(points) - result["pixels"][frame_index])
    max_error_meters, max_error_px = (
        np.linalg.norm(np.concatenate(errors), axis=1).max() for errors in (position_errors, pixel_errors)
    )
    print(f"Maximum errors: {1000 * max_error_meters:.4f} mm, {max_error_px:.4f} px")
    return max_error_meters, max_error_px


def read_image(path):
    """Read the image at `path` as float32 for an EXR file, or else as uint8."""
    return OpenImageIO.ImageBuf(str(path)).get_pixels("float" if Path(path).suffix == ".exr" else "uint8")


def render_frame(engine="CYCLES", sample_count=16, suffix=".exr"):
    scene = bpy.context.scene
    scene.render.engine, scene.cycles.use_denoising = engine, False
    scene.cycles.samples = scene.eevee.taa_render_samples = sample_count
    scene.render.image_settings.file_format = "OPEN_EXR" if suffix == ".exr" else "PNG"
    path = Path(tempfile.mkdtemp(dir=SCRATCH_DIRECTORY), f"render{suffix}")
    scene.render.filepath = str(path)
    bpy.ops.render.render(write_still=True)
    return read_image(path)


def compute_face_psnr(image, result, frame_index):
    """Return the PSNR in dB between `image` and the core's render of `frame_index` in `result`.

    It is computed on sRGB values inside the face matte, after 4 x 4 box downsampling.
    """

    def downsample_image(pixels):
        row_count, column_count = pixels.shape[0] // 4, pixels.shape[1] // 4
        return pixels[: row_count * 4, : column_count * 4].reshape(row_count, 4, column_count, 4, -1).mean((1, 3))

    def to_downsampled_srgb(linear):
        linear = downsample_image(linear)[..., :3].clip(0, 1)
        return np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)

    face_mask = downsample_image(result["matte"][frame_index])[..., 0] > 0.5
    assert face_mask.sum() > 30
    errors = to_downsampled_srgb(image) - to_downsampled_srgb(result["image"][frame_index])
    return -10 * np.log10(np.square(errors)[face_mask].mean())
