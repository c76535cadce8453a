"""Tests of the Triton kernels against the CPU kernels, on CUDA if available and otherwise in Triton's interpreter."""

import math
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from gswap_core import progress, splat
from gswap_core.splat import backend, cpu
from gswap_core.utils.tensors import to_device

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
gpu = pytest.importorskip("gswap_core.splat.gpu")
# Triton's interpreter also evaluates masked lanes, which causes numpy runtime warnings.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def backend_runner(forward_backward_runner):
    """Return a function that runs an autograd function on the GPU and CPU back ends.

    Its `build_arguments` parameter maps the differentiable inputs to the full argument list.
    """

    def run_on_both_backends(function_name, build_arguments, *inputs):
        def run_on_gpu(*leaves):
            outputs = getattr(gpu, function_name).apply(*to_device(build_arguments(*leaves), DEVICE))
            return to_device(outputs, torch.device("cpu"))

        def run_on_cpu(*leaves):
            return getattr(cpu, function_name).apply(*build_arguments(*leaves))

        return forward_backward_runner(run_on_gpu, *inputs), forward_backward_runner(run_on_cpu, *inputs)

    return run_on_both_backends


@pytest.fixture
def rasterizer_runner(backend_runner):
    def rasterize_on_both_backends(splats, camera):
        return backend_runner("Rasterize", lambda *tensors: (camera, *tensors), torch.zeros(len(splats[0]), 2), *splats)

    return rasterize_on_both_backends


@pytest.mark.parametrize(
    ("seed", "gaussian_count", "width", "height", "channel_count"),
    [(0, 200, 21, 13, 3), (1, 33, 1, 9, 1), (2, 60, 16, 8, 8)],
)
def test_image_and_gradients_match_cpu(
    scene_factory, rasterizer_runner, assert_tensors_close, seed, gaussian_count, width, height, channel_count
):
    assert_tensors_close(
        *rasterizer_runner(*scene_factory(seed, gaussian_count, width, height, channel_count)), tolerance=2e-3
    )


def test_multiple_scans_with_saturated_pixels_match_cpu(scene_factory, rasterizer_runner, assert_tensors_close):
    (means, quats, scales, opacities, colors), camera = scene_factory(3, 9000, 10, 8)
    actual, expected = rasterizer_runner((means, quats, scales, opacities * (torch.rand(9000) < 0.06), colors), camera)
    assert 0.1 < (actual[0][..., 3] > 0.999).float().mean() < 0.9
    assert_tensors_close(actual, expected, tolerance=2e-3)


def test_non_finite_gaussians_are_culled(scene_factory, rasterizer_runner, assert_tensors_close):
    splats, camera = scene_factory(4, 60, 12, 9)
    for row in range(12):
        splats[row % 4][row] = (math.nan, math.inf, -math.inf)[row // 4]
    assert_tensors_close(*rasterizer_runner(splats, camera), tolerance=2e-3)


def test_empty_input_gives_transparent_image(scene_factory, rasterizer_runner):
    image, *_ = rasterizer_runner(*scene_factory(5, 0, 9, 9))[0]
    assert image.shape == (9, 9, 4) and not image.any()


def test_binding_matches_cpu(backend_runner, assert_tensors_close):
    torch.manual_seed(0)
    frames = torch.randn(40, 8)
    triangles = torch.randint(40, (300,))
    view_arguments = (torch.randn(3), torch.randn(3, 4))
    frames[:, 7].abs_()
    local_parameters = [torch.randn(300, *shape) for shape in ((3,), (4,), (3,), (), (4, 3))]
    assert_tensors_close(
        *backend_runner(
            "Bind", lambda leaf, *tensors: (leaf, triangles, *tensors, *view_arguments), frames, *local_parameters
        )
    )
    assert_tensors_close(
        *backend_runner("Bind", lambda *tensors: (frames, triangles, *tensors, *view_arguments), *local_parameters)
    )


@pytest.mark.parametrize("size", [(19, 14), (1, 3)])
def test_photometric_loss_matches_cpu(backend_runner, assert_tensors_close, size):
    torch.manual_seed(0)
    rendered, target = torch.rand(2, *size, 4) ** 3
    constant_inputs = target, torch.rand(3), torch.rand(size), 0.2
    assert_tensors_close(*backend_runner("PhotometricLoss", lambda leaf: (leaf, *constant_inputs), rendered))


def test_binding_penalty_matches_cpu(backend_runner, assert_tensors_close):
    torch.manual_seed(0)
    parameters, limits = torch.randn(2, 300, 3), 2 * torch.rand(2, 300)
    assert_tensors_close(*backend_runner("BindingPenalty", lambda *tensors: (*tensors, *limits), *parameters))


class MessageRecorder(progress.Listener, list):
    note = list.append


@pytest.fixture
def logged_messages(monkeypatch):
    """Simulate an available CUDA device, and yield the list of logged messages."""
    run_self_test, is_available = backend._run_self_test, torch.cuda.is_available

    def run_self_test_on_test_device(_):
        with patch.object(torch.cuda, "is_available", is_available):
            run_self_test(DEVICE)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(backend, "_run_self_test", run_self_test_on_test_device)
    backend._is_triton_usable.cache_clear()
    with progress.listening(recorder := MessageRecorder()):
        yield recorder
    backend._is_triton_usable.cache_clear()


def test_select_device_returns_cuda_when_self_test_passes(logged_messages):
    with torch.no_grad():
        assert splat.select_device().type == "cuda"
    assert logged_messages == []


def test_select_device_returns_cpu_on_gradient_mismatch(logged_messages, monkeypatch):
    original_apply = gpu.PhotometricLoss.apply
    monkeypatch.setattr(gpu.PhotometricLoss, "apply", lambda *arguments: 1.1 * original_apply(*arguments))
    assert splat.select_device().type == "cpu"
    assert len(logged_messages) == 1 and "differ" in logged_messages[0]


def test_select_device_returns_cpu_and_logs_once_without_triton(logged_messages, monkeypatch):
    monkeypatch.setitem(sys.modules, "gswap_core.splat.gpu", None)
    assert [splat.select_device().type for _ in range(2)] == ["cpu", "cpu"]
    assert len(logged_messages) == 1 and "pip install" in logged_messages[0]


def test_select_device_returns_cpu_on_compilation_error(logged_messages, monkeypatch):
    def raise_compiler_error(*_):
        raise RuntimeError("Failed to find C compiler.\nMore")

    monkeypatch.setattr(gpu.Bind, "apply", raise_compiler_error)
    assert splat.select_device().type == "cpu"
    (message,) = logged_messages
    assert "Failed to find C compiler" in message and "\n" not in message


COMPILE_SCRIPT = """
import torch, triton
from unittest.mock import Mock
from triton.backends.compiler import GPUTarget
from gswap_core.splat import gpu, self_test

triton.runtime.driver.set_active(Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=int))

def make_compiling_launcher(kernel, grid):
    return lambda *args, **kwargs: print(kernel, len(kernel.warmup(*args, grid=grid, **kwargs).asm["cubin"]) > 0)

triton.runtime.KernelInterface.__getitem__ = make_compiling_launcher
self_test._compute_parameter_updates(gpu, torch.device("cpu"))
"""


def test_all_kernels_compile_for_h100():
    """Compile every kernel to a cubin, because Triton's interpreter accepts code that its compiler rejects."""
    subprocess_options = {"env": os.environ | {"TRITON_INTERPRET": "0"}, "text": True}
    output_lines = set(
        subprocess.check_output([sys.executable, "-c", COMPILE_SCRIPT], **subprocess_options).splitlines()
    )
    kernel_count = sum(file.read_text().count("\n@jit_kernel\n") for file in Path(gpu.__file__).parent.glob("*.py"))
    assert len(output_lines) == kernel_count and all(line.endswith("True") for line in output_lines)
