"""The command-line parser, which is generated from the signatures of the top-level functions."""

from __future__ import annotations

import inspect
import io
import re
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from dataclasses import field, make_dataclass
from functools import partial
from typing import Annotated, Any

import tyro
from rich.text import Text

import gswap_core
from gswap_core.cli.spelling import COMMAND_NAMES, format_for_cli
from gswap_core.errors import ExitStatus, UserError
from gswap_core.messages import format_message
from gswap_core.options import Parameter, get_option_name, get_parameters

_DESCRIPTION = (
    "Face replacement with an animatable Gaussian avatar. Any command takes --json, for progress as JSON lines."
)


class _UsageError(UserError):
    status = ExitStatus.USAGE


def parse_command(arguments: Sequence[str]) -> Callable[[], Any]:
    """Parse `arguments`, and return the selected top-level function bound to its option values."""
    schemas = {command_name: _build_schema(function_name) for function_name, command_name in COMMAND_NAMES.items()}
    try:
        with redirect_stderr(io.StringIO()) as stderr:
            values = tyro.extras.subcommand_cli_from_dict(
                schemas, prog="gswap", description=_DESCRIPTION, args=arguments, config=(tyro.conf.FlagCreatePairsOff,)
            )
    except SystemExit as exit_error:
        if not exit_error.code:
            raise
        raise _UsageError(_format_usage_error(stderr.getvalue())) from exit_error
    return partial(getattr(gswap_core, type(values).__name__), **vars(values))


def _build_schema(function_name: str) -> Callable[..., Any]:
    """Return a dataclass for tyro, with the name, the summary line and the parameters of a top-level function."""
    function = getattr(gswap_core, function_name)
    fields = [
        (name, _build_annotation(parameter), field() if parameter.is_required else field(default=parameter.default))
        for name, parameter in get_parameters(function).items()
    ]
    summary = (inspect.getdoc(function) or "").partition("\n")[0]
    return make_dataclass(function_name, fields, namespace={"__doc__": summary}, kw_only=True)


def _build_annotation(parameter: Parameter) -> Any:
    option = parameter.option
    value_type = option.cli_type or parameter.python_type
    if parameter.default is None:
        value_type = value_type | None
    help_text = format_for_cli(format_message(option.help))
    if parameter.default is True:
        # An option that defaults to True has only a negated flag, such as --no-auto-holdout.
        help_text = f"Do not {help_text[0].lower()}{help_text[1:]}"
    argument = tyro.conf.arg(name=get_option_name(parameter.name), metavar=option.metavar, help=help_text)
    markers = [tyro.conf.Positional] if parameter.is_positional else []
    return Annotated[value_type, argument, *markers]


def _format_usage_error(stderr_text: str) -> str:
    """Convert tyro's boxed error output to one line, without the border, the title and the indented option help."""
    lines = [line.strip("│") for line in Text.from_ansi(stderr_text).plain.splitlines() if re.search(r"\w", line)]
    tokens = " ".join(line for line in lines[1:] or lines if not line.startswith(" " * 9)).split()
    return re.sub(r"\.? For full helptext, run:?", ". See", " ".join(tokens))
