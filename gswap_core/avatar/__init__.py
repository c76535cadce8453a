"""Reconstruction and rendering of Gaussians that are bound to a head mesh."""
