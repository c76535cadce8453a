"""Tests that compare each encoder with its reference implementation, on synthetic images and on photographs."""

import subprocess
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from unittest.mock import Mock

import dlib
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch.nn.functional import cosine_similarity, interpolate

from gswap_core.errors import UserError
from gswap_core.networks.alignment import extract_chips
from gswap_core.networks.dlib_resnet import find_dlib_weights, load_dlib
from gswap_core.networks.encoders import load_encoders
from gswap_core.networks.landmarker import Landmarker
from gswap_core.networks.store import ModelPaths

# A `dtype` of None selects the default, which is bfloat16 on hardware that supports it.
parametrize_dtypes = pytest.mark.parametrize(("dtype", "min_cosine"), [(torch.float32, 0.99999), (None, 0.999)])


def import_isolated_module(name):
    """Import the module `name` without running its parent packages' `__init__`, which import unused dependencies."""
    top_package, *subpackages, _ = name.split(".")
    spec = find_spec(top_package)
    if spec is None:
        pytest.skip(f"requires `pip install --no-deps {top_package.replace('_', '-')}`")
    stub_modules = {"tqdm": Mock(), "insightface.utils": Mock()}
    for depth in range(len(subpackages) + 1):
        package = module_from_spec(ModuleSpec(".".join([top_package, *subpackages[:depth]]), None, is_package=True))
        package.__path__ = ["/".join([*spec.submodule_search_locations, *subpackages[:depth]])]
        stub_modules[package.__name__] = package
    with pytest.MonkeyPatch.context() as patch:
        for module_name, stub_module in stub_modules.items():
            patch.setitem(sys.modules, module_name, stub_module)
        return import_module(name)


def compute_insightface_embeddings(path, images):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    model = import_isolated_module("insightface.model_zoo.arcface_onnx").ArcFaceONNX(str(path), session)
    return torch.tensor(model.get_feat([image[..., ::-1].copy() for image in images]))


def create_facenet_pytorch_network():
    module = import_isolated_module("facenet_pytorch.models.inception_resnet_v1")
    return module.InceptionResnetV1().requires_grad_(False)


def compute_facenet_pytorch_embeddings(path, images):
    network = create_facenet_pytorch_network().eval()
    assert not network.load_state_dict(torch.load(path, weights_only=True), strict=False).missing_keys
    return network((torch.tensor(images).permute(0, 3, 1, 2) - 127.5) / 128)


def compute_dlib_embeddings(_, images):
    model = dlib.face_recognition_model_v1(str(find_dlib_weights()))
    return torch.tensor([list(model.compute_face_descriptor(image.copy())) for image in images])


REFERENCE_ENCODERS = {
    "arcface": compute_insightface_embeddings,
    "facenet": compute_facenet_pytorch_embeddings,
    "dlib": compute_dlib_embeddings,
}


def measure_reference_similarity(encoder, networks, chips):
    images = (chips * 255).round().byte()
    expected = REFERENCE_ENCODERS[encoder.name](
        getattr(networks, encoder.name, None), images.permute(0, 2, 3, 1).numpy()
    )
    return cosine_similarity(encoder(images / 255) - encoder.embedding_mean, expected - encoder.embedding_mean).min()


def generate_chips(size, chip_count=3):
    coarse_noise = torch.rand(chip_count, 3, 9, 9, generator=torch.Generator().manual_seed(1))
    return interpolate(coarse_noise, size, mode="bicubic").clamp(0, 1)


@pytest.fixture(scope="module")
def random_facenet_path(tmp_path_factory):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = create_facenet_pytorch_network()
        # Calibrate the batch normalization statistics; otherwise a random network maps every image to the same
        # embedding.
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
                layer.momentum = 1
                layer.weight.uniform_(0.5, 1.5)
                layer.bias.normal_(0, 0.3)
        network.train()(generate_chips(160, chip_count=6) * 2 - 1)
    path = tmp_path_factory.mktemp("models") / "facenet.pt"
    torch.save({**network.state_dict(), "logits.bias": torch.zeros(8631)}, path)
    return path


@pytest.fixture(scope="module")
def pretrained_model_paths(shared_directory):
    return ModelPaths(arcface=shared_directory / "models/arcface.onnx", facenet=shared_directory / "models/facenet.pt")


@pytest.fixture(scope="module")
def portraits(shared_directory):
    """Return the portrait images [B, 3, 320, 320], their landmarks and their identity labels."""
    paths = sorted((shared_directory / "portraits").glob("*.jpg"))
    images = np.stack([Image.open(path).resize((320, 320)) for path in paths])
    with Landmarker() as landmarker:
        landmarks = torch.tensor(np.stack([landmarker.refine_landmarks(image)[:, :2] for image in images]))
    identities = np.array(["_".join(path.stem.split("_")[:2]) for path in paths])
    return torch.tensor(images).permute(0, 3, 1, 2) / 255, landmarks, identities


def extract_portrait_chips(encoder, portraits):
    images, landmarks, _ = portraits
    return extract_chips(images, encoder.estimate_alignment(landmarks), encoder.size)


@parametrize_dtypes
def test_dlib_encoder_loads_by_default_and_matches_reference(dtype, min_cosine):
    (encoder,) = load_encoders(ModelPaths(), "cpu", dtype)
    assert (encoder.name, encoder.size, encoder.embedding_mean.shape) == ("dlib", 150, (128,))
    assert measure_reference_similarity(encoder, ModelPaths(), generate_chips(150)) > min_cosine


@parametrize_dtypes
@pytest.mark.parametrize("has_input_normalization", [False, True])
def test_random_iresnet_matches_insightface(graph_builder, tmp_path, has_input_normalization, dtype, min_cosine):
    input_name = "input"
    if has_input_normalization:
        input_name = graph_builder.add_node(
            "Mul",
            graph_builder.add_node("Sub", input_name, graph_builder.add_constant(127.5)),
            graph_builder.add_constant(1 / 128),
        )
    networks = ModelPaths(
        arcface=graph_builder.save_model(tmp_path / "arcface.onnx", graph_builder.add_iresnet(input_name))
    )
    encoder, _ = load_encoders(networks, "cpu", dtype)
    assert torch.equal(encoder.embedding_mean, torch.zeros(512))
    assert measure_reference_similarity(encoder, networks, generate_chips(112)) > min_cosine


def test_random_facenet_matches_reference(random_facenet_path):
    networks = ModelPaths(facenet=random_facenet_path)
    encoder, _ = load_encoders(networks, "cpu", torch.float32)
    chips = generate_chips(160)
    assert measure_reference_similarity(encoder, networks, chips) > 0.99999
    assert cosine_similarity(*encoder(chips[:2]), dim=0) < 0.9


@parametrize_dtypes
def test_pretrained_encoders_match_references_on_portraits(pretrained_model_paths, portraits, dtype, min_cosine):
    encoders = load_encoders(pretrained_model_paths, "cpu", dtype)
    assert [encoder.name for encoder in encoders] == ["arcface", "facenet", "dlib"]
    for encoder in encoders:
        chips = extract_portrait_chips(encoder, portraits)
        assert measure_reference_similarity(encoder, pretrained_model_paths, chips) > min_cosine, encoder.name


def test_centered_cosine_similarity_separates_identities(pretrained_model_paths, portraits):
    identities = portraits[2]
    is_same_identity = torch.tensor(identities[:, None] == identities)
    for encoder in load_encoders(pretrained_model_paths, "cpu"):
        centered = encoder.encode_faces(*portraits[:2]) - encoder.embedding_mean
        cosines = cosine_similarity(centered[:, None], centered, dim=-1)
        assert cosines[~is_same_identity].mean() < 0.3, encoder.name
        assert cosines[is_same_identity].min() > 0.7, encoder.name


def test_dlib_template_matches_reference_alignment(portraits):
    (encoder,) = load_encoders(ModelPaths(), "cpu")
    face_detector = dlib.get_frontal_face_detector()
    shape_predictor = dlib.shape_predictor(str(find_dlib_weights().with_name("shape_predictor_5_face_landmarks.dat")))
    images = (portraits[0] * 255).round().byte().permute(0, 2, 3, 1).contiguous().numpy()
    # dlib's frontal detector does not detect profile views, so those have no reference chip.
    detections = {index: boxes[0] for index, image in enumerate(images) if (boxes := face_detector(image))}
    assert len(detections) >= 0.8 * len(images)
    reference_chips = [
        dlib.get_face_chip(images[index], shape_predictor(images[index], box)) for index, box in detections.items()
    ]
    embeddings = encoder.encode_faces(*portraits[:2])[list(detections)]
    distances = (embeddings - compute_dlib_embeddings(None, reference_chips)).norm(dim=1)
    # For comparison, dlib's same-identity threshold is a distance of 0.6.
    assert distances.max() < 0.2


def compute_similarity_gradient(encoder, chips):
    input_chips = chips[1:].clone().requires_grad_()
    target = encoder(chips[:1]) - encoder.embedding_mean
    cosine_similarity(encoder(input_chips) - encoder.embedding_mean, target).sum().backward()
    return input_chips.grad


def test_gradient_ascent_step_increases_cosine_similarity():
    (encoder,) = load_encoders(ModelPaths(), "cpu")
    chips = generate_chips(150)
    target = encoder(chips[:1]) - encoder.embedding_mean
    updated_chips = chips[1:] + 0.002 * compute_similarity_gradient(encoder, chips).sign()
    before, after = (
        cosine_similarity(encoder(batch) - encoder.embedding_mean, target) for batch in (chips[1:], updated_chips)
    )
    assert not target.requires_grad
    assert (after > before + 0.01).all()


def test_default_dtype_preserves_gradient_direction(pretrained_model_paths, portraits):
    default_encoders, float32_encoders = (
        load_encoders(pretrained_model_paths, "cpu", dtype) for dtype in (None, torch.float32)
    )
    for pair in zip(default_encoders, float32_encoders, strict=True):
        chips = extract_portrait_chips(pair[0], portraits)[:4]
        gradients = (compute_similarity_gradient(encoder, chips).flatten(1) for encoder in pair)
        assert cosine_similarity(*gradients).min() > 0.9, pair[0].name


class MkdirPayload:
    def __init__(self, directory):
        self.directory = directory

    def __reduce__(self):
        return self.directory.mkdir, ()


@pytest.mark.parametrize("content", ["invalid_bytes", "unrelated_tensors", "list", "executable_pickle"])
def test_invalid_facenet_file_is_rejected_without_code_execution(content, tmp_path):
    path = tmp_path / "facenet.pt"
    path.write_bytes(b"invalid")
    payloads = {
        "unrelated_tensors": {"weight": torch.ones(3)},
        "list": [1],
        "executable_pickle": MkdirPayload(tmp_path / "executed"),
    }
    if content in payloads:
        torch.save(payloads[content], path)
    with pytest.raises(UserError, match=r"facenet\.pt"):
        load_encoders(ModelPaths(facenet=path), "cpu")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("byte_count", [0, 345, 100_000])
def test_truncated_dlib_file_raises_error_with_file_name(byte_count, tmp_path):
    (tmp_path / "truncated.dat").write_bytes(find_dlib_weights().read_bytes()[:byte_count])
    with pytest.raises(UserError, match=r"truncated\.dat"):
        load_dlib(tmp_path / "truncated.dat")


def test_encoders_import_no_image_or_reference_packages():
    script = """
import sys
from gswap_core.networks.encoders import load_encoders
from gswap_core.networks.store import ModelPaths
load_encoders(ModelPaths(), "cpu")
print({"ai_edge_litert", "av", "cv2", "dlib", "face_recognition_models", "torchvision"} & set(sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"
