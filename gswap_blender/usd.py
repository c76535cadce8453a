"""A USD import hook that restores the shape key slider range of exported head meshes.

Blender's USD importer limits sliders to [0, 1], which would clamp the head's animation.
"""

from __future__ import annotations

import itertools
from typing import Any

import bpy

from .scene.mesh import HEAD_MARKER_PROPERTY, widen_slider_range

classes: tuple[type, ...] = ()

# Some distributions build Blender without USD.
if bpy.app.build_options.usd:

    class GSWAP_usd_hook(bpy.types.USDHook):
        bl_idname = "gswap_usd_hook"
        bl_label = "GaussianSwap"

        @staticmethod
        def on_import(import_context: Any) -> bool:
            for data_block in itertools.chain.from_iterable(import_context.get_prim_map().values()):
                if (
                    isinstance(data_block, bpy.types.Mesh)
                    and HEAD_MARKER_PROPERTY in data_block
                    and data_block.shape_keys
                ):
                    for key_block in data_block.shape_keys.key_blocks:
                        widen_slider_range(key_block)
            return True

    classes = (GSWAP_usd_hook,)
