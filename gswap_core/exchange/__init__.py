"""Import of third-party tracks and meshes, and export to standard formats."""
