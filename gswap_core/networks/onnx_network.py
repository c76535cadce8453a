"""Differentiable execution of an ONNX graph in torch, for the operators of insightface's recognition networks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from gswap_core.errors import UserError
from gswap_core.networks.layers import FrozenConv2d, batch_norm_to_affine


class OnnxNetwork(nn.Module):
    """A single-input, single-output ONNX graph with its constants and batch normalizations folded."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        super().__init__()
        constants = {tensor.name: _proto_to_tensor(tensor) for tensor in graph.initializer}
        input_names = [value.name for value in graph.input if value.name not in constants]
        if len(input_names) != 1 or len(graph.output) != 1:
            raise ValueError(f"expected 1 input and 1 output, found {len(input_names)} and {len(graph.output)}")
        self.input_name, self.output_name = input_names[0], graph.output[0].name
        self.operator_types = [node.op_type for node in graph.node]
        self.instructions = _compile_graph(graph, constants)
        self.layers = nn.ModuleList(
            instruction.function for instruction in self.instructions if isinstance(instruction.function, nn.Module)
        )

    def forward(self, batch: Tensor) -> Tensor:
        values = {self.input_name: batch}
        for instruction in self.instructions:
            values[instruction.output] = instruction.function(*(values[name] for name in instruction.inputs))
            for name in instruction.released_inputs:
                del values[name]
        return values[self.output_name]


def load_onnx(path: Path, input_shape: tuple[int, ...]) -> OnnxNetwork:
    """Load the ONNX file at `path` and verify that it maps each batch item of `input_shape` to one finite vector."""
    try:
        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    except Exception as error:  # I/O and protobuf errors share no narrower base class.
        raise UserError(f"{path} is damaged or is not an ONNX file") from error
    if unsupported := {node.op_type for node in graph.node} - {*_OPERATOR_FUNCTIONS, "Conv", "BatchNormalization"}:
        raise UserError(f"{path} uses ONNX operators that are not supported: {', '.join(sorted(unsupported))}")
    try:
        network = OnnxNetwork(graph)
        result = network(torch.zeros(2, *input_shape))
    except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{path} is damaged or is not a face recognition network: {cause}") from error
    if result.ndim != 2 or len(result) != 2 or not result.isfinite().all():
        raise UserError(f"{path} does not output one finite vector per image (output shape {tuple(result.shape)})")
    return network


@dataclass
class _Instruction:
    function: Callable[..., Tensor]
    inputs: list[str]
    output: str
    released_inputs: tuple[str, ...] = ()
    """Names of the values that no later instruction reads, which are freed after this one runs."""


def _compile_graph(graph: onnx.GraphProto, constants: dict[str, Tensor]) -> list[_Instruction]:
    consumer_counts = Counter([name for node in graph.node for name in node.input] + [graph.output[0].name])
    instructions: list[_Instruction] = []
    producers: dict[str, _Instruction] = {}
    for node in graph.node:
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        inputs, output = [name for name in node.input if name], node.output[0]
        if node.op_type == "Conv":
            input_name = inputs[0]
            convolution, extra_padding = _build_convolution(*(constants[name] for name in inputs[1:]), **attributes)
            if any(extra_padding):
                input_name = f"{output} padded"
                instructions.append(_Instruction(partial(functional.pad, pad=extra_padding), inputs[:1], input_name))
            instruction = _Instruction(convolution, [input_name], output)
        elif node.op_type == "BatchNormalization":
            weight, bias, mean, variance = (constants[name] for name in inputs[1:])
            scale, shift = batch_norm_to_affine(weight, bias, mean, variance, attributes.get("epsilon", 1e-5))
            producer = producers.get(inputs[0])
            if producer and isinstance(producer.function, FrozenConv2d) and consumer_counts[inputs[0]] == 1:
                producer.function.fold_affine(scale, shift)
                producer.output = output
                continue
            instruction = _Instruction(_Operator(_apply_channel_affine, [None, scale, shift]), inputs[:1], output)
        else:
            operator = _Operator(
                partial(_OPERATOR_FUNCTIONS[node.op_type], **attributes), list(map(constants.get, inputs))
            )
            instruction = _Instruction(operator, [name for name in inputs if name not in constants], output)
            if not instruction.inputs:
                constants[output] = operator()
                continue
        instructions.append(instruction)
        producers[output] = instruction
    last_consumers = {name: instruction for instruction in instructions for name in instruction.inputs}
    for name, last_consumer in last_consumers.items():
        last_consumer.released_inputs += (name,)
    return instructions


class _Operator(nn.Module):
    """A function with bound constant operands. None in `operands` marks an operand that is passed to `forward`."""

    def __init__(self, function: Callable[..., Tensor], operands: list[Tensor | None]) -> None:
        super().__init__()
        self.function = function
        self.operand_names = [f"operand{index}" for index in range(len(operands))]
        for name, operand in zip(self.operand_names, operands, strict=True):
            if operand is not None and operand.is_floating_point():
                self.register_buffer(name, operand)
            else:
                # Integer tensors (shapes and axes) stay on the CPU, so that reading them does not synchronize a device.
                setattr(self, name, operand)

    def forward(self, *variables: Tensor) -> Tensor:
        variable_iterator = iter(variables)
        operands = (getattr(self, name) for name in self.operand_names)
        return self.function(*(next(variable_iterator) if operand is None else operand for operand in operands))


def _proto_to_tensor(proto: onnx.TensorProto) -> Tensor:
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError(f"tensor {proto.name!r} is stored in an external data file")
    tensor = torch.tensor(onnx.numpy_helper.to_array(proto))
    return tensor.float() if tensor.is_floating_point() else tensor


def _build_convolution(weight: Tensor, bias: Tensor | None = None, **attributes: Any) -> tuple[FrozenConv2d, list[int]]:
    """Return the convolution layer and the extra input padding, since torch supports only symmetric padding."""
    if attributes.get("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID") or max(attributes.get("dilations", [1])) > 1:
        raise ValueError("dilated convolutions and automatic padding are not supported")
    top, left, bottom, right = attributes.get("pads", [0] * 4)
    pad_y, pad_x = min(top, bottom), min(left, right)
    layer = FrozenConv2d(weight, bias, attributes.get("strides", 1), [pad_y, pad_x], attributes.get("group", 1))
    return layer, [left - pad_x, right - pad_x, top - pad_y, bottom - pad_y]


def _broadcast_channels(values: Tensor, features: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (features.ndim - 2))


def _apply_channel_affine(features: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(_broadcast_channels(shift, features), features, _broadcast_channels(scale, features))


class _FrozenPRelu(torch.autograd.Function):
    """PReLU without a slope gradient.

    torch's PReLU always computes the slope gradient, in a scalar loop that takes as long as all the convolutions.
    """

    @staticmethod
    def forward(context: Any, features: Tensor, slope: Tensor) -> Tensor:
        context.save_for_backward(features, slope)
        return functional.prelu(features, slope.flatten())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        features, slope = context.saved_tensors
        positive_gradient = torch.ops.aten.threshold_backward(gradient, features, 0)
        return positive_gradient.addcmul_(gradient - positive_gradient, _broadcast_channels(slope, features)), None


def _run_cast(tensor: Tensor, to: int) -> Tensor:
    """Return `tensor` unchanged, since the caller sets the dtype of the whole network; reject int/float casts."""
    if tensor.is_floating_point() != (onnx.helper.tensor_dtype_to_np_dtype(to).kind == "f"):
        raise ValueError("casts between integer and floating-point types are not supported")
    return tensor


def _run_gemm(a: Tensor, b: Tensor, c: Tensor | None = None, **attributes: Any) -> Tensor:
    product = (a.T if attributes.get("transA") else a) @ (b.T if attributes.get("transB") else b)
    product = product * attributes.get("alpha", 1.0)
    return product if c is None else product + c * attributes.get("beta", 1.0)


def _run_reshape(features: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    sizes = [size or features.shape[axis] for axis, size in enumerate(shape.tolist())]
    # Graphs simplified for batch size 1 flatten with [1, -1]. Keep the first axis as the batch axis.
    if sizes == [1, -1]:
        sizes[0] = len(features)
    return features.reshape(sizes)


def _run_unsqueeze(tensor: Tensor, axes: Tensor | list[int]) -> Tensor:
    rank = tensor.ndim + len(axes)
    for axis in sorted(int(axis) % rank for axis in axes):
        tensor = tensor.unsqueeze(axis)
    return tensor


# Operands are passed by position and attributes by keyword, so an unsupported attribute raises an error.
_OPERATOR_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "Cast": _run_cast,
    "Concat": lambda *tensors, axis: torch.cat(tensors, axis),
    "Constant": lambda value: _proto_to_tensor(value),
    "Div": torch.div,
    "Dropout": lambda features, *_, **__: features,
    "Flatten": lambda features, axis=1: features.reshape(prod(features.shape[:axis]), -1),
    "Gather": lambda tensor, indices, axis=0: tensor[(slice(None),) * (axis % tensor.ndim) + (indices,)],
    "Gemm": _run_gemm,
    "GlobalAveragePool": lambda features: features.mean((2, 3), keepdim=True),
    "Identity": lambda tensor: tensor,
    "MatMul": torch.matmul,
    "Mul": torch.mul,
    "PRelu": _FrozenPRelu.apply,
    "Relu": torch.relu,
    "Reshape": _run_reshape,
    "Shape": lambda tensor: torch.tensor(tensor.shape),
    "Sigmoid": torch.sigmoid,
    "Sub": torch.sub,
    "Unsqueeze": _run_unsqueeze,
}
