"""Media I/O: readers for plates, roto and photos, and writers for comps, passes and renders."""

from gswap_core.plate.base import Plate
from gswap_core.plate.frame import Frame
from gswap_core.plate.passes import Passes
from gswap_core.plate.provenance import generate_consent_id, make_provenance_tags
from gswap_core.plate.readers.factory import open_plate
from gswap_core.plate.readers.photo_reader import read_photo
from gswap_core.plate.readers.roto import Holdout, Matte
from gswap_core.plate.writers.base import Output
from gswap_core.plate.writers.canvas import Canvas
from gswap_core.plate.writers.passes import plan_passes_output
from gswap_core.plate.writers.plate_writers import plan_output
from gswap_core.plate.writers.simple_writers import write_png, write_video

__all__ = [
    "Canvas",
    "Frame",
    "Holdout",
    "Matte",
    "Output",
    "Passes",
    "Plate",
    "generate_consent_id",
    "make_provenance_tags",
    "open_plate",
    "plan_output",
    "plan_passes_output",
    "read_photo",
    "write_png",
    "write_video",
]
