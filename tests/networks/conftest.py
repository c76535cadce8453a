import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper


class RandomGraphBuilder:
    def __init__(self):
        self.rng, self.nodes, self.initializers = np.random.default_rng(0), [], []

    def add_node(self, operator_type, *inputs, **attributes):
        name = f"{operator_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator_type, inputs, [name], name, **attributes))
        return name

    def make_tensor(self, value, dtype):
        return numpy_helper.from_array(np.asarray(value, dtype), f"weight{len(self.initializers)}")

    def add_constant(self, value, dtype=np.float32):
        self.initializers.append(self.make_tensor(value, dtype))
        return self.initializers[-1].name

    def add_random_constant(self, std, *shape):
        return self.add_constant(self.rng.normal(0, std, shape))

    def add_convolution(self, x, in_channels, out_channels, kernel_size, stride=1, groups=1, pads=None):
        weight_shape = out_channels, in_channels // groups, kernel_size, kernel_size
        weight = self.add_random_constant((in_channels / groups * kernel_size * kernel_size) ** -0.5, *weight_shape)
        return self.add_node("Conv", x, weight, strides=[stride] * 2, pads=pads or [kernel_size // 2] * 4, group=groups)

    def add_batch_norm(self, x, channel_count):
        scale, variance = (self.add_constant(self.rng.uniform(low, low + 0.5, channel_count)) for low in (0.5, 0.75))
        shift, mean = self.add_random_constant(0.1, channel_count), self.add_random_constant(0.1, channel_count)
        return self.add_node("BatchNormalization", x, scale, shift, mean, variance, epsilon=0.02)

    def add_prelu(self, x, channel_count):
        return self.add_node("PRelu", x, self.add_random_constant(0.3, channel_count, 1, 1))

    def add_linear(self, x, in_features, out_features):
        weight = self.add_random_constant(in_features**-0.5, out_features, in_features)
        return self.add_node("Gemm", x, weight, self.add_random_constant(0.1, out_features), transB=1)

    def add_iresnet(self, x="input", width=8, depths=(2, 1, 2, 1)):
        """Add a network with the architecture of insightface's IResNets. R50 has `width` 64, `depths` 3, 4, 14, 3."""
        x, in_channels = self.add_prelu(self.add_batch_norm(self.add_convolution(x, 3, width, 3), width), width), width
        for stage, depth in enumerate(depths):
            out_channels = width << stage
            for stride in [2] + [1] * (depth - 1):
                y = self.add_convolution(self.add_batch_norm(x, in_channels), in_channels, out_channels, 3)
                y = self.add_prelu(self.add_batch_norm(y, out_channels), out_channels)
                y = self.add_batch_norm(self.add_convolution(y, out_channels, out_channels, 3, stride), out_channels)
                if stride == 2:
                    x = self.add_batch_norm(self.add_convolution(x, in_channels, out_channels, 1, stride), out_channels)
                x, in_channels = self.add_node("Add", y, x), out_channels
        flattened = self.add_node("Flatten", self.add_batch_norm(x, in_channels))
        return self.add_batch_norm(self.add_linear(flattened, in_channels * 49, 512), 512)

    def save_model(self, path, output_name, shape=("N", 3, 112, 112)):
        input_info = helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, shape)
        output_info = helper.make_tensor_value_info(output_name, onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "random", [input_info], [output_info], self.initializers)
        onnx.save(helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 11)]), path)
        return path


@pytest.fixture
def graph_builder():
    """Return a builder for ONNX networks with seeded random weights."""
    return RandomGraphBuilder()
