"""Pretrained networks: download, storage and inference."""
