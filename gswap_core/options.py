"""Options of the top-level functions: their metadata, their validation and their names outside Python.

A function's signature is the only definition of its options. The command line and the batch file are derived from it.
"""

from __future__ import annotations

import inspect
import reprlib
import textwrap
import typing
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from types import SimpleNamespace
from typing import Any

from gswap_core.errors import UserError
from gswap_core.messages import Reference, format_message

_OPTION_NAMES = {"sources": "source", "output": "out"}


@dataclass(frozen=True)
class Option:
    """The metadata of a parameter, declared as `Annotated[python_type, Option(...)]`."""

    help: str
    """A template for `format_message`. For a bool, it is an imperative sentence that describes the value True."""
    metavar: str | None = None
    cli_type: Any = None
    """The type that the command line parses, if it is not the Python type."""
    is_path: bool = False
    """Whether a string value is a path, which a batch file resolves against its own directory."""
    bounds: tuple[int, int] | None = None
    """The inclusive minimum and maximum of a number."""
    validate: Callable[[Any], None] | None = None
    """A further check that raises `UserError` for an invalid value."""


@dataclass(frozen=True)
class Parameter:
    """A parameter of a top-level function."""

    name: str
    python_type: Any
    option: Option
    default: Any
    is_positional: bool

    @property
    def is_required(self) -> bool:
        return self.default is inspect.Parameter.empty

    def validate_value(self, value: Any) -> Any:
        """Return `value` converted to `python_type`. Raise `UserError` if it is not valid for this parameter."""
        # pydantic is imported here so that `gswap --help` does not load it.
        from pydantic import TypeAdapter, ValidationError

        reference = Reference("parameter", self.name)
        try:
            value = TypeAdapter(self.python_type).validate_python(value, strict=True)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].replace("Input should be", "expected")
            raise UserError(format_message("{} is {}; {}", reference, reprlib.repr(value), cause)) from error
        if value is not None and self.option.bounds:
            validate_range(reference, value, self.option.bounds)
        if value is not None and self.option.validate:
            self.option.validate(value)
        return value


def validate_range(name: str | Reference, value: float, bounds: tuple[int, int]) -> None:
    """Raise `UserError` unless `value` is within the inclusive `bounds`."""
    if not bounds[0] <= value <= bounds[1]:
        raise UserError(format_message("{} is {}; expected a value from {} to {:,}", name, value, *bounds))


def get_parameters(function: Callable[..., Any]) -> dict[str, Parameter]:
    """Return the parameters of a top-level `function` by name, in the order of its signature."""
    # The return annotation is not evaluated, because its type may be imported only for type checking.
    annotations = {name: text for name, text in function.__annotations__.items() if name != "return"}
    namespace, parameters = inspect.unwrap(function).__globals__, {}
    hints = typing.get_type_hints(SimpleNamespace(__annotations__=annotations), namespace, include_extras=True)
    for name, parameter in inspect.signature(function).parameters.items():
        python_type, option = typing.get_args(hints[name])
        is_positional = parameter.kind is not parameter.KEYWORD_ONLY
        parameters[name] = Parameter(name, python_type, option, parameter.default, is_positional)
    return parameters


def get_option_name(parameter_name: str) -> str:
    """Return the name that the command line and the batch file use for the API's `parameter_name`."""
    return _OPTION_NAMES.get(parameter_name, parameter_name)


def format_flag(parameter_name: str) -> str:
    """Return the command-line flag of `parameter_name`, such as `--skin-tone` for `skin_tone`."""
    return "--" + get_option_name(parameter_name).replace("_", "-")


def define_command[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wrap a top-level `function` so that it validates its arguments, and append its options to its docstring."""
    parameters, signature = get_parameters(function), inspect.signature(function)

    @wraps(function)
    def call_with_validation(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            bound.arguments[name] = parameters[name].validate_value(value)
        return function(*bound.args, **bound.kwargs)

    entries = "\n".join(f"{name}: {format_message(parameter.option.help)}" for name, parameter in parameters.items())
    if entries:
        call_with_validation.__doc__ = f"{inspect.getdoc(function)}\n\nArgs:\n{textwrap.indent(entries, '    ')}"
    return call_with_validation
