"""Face replacement for film with an animatable Gaussian avatar.

The names in `__all__` are imported on first use, so importing this package does not load torch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gswap_core.errors import UserError
    from gswap_core.jobs.commands.analysis import evaluate_shot, list_faces
    from gswap_core.jobs.commands.animation import reenact_performance, render_avatar, sync_lips
    from gswap_core.jobs.commands.batch import run_batch
    from gswap_core.jobs.commands.exchange import export_shot, import_track
    from gswap_core.jobs.commands.installation import list_models, run_demo, run_diagnostics
    from gswap_core.jobs.commands.steps import composite_shot, track_shot, train_avatar, transfer_identity
    from gswap_core.jobs.commands.swap import reuse_avatar, swap_face
    from gswap_core.shot import open_shot

__version__ = "0.2.0"
__all__ = [
    "UserError",
    "composite_shot",
    "evaluate_shot",
    "export_shot",
    "import_track",
    "list_faces",
    "list_models",
    "open_shot",
    "reenact_performance",
    "render_avatar",
    "reuse_avatar",
    "run_batch",
    "run_demo",
    "run_diagnostics",
    "swap_face",
    "sync_lips",
    "track_shot",
    "train_avatar",
    "transfer_identity",
]
_EXPORTS_BY_MODULE = {
    "jobs.commands.analysis": ["evaluate_shot", "list_faces"],
    "jobs.commands.animation": ["reenact_performance", "render_avatar", "sync_lips"],
    "jobs.commands.batch": ["run_batch"],
    "jobs.commands.exchange": ["export_shot", "import_track"],
    "jobs.commands.installation": ["list_models", "run_demo", "run_diagnostics"],
    "jobs.commands.steps": ["composite_shot", "track_shot", "train_avatar", "transfer_identity"],
    "jobs.commands.swap": ["reuse_avatar", "swap_face"],
    "errors": ["UserError"],
    "shot": ["open_shot"],
}

# numba and torch each load an OpenMP runtime, and with active waiting their threads starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def __getattr__(name: str) -> Any:
    for module_name, exported_names in _EXPORTS_BY_MODULE.items():
        if name in exported_names:
            return getattr(import_module(f"{__name__}.{module_name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
