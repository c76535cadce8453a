"""Evaluation of a face swap against its plate and its source photos."""
