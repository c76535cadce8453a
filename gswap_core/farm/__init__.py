"""Batch processing. Each shot is one training command, followed by one composite command per chunk of frames."""
