"""Rendering of the avatar without its plate: with alpha, from novel viewpoints, or over a new background."""
