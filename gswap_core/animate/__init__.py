"""Avatar animation from a driver performance, from speech audio, or from ARKit blendshape curves."""
