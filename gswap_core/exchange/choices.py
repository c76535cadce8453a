"""Export formats and stages. This module has no slow imports."""

from typing import Literal

ExportFormat = Literal["obj", "ply", "npz"]
Stage = Literal["track", "avatar", "swapped"]
