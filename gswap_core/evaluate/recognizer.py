"""The face recognition network that computes identity embeddings for evaluation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from gswap_core.errors import UserError
from gswap_core.networks.alignment import ARCFACE_TEMPLATE, downscale_face
from gswap_core.networks.encoders import IdentityEncoder, infer_arcface_normalization, load_encoders
from gswap_core.networks.store import ModelPaths

_CHIP_SIZE = 112


@dataclass(frozen=True)
class FaceRecognizer:
    """An identity encoder whose embeddings are centered and normalized for comparison by cosine similarity."""

    encoder: IdentityEncoder
    used_in_training: bool
    """Whether identity transfer optimizes against this network, which biases its scores upward."""

    @classmethod
    def from_onnx(
        cls, path: Path, name: str, used_in_training: bool, expects_byte_range: bool = False
    ) -> FaceRecognizer:
        """Load an ONNX network that maps an ArcFace-aligned chip to an embedding.

        Set `expects_byte_range` if the network takes unnormalized values from 0 to 255.
        """
        try:
            graph = onnx.load(path, format="protobuf", load_external_data=False).graph
            operator_types = [node.op_type for node in graph.node]
            mean, std = (0.0, 1.0) if expects_byte_range else infer_arcface_normalization(operator_types)
            network, device = _OnnxRuntimeModule(path), torch.device("cpu")
            encoder = IdentityEncoder(name, network, _CHIP_SIZE, ARCFACE_TEMPLATE, (mean,), std, device, torch.float32)
        except OSError:
            raise
        except Exception as error:  # protobuf and onnxruntime errors have no narrower common base class.
            raise UserError(f"{path}: not an ONNX face recognition network with a 112 x 112 input") from error
        return cls(encoder, used_in_training)

    @classmethod
    def from_training_networks(cls, networks: ModelPaths) -> FaceRecognizer:
        """Create a recognizer from ArcFace if `networks` includes it, and from dlib otherwise."""
        return cls(load_encoders(ModelPaths(networks.arcface), "cpu", torch.float32)[0], used_in_training=True)

    def compute_embedding(self, image: Tensor, landmarks: Tensor) -> Tensor:
        """Return the unit-length embedding of a linear RGB `image` [S, S, 3], aligned by `landmarks` [478, 2 or 3]."""
        embeddings = self.encoder.encode_faces(*downscale_face(image, landmarks))
        return normalize(embeddings - self.encoder.embedding_mean)[0].cpu()

    def compute_mean_embedding(self, views: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        """Return the normalized mean embedding of `views`, which are (image, landmarks) pairs of one person."""
        embeddings = [self.compute_embedding(image[..., :3], landmarks) for image, landmarks in views]
        return normalize(torch.stack(embeddings).sum(0), dim=0)


class _OnnxRuntimeModule(nn.Module):
    """A torch wrapper around onnxruntime, which supports all ONNX operators. Evaluation needs no gradients."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(path.read_bytes(), options, providers=["CPUExecutionProvider"])

    def forward(self, chips: Tensor) -> Tensor:
        (model_input,) = self._session.get_inputs()
        return torch.from_numpy(self._session.run(None, {model_input.name: np.ascontiguousarray(chips)})[0]).flatten(1)
