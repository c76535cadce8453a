"""The panels and widgets of the 3D viewport's sidebar."""
