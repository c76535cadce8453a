"""Readers for videos, image sequences, photos and roto."""
