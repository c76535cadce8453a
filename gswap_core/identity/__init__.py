"""Identity transfer from the source photos to an avatar."""
