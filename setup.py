"""Embed the network weights in every build. All other package configuration is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import setup

# The build backend does not add the project root to `sys.path`.
sys.path.insert(0, str(Path(__file__).resolve().parent))
from gswap_core.networks.bundled_weights import bundle_weights

bundle_weights()
setup()
