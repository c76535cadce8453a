"""Color spaces, color tags and YUV conversion."""
