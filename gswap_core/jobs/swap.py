"""Swap job: the full pipeline from a plate and source photos to a face-swapped comp."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from gswap_core.jobs.composite import CompositeResult, composite, plan_outputs
from gswap_core.jobs.holdout import update_holdout
from gswap_core.jobs.identity import Source, give_identity
from gswap_core.jobs.track import check_plate_matches_shot, track
from gswap_core.jobs.train import train
from gswap_core.networks.store import ModelPaths
from gswap_core.plate import Holdout, Plate
from gswap_core.presets import Preset
from gswap_core.shot import Shot
from gswap_core.shot.outputs import validate_output_paths


def swap(
    shot: Shot,
    plate: Plate,
    photos: Sequence[Path],
    consent: str,
    out: Path,
    preset: Preset,
    networks: ModelPaths,
    *,
    overwrite: bool = False,
    passes: Path | None = None,
    **options: Any,
) -> CompositeResult:
    """Run `prepare`, which also takes `options`, and then write the comp to `out`."""
    prepare(shot, plate, photos, consent, out, preset, networks, overwrite=overwrite, passes=passes, **options)
    return composite(shot, out, preset.composite, overwrite=overwrite, passes=passes)


def prepare(
    shot: Shot,
    plate: Plate,
    photos: Sequence[Path],
    consent: str,
    out: Path,
    preset: Preset,
    networks: ModelPaths,
    *,
    head_file: Path | None = None,
    overwrite: bool = False,
    holdout: Path | None = None,
    passes: Path | None = None,
    device: torch.device | None = None,
) -> None:
    """Run tracking, training and identity transfer, skipping each step that is up to date.

    All inputs and the output path are validated before any expensive computation starts.
    """
    roto = Holdout(holdout, plate) if holdout else None
    input_files = [*photos, *filter(None, [head_file]), *(roto.files if roto else [])]
    for output in plan_outputs(out, passes, plate, input_files):
        validate_output_paths(shot.directory, output.files, overwrite)
    if not overwrite:
        check_plate_matches_shot(shot, plate)
    source = Source.read(photos, consent, networks, device=device)
    track(shot, plate, preset.track, networks, head_file)
    update_holdout(shot, roto)
    train(shot, preset.avatar, device=device)
    give_identity(shot, source, preset.identity, device=device)
