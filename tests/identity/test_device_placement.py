"""Tests that each training step uses only tensors on its device.

torch's meta device, whose tensors have shapes but no values, substitutes for a GPU.
"""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gswap_core.avatar import trainer
from gswap_core.avatar.reconstruct import reconstruct
from gswap_core.identity import finetune, refine, transfer
from gswap_core.jobs.identity import Source
from gswap_core.networks.encoders import load_encoders
from gswap_core.networks.store import ModelPaths
from gswap_core.presets import PRESETS
from gswap_core.track.source_photos import fit_source_heads
from gswap_core.utils.tensors import to_device

triton = pytest.importorskip("triton")
META_DEVICE = torch.device("meta")


class RejectHostTensorsMode(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        assert all(tensor.is_meta or tensor.ndim == 0 for tensor in tensors), operator
        return operator(*args, **kwargs or {})


class StepCaptured(Exception):
    """Raised after a step has run under the constraints of CUDA graph capture.

    Reading a meta tensor's values, or computing a shape that depends on them, raises a different exception first.
    """


@pytest.fixture(autouse=True)
def meta_device_patches(monkeypatch):
    def mock_capture_cuda_graph(step, device):
        def capture_step(*args):
            args = to_device(args, device)
            step(*args)
            with RejectHostTensorsMode():
                assert step(*args).is_meta
            raise StepCaptured

        return capture_step

    def mock_kernel_launch(*args, **kwargs):
        assert all(value.is_meta for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor))

    monkeypatch.setattr(triton.runtime.KernelInterface, "__getitem__", lambda *_: mock_kernel_launch)
    # Adam's fused kernel has no meta implementation either.
    monkeypatch.setattr(torch.optim.Adam, "step", lambda optimizer: mock_kernel_launch(optimizer.param_groups))
    for module in (trainer, refine):
        monkeypatch.setattr(module, "capture_cuda_graph", mock_capture_cuda_graph)


def test_reconstruction_step_uses_only_device_tensors(step_outputs):
    with pytest.raises(StepCaptured):
        reconstruct(
            step_outputs.head,
            step_outputs.footage,
            step_outputs.track,
            PRESETS["smoke"].avatar,
            torch.arange(2),
            device=META_DEVICE,
        )


@pytest.mark.parametrize("transfer_method", [transfer.transfer, finetune.finetune_identity])
def test_identity_step_uses_only_device_tensors(step_outputs, swapped_shot, transfer_method):
    fitted_sources = fit_source_heads(
        step_outputs.head, Source.read([swapped_shot.photo], "consent", ModelPaths()).face_crops
    )
    shot_data = (step_outputs.head, step_outputs.footage, step_outputs.track, step_outputs.avatar)
    encoders = load_encoders(ModelPaths(), META_DEVICE)
    with pytest.raises(StepCaptured):
        transfer_method(*shot_data, fitted_sources, encoders, PRESETS["smoke"].identity, device=META_DEVICE)
