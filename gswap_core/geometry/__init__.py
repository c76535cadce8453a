"""Cameras, triangle meshes and the face landmark topology."""
