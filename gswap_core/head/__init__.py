"""The parametric head model and the data derived from its geometry."""
