"""The commands that set up and verify the installation."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from gswap_core import progress
from gswap_core.errors import UserError
from gswap_core.jobs.commands import option_types as options
from gswap_core.jobs.commands.option_types import PathInput, make_path_option
from gswap_core.messages import format_message
from gswap_core.networks import store
from gswap_core.options import Option, define_command

if TYPE_CHECKING:
    from gswap_core.jobs.doctor import CheckResult


@define_command
def run_demo(
    *,
    output: Annotated[PathInput, make_path_option("The directory for the plate, photo, shot and result.", "DIR")],
    preset: options.Preset = "draft",
) -> Path:
    """Swap the faces of two synthetic people, with no download.

    Return the path of a video that compares the plate with the result.
    """
    from gswap_core.jobs import demo

    comparison_file = demo.run_demo(Path(output), preset)
    progress.print_result(f"Watch {comparison_file}")
    return comparison_file


@define_command
def list_models(
    *,
    fetch: Annotated[
        str | Sequence[str], Option("The networks to download first.", "NAME [NAME ...]", tuple[str, ...])
    ] = (),
) -> list[store.ModelInfo]:
    """List the pretrained networks, and optionally download some."""
    for name in [fetch] if isinstance(fetch, str) else fetch:
        store.fetch_model(name)
    models = store.list_models()
    for model in models:
        restriction = " (not for commercial work)" if model.allows_commercial_use is False else ""
        progress.print_result(f"{model.name:<17} {model.role:<10} {model.location:<9} {model.license}{restriction}")
    progress.print_result(store.find_networks(download=False).format_summary())
    return models


@define_command
def run_diagnostics() -> list[CheckResult]:
    """Check that each component of the installation works.

    Raise `UserError` if any check fails, after all of them have run.
    """
    from gswap_core.jobs import doctor

    results = []
    for result in doctor.run_diagnostics():
        status = "ok" if result.passed else "BROKEN"
        progress.print_result(format_message("{:<7}{}: {}", status, result.component, result.detail))
        results.append(result)
    if failed_components := [result.component for result in results if not result.passed]:
        raise UserError(f"not working: {', '.join(failed_components)}")
    return results
