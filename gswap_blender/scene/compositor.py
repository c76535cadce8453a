"""A compositor node tree that composites Blender's render over the plate."""

from __future__ import annotations

import bpy

from .nodes import NodeGraph

_TREE_NAME = "GaussianSwap"


def build_compositor(scene: bpy.types.Scene, plate: bpy.types.MovieClip) -> None:
    """Build and assign a node tree that composites the render over `plate`. The previous tree remains in the file."""
    graph = create_compositor_graph()
    plate_image = graph.call_node("CompositorNodeMovieClip", clip=plate, label="Plate")
    # Scale the plate to the render size, for reduced resolutions and non-square pixels. Equal sizes are a no-op.
    scale_inputs = {"Image": plate_image, "Type": "Render Size", "Frame Type": "Stretch"}
    scale_node = graph.add_node(
        "CompositorNodeScale", {**scale_inputs, "Extension X": "Extend", "Extension Y": "Extend"}
    )
    render_image = graph.call_node("CompositorNodeRLayers", scene=scene)
    alpha_over_node = graph.add_node(
        "CompositorNodeAlphaOver", {"Background": scale_node.outputs[0], "Foreground": render_image}
    )
    graph.add_node("NodeGroupOutput", {0: alpha_over_node.outputs[0]})
    graph.add_node("CompositorNodeViewer", {0: alpha_over_node.outputs[0]})
    graph.arrange_nodes()
    assign_compositor_tree(scene, graph.tree)


def create_compositor_graph() -> NodeGraph:
    tree = bpy.data.node_groups.new(_TREE_NAME, "CompositorNodeTree")
    tree.interface.new_socket("Image", in_out="OUTPUT", socket_type="NodeSocketColor")
    return NodeGraph(tree)


def assign_compositor_tree(scene: bpy.types.Scene, tree: bpy.types.NodeTree) -> None:
    scene.render.use_compositing = True
    if hasattr(scene, "compositor_effects"):
        effects = scene.compositor_effects
        # This effect is first in the stack, so the user's effects apply to the composited image.
        owner, property_name = effects.get(_TREE_NAME) or effects.new(_TREE_NAME), "node_group"
    else:
        owner, property_name = scene, "compositing_node_group"
    if old_tree := getattr(owner, property_name):
        old_tree.use_fake_user = True
    setattr(owner, property_name, tree)
