"""Compositing of the swapped avatar into the plate."""
