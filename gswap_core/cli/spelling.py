"""The command line's spelling of the API's functions and parameters."""

from __future__ import annotations

from gswap_core.messages import Reference, replace_references
from gswap_core.options import format_flag

COMMAND_NAMES = {
    "swap_face": "swap",
    "list_faces": "faces",
    "track_shot": "track",
    "train_avatar": "train",
    "transfer_identity": "identity",
    "composite_shot": "composite",
    "render_avatar": "render",
    "reuse_avatar": "reuse",
    "evaluate_shot": "evaluate",
    "reenact_performance": "reenact",
    "sync_lips": "speak",
    "import_track": "import-track",
    "export_shot": "export",
    "run_batch": "batch",
    "run_demo": "demo",
    "list_models": "models",
    "run_diagnostics": "doctor",
}


def format_reference(reference: Reference) -> str:
    """Return `--skin-tone` for the parameter `skin_tone`, and `gswap track` in backticks for `track_shot`."""
    if reference.kind == "command":
        return f"`gswap {COMMAND_NAMES[reference.name]}`"
    return format_flag(reference.name)


def format_for_cli(text: str) -> str:
    """Return `text` with its references in the command line's spelling."""
    return str(replace_references(text, format_reference))
