import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from gswap_core.errors import UserError
from gswap_core.networks.onnx_network import load_onnx

INPUT_SHAPE = (3, 112, 112)


def build_iresnet(graph_builder):
    return graph_builder.add_iresnet()


def build_mobile_network(graph_builder):
    """Build a network with depthwise and asymmetrically padded convolutions.

    It also contains the operators that torch exports for `view(size(0), -1)`.
    """
    x = graph_builder.add_convolution("input", 3, 8, 3, stride=2, pads=[0, 1, 1, 0])
    x = graph_builder.add_node(
        "PRelu", x, graph_builder.add_node("Unsqueeze", graph_builder.add_random_constant(0.3, 8), axes=[1, 2])
    )
    x = graph_builder.add_batch_norm(graph_builder.add_convolution(x, 8, 8, 7, stride=7, groups=8, pads=[0] * 4), 8)
    gate = graph_builder.add_node(
        "Sigmoid", graph_builder.add_convolution(graph_builder.add_node("GlobalAveragePool", x), 8, 8, 1)
    )
    x = graph_builder.add_node("Dropout", graph_builder.add_node("Mul", graph_builder.add_node("Relu", x), gate))
    zero = graph_builder.add_node("Constant", value=graph_builder.make_tensor(0, np.int64))
    batch_size = graph_builder.add_node(
        "Unsqueeze", graph_builder.add_node("Gather", graph_builder.add_node("Shape", x), zero, axis=0), axes=[0]
    )
    x = graph_builder.add_node(
        "Reshape", x, graph_builder.add_node("Concat", batch_size, graph_builder.add_constant([-1], np.int64), axis=0)
    )
    x = graph_builder.add_node(
        "MatMul",
        graph_builder.add_node("Cast", x, to=onnx.TensorProto.FLOAT),
        graph_builder.add_node("Identity", graph_builder.add_random_constant(0.1, 512, 16)),
    )
    return graph_builder.add_batch_norm(
        graph_builder.add_node(
            "Div", graph_builder.add_constant(2), graph_builder.add_node("Sub", x, graph_builder.add_constant(50))
        ),
        16,
    )


def build_convolution_with_two_consumers(graph_builder):
    x = graph_builder.add_convolution("input", 3, 4, 8, stride=8, pads=[0] * 4)
    return graph_builder.add_node(
        "Reshape",
        graph_builder.add_node("Add", graph_builder.add_batch_norm(x, 4), x),
        graph_builder.add_constant([0, -1], np.int64),
    )


@pytest.fixture
def images():
    return torch.randn(3, *INPUT_SHAPE, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("build_network", [build_iresnet, build_mobile_network, build_convolution_with_two_consumers])
def test_outputs_match_onnxruntime(graph_builder, build_network, images, tmp_path):
    path = graph_builder.save_model(tmp_path / "net.onnx", build_network(graph_builder))
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"input": images.numpy()})
    np.testing.assert_allclose(load_onnx(path, INPUT_SHAPE)(images), expected, atol=1e-4)


@pytest.mark.parametrize("build_network", [build_iresnet, build_mobile_network])
def test_gradients_match_finite_differences(graph_builder, build_network, images, tmp_path):
    path = graph_builder.save_model(tmp_path / "net.onnx", build_network(graph_builder))
    network = load_onnx(path, INPUT_SHAPE).double()
    image, direction = images[:1].double().requires_grad_(), images[1:2].double()
    (gradient,) = torch.autograd.grad(network(image).square().sum(), image)
    loss_plus, loss_minus = (network(image.detach() + step * direction).square().sum() for step in (1e-7, -1e-7))
    assert float((gradient * direction).sum()) == pytest.approx(float(loss_plus - loss_minus) / 2e-7, rel=1e-3)


def test_graph_with_batch_size_one_accepts_larger_batch(graph_builder, images, tmp_path):
    flattened = graph_builder.add_node("Reshape", "input", graph_builder.add_constant([1, -1], np.int64))
    network = load_onnx(graph_builder.save_model(tmp_path / "net.onnx", flattened, (1, *INPUT_SHAPE)), INPUT_SHAPE)
    assert torch.equal(network(images), images.flatten(1))


@pytest.mark.parametrize(
    ("build_network", "error_pattern"),
    [
        (lambda graph_builder: graph_builder.add_node("Softmax", "input"), "not supported: Softmax"),
        (
            lambda graph_builder: graph_builder.add_node(
                "Conv", "input", graph_builder.add_random_constant(1, 4, 3, 3, 3), dilations=[2, 2]
            ),
            "dilated",
        ),
        (
            lambda graph_builder: graph_builder.add_linear(graph_builder.add_node("Flatten", "input"), 100, 8),
            "not a face recognition network",
        ),
        (lambda graph_builder: graph_builder.add_node("Relu", "input"), "one finite vector"),
    ],
)
def test_unsupported_network_raises_error_with_file_name(graph_builder, build_network, error_pattern, tmp_path):
    with pytest.raises(UserError, match=rf"^\S*net\.onnx .*{error_pattern}.*$"):
        load_onnx(graph_builder.save_model(tmp_path / "net.onnx", build_network(graph_builder)), INPUT_SHAPE)


@pytest.mark.parametrize("retained_fraction", [0, 0.001, 0.5])
def test_truncated_file_raises_error_with_file_name(graph_builder, retained_fraction, tmp_path):
    path = graph_builder.save_model(tmp_path / "net.onnx", graph_builder.add_iresnet())
    path.write_bytes(path.read_bytes()[: int(retained_fraction * path.stat().st_size)])
    with pytest.raises(UserError, match=r"net\.onnx is damaged"):
        load_onnx(path, INPUT_SHAPE)
