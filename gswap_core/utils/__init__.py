"""General-purpose helpers for files, serialization, tensors and threads."""
