"""TFLite inference with LiteRT.

LiteRT and OpenCV are imported lazily, because avatar training must run without them.
"""

from __future__ import annotations

import numpy as np

from gswap_core.networks.boxes import RotatedBox
from gswap_core.networks.native_logging import suppress_native_logs


class LiteRtNetwork:
    """A TFLite network that runs single-threaded, so that its results are independent of the core count."""

    def __init__(self, content: bytes) -> None:
        from ai_edge_litert.interpreter import Interpreter

        with suppress_native_logs():
            self._interpreter = Interpreter(model_content=content, num_threads=1)
            self._interpreter.allocate_tensors()
        inputs, outputs = self._interpreter.get_input_details(), self._interpreter.get_output_details()
        self._input_indices = [tensor["index"] for tensor in inputs]
        self._output_indices = [tensor["index"] for tensor in outputs]
        self.input_size = int(inputs[0]["shape"][1])
        """Side length of the square input image, in pixels."""
        self.output_shapes = [tuple(tensor["shape"].tolist()) for tensor in outputs]

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """Run the network and return its outputs. Each of `inputs` is float32 and has no batch dimension."""
        for index, value in zip(self._input_indices, inputs, strict=True):
            self._interpreter.set_tensor(index, value[None])
        self._interpreter.invoke()
        return [self._interpreter.get_tensor(index) for index in self._output_indices]

    def run_on_roi(
        self, image: np.ndarray, roi: RotatedBox, black_value: float = 0.0, replicate_border: bool = True
    ) -> list[np.ndarray]:
        """Run the network on `roi` of a uint8 RGB `image`, with pixel values scaled to [`black_value`, 1].

        The ROI is sampled as in MediaPipe: without antialiasing, and at pixel corners instead of pixel centers.
        """
        import cv2

        coordinates = np.arange(self.input_size, dtype=np.float32)
        x, y = (
            a * coordinates + (b * coordinates + c)[:, None]
            for a, b, c in roi.compute_image_from_grid(self.input_size).astype(np.float32)
        )
        # Fixed-point maps reproduce the rounding of MediaPipe's OpenCV 4. One gray level of difference changes the
        # outputs.
        integer_map, fractional_map = cv2.convertMaps(x, y, cv2.CV_16SC2)
        border_mode = cv2.BORDER_REPLICATE if replicate_border else cv2.BORDER_CONSTANT
        crop = cv2.remap(image, integer_map, fractional_map, cv2.INTER_LINEAR, borderMode=border_mode)
        return self(crop * np.float32((1 - black_value) / 255) + np.float32(black_value))
