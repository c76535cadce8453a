"""A builder that constructs node trees from nested function calls."""

from __future__ import annotations

from collections import Counter
from typing import Any

import bpy

Socket = Any
_COLUMN_SPACING, _ROW_SPACING = 240, 220


class NodeGraph:
    def __init__(self, tree: bpy.types.NodeTree) -> None:
        self.tree = tree

    def add_node(self, node_type: str, inputs: dict[Any, Any] | None = None, **properties: Any) -> bpy.types.Node:
        """Add a node of `node_type` with the given `properties`, and return it.

        `inputs` maps socket names or indices to output sockets, which are linked, or to constant values.
        """
        node = self.tree.nodes.new(node_type)
        for name, value in properties.items():
            setattr(node, name, value)
        for name, value in (inputs or {}).items():
            if isinstance(value, bpy.types.NodeSocket):
                self.tree.links.new(value, node.inputs[name])
            else:
                node.inputs[name].default_value = value
        return node

    def call_node(self, node_type: str, *inputs: Any, **properties: Any) -> Socket:
        """Add a node of `node_type` with positional `inputs`, and return its first output socket."""
        return self.add_node(node_type, dict(enumerate(inputs)), **properties).outputs[0]

    def add_math(self, operation: str, *inputs: Any) -> Socket:
        return self.call_node("ShaderNodeMath", *inputs, operation=operation)

    def add_vector_math(self, operation: str, *inputs: Any) -> Socket:
        outputs = self.add_node("ShaderNodeVectorMath", dict(enumerate(inputs)), operation=operation).outputs
        return outputs["Value" if operation in ("LENGTH", "DOT_PRODUCT") else "Vector"]

    def read_attribute(self, name: str, data_type: str) -> Socket:
        return self.call_node("GeometryNodeInputNamedAttribute", name, data_type=data_type)

    def store_attribute(
        self, geometry: Socket, name: str, data_type: str, value: Socket, domain: str = "POINT"
    ) -> Socket:
        inputs = {"Geometry": geometry, "Name": name, "Value": value}
        return self.add_node("GeometryNodeStoreNamedAttribute", inputs, data_type=data_type, domain=domain).outputs[0]

    def arrange_nodes(self) -> None:
        """Lay out the nodes in columns, each one column to the left of its leftmost consumer."""
        depths = {node.name: 0 for node in self.tree.nodes}
        # Links were created in topological order, so one reverse pass computes every depth.
        for link in reversed(self.tree.links):
            depths[link.from_node.name] = max(depths[link.from_node.name], depths[link.to_node.name] + 1)
        row_counts: Counter[int] = Counter()
        for node in self.tree.nodes:
            depth = depths[node.name]
            node.location, node.select = (-depth * _COLUMN_SPACING, -row_counts[depth] * _ROW_SPACING), False
            row_counts[depth] += 1
