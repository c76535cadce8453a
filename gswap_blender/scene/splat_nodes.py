"""The Geometry Nodes group and the material that bind Gaussians to the head's triangles and render them.

They operate in the splat object's local space. That is the skull's frame, in which the spherical harmonics are defined.
"""

from __future__ import annotations

import math

import bpy

from .nodes import NodeGraph, Socket

HAS_NATIVE_SPLATS = hasattr(bpy.types, "GeometryNodePointsSetType")
# An existing node group with this name is reused, so increment the version whenever the nodes change.
_DATA_BLOCK_NAME = f"GaussianSwap {'Splats' if HAS_NATIVE_SPLATS else 'Quads'} v1"
_SH_CONSTANT = 0.5 / math.sqrt(math.pi)
_SH_LINEAR = math.sqrt(3) * _SH_CONSTANT
# The half-width of a quad, in standard deviations of its Gaussian.
_QUAD_RADIUS = 3.0
_GROUP_INPUTS = {
    "Head": ("NodeSocketObject", "The mesh that the Gaussians ride on"),
    "Softness": ("NodeSocketFloat", "Widens every Gaussian, as the core's rasteriser does by about half a pixel"),
    "Whole Head": ("NodeSocketBool", "Otherwise all but the face is held out"),
    "Visible": ("NodeSocketBool", "Off in frames where the face was not found"),
}


def ensure_splat_node_group() -> bpy.types.NodeTree:
    """Return the splat node group, creating it if the file has no local group with its name."""
    if group := bpy.data.node_groups.get((_DATA_BLOCK_NAME, None)):
        return group
    group = bpy.data.node_groups.new(_DATA_BLOCK_NAME, "GeometryNodeTree")
    group.is_modifier = True
    for direction in ("INPUT", "OUTPUT"):
        group.interface.new_socket("Gaussians", in_out=direction, socket_type="NodeSocketGeometry")
    for name, (socket_type, description) in _GROUP_INPUTS.items():
        group.interface.new_socket(name, description=description, socket_type=socket_type)
    group.interface.items_tree["Softness"].subtype = "DISTANCE"

    graph = NodeGraph(group)
    group_inputs = graph.add_node("NodeGroupInput").outputs
    points = _bind_to_triangles(graph, group_inputs["Gaussians"], group_inputs["Head"], group_inputs["Softness"])
    matte = graph.add_math("MAXIMUM", graph.read_attribute("face", "FLOAT"), group_inputs["Whole Head"])
    points = graph.store_attribute(points, "matte", "FLOAT", matte)
    geometry = (
        graph.call_node("GeometryNodePointsSetType", points, "3D Gaussian Splat")
        if HAS_NATIVE_SPLATS
        else _build_quads(graph, points)
    )
    geometry = graph.add_node(
        "GeometryNodeSetMaterial", {"Geometry": geometry, "Material": _create_material()}
    ).outputs[0]
    visibility_switch = graph.add_node(
        "GeometryNodeSwitch", {"Switch": group_inputs["Visible"], "True": geometry}, input_type="GEOMETRY"
    )
    graph.add_node("NodeGroupOutput", {0: visibility_switch.outputs[0]})
    graph.arrange_nodes()
    return group


def _bind_to_triangles(graph: NodeGraph, points: Socket, head: Socket, softness: Socket) -> Socket:
    """Transform the Gaussians in `points` from their triangles' frames to object space (equation 1 of the paper).

    The frames match those of `gswap_core.splat.triangle_frames`.
    """
    mesh = graph.add_node("GeometryNodeObjectInfo", {"Object": head}, transform_space="RELATIVE").outputs["Geometry"]
    position = graph.call_node("GeometryNodeInputPosition")

    def get_corner_position(index: int) -> Socket:
        corner_index = graph.add_node("GeometryNodeCornersOfFace", {"Sort Index": index}).outputs["Corner Index"]
        vertex = graph.call_node("GeometryNodeVertexOfCorner", corner_index)
        return graph.call_node("GeometryNodeFieldAtIndex", position, vertex, data_type="FLOAT_VECTOR")

    first_vertex = get_corner_position(0)
    first_edge = graph.add_vector_math("SUBTRACT", get_corner_position(1), first_vertex)
    second_edge = graph.add_vector_math("SUBTRACT", get_corner_position(2), first_vertex)
    normal = graph.add_vector_math("CROSS_PRODUCT", graph.add_vector_math("NORMALIZE", first_edge), second_edge)
    triangle_scale = graph.add_math(
        "MULTIPLY",
        graph.add_math("ADD", graph.add_vector_math("LENGTH", first_edge), graph.add_vector_math("LENGTH", normal)),
        0.5,
    )
    triangle_rotation = graph.call_node(
        "FunctionNodeAxesToRotation", first_edge, second_edge, primary_axis="X", secondary_axis="Y"
    )
    triangle_index = graph.read_attribute("triangle", "INT")
    origin, triangle_rotation, triangle_scale = (
        graph.call_node("GeometryNodeSampleIndex", mesh, value, triangle_index, data_type=data_type, domain="FACE")
        for value, data_type in (
            (position, "FLOAT_VECTOR"),
            (triangle_rotation, "QUATERNION"),
            (triangle_scale, "FLOAT"),
        )
    )

    offset = graph.call_node(
        "FunctionNodeRotateVector", graph.read_attribute("local_position", "FLOAT_VECTOR"), triangle_rotation
    )
    mean = graph.add_vector_math("MULTIPLY_ADD", offset, triangle_scale, origin)
    scale = graph.add_vector_math("MULTIPLY", graph.read_attribute("local_scale", "FLOAT_VECTOR"), triangle_scale)
    variance = graph.add_vector_math("MULTIPLY_ADD", scale, scale, graph.add_math("MULTIPLY", softness, softness))
    rotation = graph.call_node(
        "FunctionNodeRotateRotation", graph.read_attribute("local_rotation", "QUATERNION"), triangle_rotation
    )

    # Capture all fields in one node, so that each triangle's frame is evaluated only once.
    capture = graph.add_node("GeometryNodeCaptureAttribute", {"Geometry": points})
    fields = {"Position": mean, "Scale": graph.add_vector_math("POWER", variance, (0.5,) * 3), "Rotation": rotation}
    for name, field in fields.items():
        capture.capture_items.new(field.type, name)
        graph.tree.links.new(field, capture.inputs[name])
    captured_outputs = capture.outputs
    points = graph.add_node(
        "GeometryNodeSetPosition", {"Geometry": captured_outputs[0], "Position": captured_outputs["Position"]}
    ).outputs[0]
    points = graph.store_attribute(points, "scale", "FLOAT_VECTOR", captured_outputs["Scale"])
    return graph.store_attribute(points, "rotation", "QUATERNION", captured_outputs["Rotation"])


def _build_quads(graph: NodeGraph, points: Socket) -> Socket:
    """Build one quad per Gaussian, in the plane of its maximum density along the rays from the scene's camera."""
    camera = graph.call_node("GeometryNodeInputActiveCamera")
    camera_node = graph.add_node("GeometryNodeObjectInfo", {"Object": camera}, transform_space="RELATIVE")
    camera_position = camera_node.outputs["Location"]
    position = graph.call_node("GeometryNodeInputPosition")
    ray = graph.add_vector_math("NORMALIZE", graph.add_vector_math("SUBTRACT", position, camera_position))
    scale, rotation = graph.read_attribute("scale", "FLOAT_VECTOR"), graph.read_attribute("rotation", "QUATERNION")
    # In the space where the Gaussian is a unit sphere, the quad is perpendicular to the view ray.
    local_ray = graph.call_node(
        "FunctionNodeRotateVector", ray, graph.call_node("FunctionNodeInvertRotation", rotation)
    )
    alignment_node = graph.add_node(
        "FunctionNodeAlignRotationToVector", {"Vector": graph.add_vector_math("DIVIDE", local_ray, scale)}
    )
    quad_transform = graph.call_node(
        "FunctionNodeMatrixMultiply",
        graph.call_node("FunctionNodeCombineTransform", position, rotation, scale),
        graph.add_node("FunctionNodeCombineTransform", {"Rotation": alignment_node.outputs[0]}).outputs[0],
    )

    # Create one quad per point by duplicating the face of a 2 x 2 vertex grid, which is fast.
    size_node = graph.add_node("GeometryNodeAttributeDomainSize", {0: points}, component="POINTCLOUD")
    point_count = size_node.outputs["Point Count"]
    quad = graph.call_node("GeometryNodeMeshGrid", 2 * _QUAD_RADIUS, 2 * _QUAD_RADIUS, 2, 2)
    quad = graph.store_attribute(quad, "offset", "FLOAT_VECTOR", position)
    quads = graph.add_node(
        "GeometryNodeDuplicateElements", {"Geometry": quad, "Amount": point_count}, domain="FACE"
    ).outputs

    def sample_point_value(value: Socket, data_type: str) -> Socket:
        return graph.call_node("GeometryNodeSampleIndex", points, value, quads["Duplicate Index"], data_type=data_type)

    corner_position = graph.call_node(
        "FunctionNodeTransformPoint", position, sample_point_value(quad_transform, "FLOAT4X4")
    )
    mesh = graph.add_node("GeometryNodeSetPosition", {"Geometry": quads[0], "Position": corner_position}).outputs[0]
    quad_attributes = {
        "radiance": (_evaluate_radiance(graph, ray), "FLOAT_VECTOR"),
        "opacity": (graph.read_attribute("opacity", "FLOAT"), "FLOAT"),
        "matte": (graph.read_attribute("matte", "FLOAT"), "FLOAT"),
    }
    for name, (value, data_type) in quad_attributes.items():
        mesh = graph.store_attribute(mesh, name, data_type, sample_point_value(value, data_type), domain="FACE")
    return mesh


def _evaluate_radiance(graph: NodeGraph, ray: Socket) -> Socket:
    """Return the linear RGB radiance along `ray`, from degree-1 spherical harmonics that encode sRGB values."""
    x, y, z = graph.add_node("ShaderNodeSeparateXYZ", {0: ray}).outputs
    base = graph.read_attribute("radiance:base", "FLOAT_VECTOR")
    srgb = graph.add_vector_math("MULTIPLY_ADD", base, (_SH_CONSTANT,) * 3, (0.5,) * 3)
    for index, (component, sign) in enumerate(((y, -1), (z, 1), (x, -1))):
        weight = graph.add_math("MULTIPLY", component, sign * _SH_LINEAR)
        srgb = graph.add_vector_math(
            "MULTIPLY_ADD", graph.read_attribute(f"radiance:sh_{index}", "FLOAT_VECTOR"), weight, srgb
        )
    srgb = graph.add_vector_math("MAXIMUM", srgb, (0, 0, 0))
    linear_threshold = 0.04045
    # Decode sRGB as the linear segment up to `linear_threshold`, plus the power segment's increase above it.
    power_base = graph.add_vector_math(
        "MULTIPLY_ADD",
        graph.add_vector_math("MAXIMUM", srgb, (linear_threshold,) * 3),
        (1 / 1.055,) * 3,
        (0.055 / 1.055,) * 3,
    )
    power_term = graph.add_vector_math(
        "SUBTRACT",
        graph.add_vector_math("POWER", power_base, (2.4,) * 3),
        (((linear_threshold + 0.055) / 1.055) ** 2.4,) * 3,
    )
    return graph.add_vector_math(
        "MULTIPLY_ADD", graph.add_vector_math("MINIMUM", srgb, (linear_threshold,) * 3), (1 / 12.92,) * 3, power_term
    )


def _create_material() -> bpy.types.Material:
    material = bpy.data.materials.new(_DATA_BLOCK_NAME)
    material.surface_render_method = "DITHERED"
    material.node_tree.nodes.clear()
    graph = NodeGraph(material.node_tree)

    def read_attribute(name: str, output: str) -> Socket:
        return graph.add_node("ShaderNodeAttribute", attribute_name=name).outputs[output]

    # Use stochastic binary holdout and transparency per sample. With fractional mix factors, EEVEE darkens the edge of
    # a holdout and Cycles leaves nonzero alpha noise inside it.
    noise = graph.add_node("ShaderNodeTexWhiteNoise", {0: graph.add_node("ShaderNodeNewGeometry").outputs["Position"]})
    random_values = graph.add_node("ShaderNodeSeparateXYZ", {0: noise.outputs["Color"]}).outputs
    is_in_matte = graph.add_math("LESS_THAN", random_values[0], read_attribute("matte", "Fac"))
    emission = graph.call_node("ShaderNodeEmission", read_attribute("radiance", "Color"))
    surface = graph.call_node("ShaderNodeMixShader", is_in_matte, graph.call_node("ShaderNodeHoldout"), emission)
    if not HAS_NATIVE_SPLATS:
        offset = read_attribute("offset", "Vector")
        falloff = graph.add_math(
            "EXPONENT", graph.add_math("MULTIPLY", graph.add_vector_math("DOT_PRODUCT", offset, offset), -0.5)
        )
        is_hit = graph.add_math(
            "LESS_THAN", random_values[1], graph.add_math("MULTIPLY", falloff, read_attribute("opacity", "Fac"))
        )
        surface = graph.call_node("ShaderNodeMixShader", is_hit, graph.call_node("ShaderNodeBsdfTransparent"), surface)
    graph.add_node("ShaderNodeOutputMaterial", {"Surface": surface})
    graph.arrange_nodes()
    # Disable emission sampling, or Cycles would sample every Gaussian as a light source.
    if hasattr(material, "cycles"):
        material.cycles.emission_sampling = "NONE"
    return material
