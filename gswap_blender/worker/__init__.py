"""Launching, monitoring and installing the core's subprocess. This package does not import bpy."""
