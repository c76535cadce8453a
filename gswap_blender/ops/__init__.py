"""Operators. A job operator blocks when called from a script, and runs in the background when invoked from the UI."""

from . import animate, composite, corrections, import_export, setup, stages

classes = (
    *setup.classes,
    *stages.classes,
    *corrections.classes,
    *import_export.classes,
    *animate.classes,
    *composite.classes,
)
