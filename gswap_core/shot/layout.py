"""The default path of a shot directory, and the names of the files in it that only the core uses."""

import re
from pathlib import Path

from gswap_core.shot.schema import MANIFEST_FILE, STEP_FILES

REPORT_FILE = "report.json"
HOLDOUT_FILE = "holdout.npy"
PREVIEW_FILE = "preview.png"
OUTPUT_LOG_FILE = "delivered.txt"
RESERVED_FILES = (
    MANIFEST_FILE,
    REPORT_FILE,
    HOLDOUT_FILE,
    PREVIEW_FILE,
    OUTPUT_LOG_FILE,
    *(name for names in STEP_FILES.values() for name in names),
)


def derive_shot_directory(output_path: Path) -> Path:
    """Return the default shot directory for `output_path`.

    For example, `take.mov`, `take/####.png` and `take.####.png` all give `take.shot`.
    """
    if stem := re.sub(r"[._-]?(#+|%0?\d*d)", "", output_path.stem):
        return output_path.with_name(f"{stem}.shot")
    directory = output_path.parent.absolute()
    if directory == Path.cwd() or not directory.name:
        return directory / "frames.shot"
    return directory.with_name(f"{directory.name}.shot")
