"""Inference with a pretrained audio-to-ARKit-blendshape ONNX network, such as wav2arkit."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from gswap_core import progress
from gswap_core.animate.audio import SAMPLE_RATE, split_into_windows
from gswap_core.animate.speech_encoder import FEATURE_FRAME_RATE, sample_at_times
from gswap_core.errors import UserError
from gswap_core.utils.array_reader import ArrayReader, wrap_read_errors


class BlendshapeNetwork:
    """An ONNX network from float32 audio [1, N] at 16 kHz to blendshape weights [1, T, B].

    The config.json file in the same directory lists the B blendshape names.
    """

    def __init__(self, path: Path) -> None:
        self._path, config_path = path, path.with_name("config.json")
        with wrap_read_errors(config_path):
            config = ArrayReader(config_path, json.loads(config_path.read_bytes()))
            self._blendshape_names = [str(name) for name in np.ravel(config.get_raw_value("blendshape_names"))]
        if "jawopen" not in map(str.lower, self._blendshape_names):
            raise UserError(f"{config_path}: `blendshape_names` must be ARKit names and include jawOpen")
        try:
            self._session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        # The exceptions of onnxruntime have no common base class other than Exception.
        except Exception as error:
            raise UserError(f"{path}: not a valid ONNX model ({str(error).splitlines()[0]})") from error

    def predict_curves(self, audio: np.ndarray, times: Tensor) -> dict[str, Tensor]:
        """Predict blendshape curves from `audio`, sampled at `times` and keyed by name."""
        windows, window_outputs = split_into_windows(audio, FEATURE_FRAME_RATE), []
        for window, output_slice in progress.report_progress(windows, "Encoding speech"):
            predicted = self._run_inference(window)
            # The network's frame rate is inferred from the length of its output.
            output_times = torch.arange(output_slice.start, output_slice.stop) / FEATURE_FRAME_RATE
            output_indices = output_times * len(predicted) * SAMPLE_RATE / len(window)
            window_outputs.append(predicted[output_indices.round().long().clamp(max=len(predicted) - 1)])
        return dict(zip(self._blendshape_names, sample_at_times(torch.cat(window_outputs), times).T, strict=True))

    def _run_inference(self, window: np.ndarray) -> Tensor:
        try:
            output = self._session.run(None, {self._session.get_inputs()[0].name: window[None]})[0]
        except Exception as error:
            cause = str(error).splitlines()[0]
            raise UserError(f"{self._path}: the model does not accept audio of shape [1, N] ({cause})") from error
        return ArrayReader(self._path, {"output": output}).read_floats("output", -1, len(self._blendshape_names))
