"""Conversion of a shot to Blender data, and of Blender animation to the core's format. Has no operators or UI."""
