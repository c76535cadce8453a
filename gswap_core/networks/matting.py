"""Person matting for a sequence of head-and-shoulders crops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np
import onnxruntime

from gswap_core.errors import UserError
from gswap_core.networks.boxes import RotatedBox
from gswap_core.networks.bundled_weights import read_weights
from gswap_core.networks.litert import LiteRtNetwork

MattingModel = Callable[[np.ndarray], np.ndarray]
"""A function from a uint8 sRGB image [S, S, 3] to a float32 alpha matte [S, S] in 0..1."""

# RVM segments at this resolution, the minimum that its authors recommend, and refines the edges at full resolution.
_RVM_COARSE_SIZE = 256
_RVM_STATE_NAMES = ("r1", "r2", "r3", "r4")


def load_matting_model(rvm_path: Path | None) -> AbstractContextManager[MattingModel]:
    """Load Robust Video Matting from the ONNX file `rvm_path`, or MediaPipe's selfie segmentation if it is None.

    RVM is recurrent: pass it the frames of one shot, in order and at a constant size.
    """
    return _load_selfie_segmentation() if rvm_path is None else _load_robust_video_matting(rvm_path)


@contextmanager
def _load_robust_video_matting(path: Path) -> Iterator[MattingModel]:
    session = _create_rvm_session(path)
    states = {f"{name}i": np.zeros((1, 1, 1, 1), np.float32) for name in _RVM_STATE_NAMES}
    output_names = ["pha", *(f"{name}o" for name in _RVM_STATE_NAMES)]

    def predict_alpha(frame: np.ndarray) -> np.ndarray:
        input_batch = np.ascontiguousarray(frame.transpose(2, 0, 1)[None], np.float32) / 255
        downsample_ratio = np.array([min(1, _RVM_COARSE_SIZE / max(frame.shape[:2]))], np.float32)
        alpha, *next_states = session.run(
            output_names, {"src": input_batch, "downsample_ratio": downsample_ratio, **states}
        )
        states.update(zip(list(states), next_states, strict=True))
        return alpha[0, 0].clip(0, 1)

    yield predict_alpha


def _create_rvm_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Disable spin-waiting between frames, which takes CPU time from decoding and landmark detection.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime errors share no narrower base class.
        raise UserError(f"{path} is damaged or is not an ONNX file") from error
    input_types = {value.name: value.type for value in session.get_inputs()}
    expected_inputs = ["src", "downsample_ratio", *(f"{name}i" for name in _RVM_STATE_NAMES)]
    if input_types != dict.fromkeys(expected_inputs, "tensor(float)"):
        raise UserError(
            f"{path} is not a float32 Robust Video Matting network: its inputs are {', '.join(input_types)}"
        )
    return session


@contextmanager
def _load_selfie_segmentation() -> Iterator[MattingModel]:
    import cv2

    network = LiteRtNetwork(read_weights("selfie_segmentation"))

    def predict_alpha(frame: np.ndarray) -> np.ndarray:
        (alpha,) = network.run_on_roi(frame, RotatedBox.from_image(frame), replicate_border=False)
        return cv2.resize(alpha[0], frame.shape[1::-1]).clip(0, 1)

    yield predict_alpha
