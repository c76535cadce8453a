"""The entry point: parse the command line, run one command, and report an error as a single line."""

from __future__ import annotations

import argparse
import atexit
import io
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress

from gswap_core import __version__, progress
from gswap_core.cli.parser import parse_command
from gswap_core.cli.reporters import JsonLinesReporter, Reporter, TerminalReporter
from gswap_core.cli.signals import install_signal_handlers, start_supervisor_watchdog
from gswap_core.errors import ExitStatus, UserError

# Matches the messages of allocation failures in torch, OpenCV and onnxruntime, which do not raise MemoryError.
_OUT_OF_MEMORY_PATTERN = re.compile(
    "can't allocate memory|not enough memory|out of memory|Insufficient memory|bad_alloc", re.I
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, which default to those of the process, and return its exit status."""
    global_parser = argparse.ArgumentParser(prog="gswap", add_help=False, allow_abbrev=False)
    global_parser.add_argument("--json", action="store_true")
    global_parser.add_argument("--supervised", action="store_true")
    global_parser.add_argument("--version", action="version", version=f"GaussianSwap {__version__}")
    global_options, command_arguments = global_parser.parse_known_args(arguments)
    if global_options.supervised:
        start_supervisor_watchdog()

    reporter: Reporter = JsonLinesReporter() if global_options.json or global_options.supervised else TerminalReporter()
    try:
        with reporter, progress.listening(reporter):
            result = parse_command(command_arguments or ["--help"])()
    except UserError as error:
        reporter.report_error(error.message)
        return error.status
    except OSError as error:
        reporter.report_error(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))
    except KeyboardInterrupt:
        reporter.report_error("interrupted; run the same command to resume")
        return ExitStatus.INTERRUPTED
    except Exception as error:
        if not isinstance(error, MemoryError) and not _OUT_OF_MEMORY_PATTERN.search(str(error)):
            raise
        reporter.report_error("out of memory; try fewer frames or a smaller preset")
    else:
        reporter.report_success()
        return getattr(result, "status", ExitStatus.DONE)
    return ExitStatus.FAILED


def run_cli() -> int:
    """Install the signal handlers, set standard output to UTF-8, and return the exit status of `main`."""
    status: int | None = None

    # Exit handlers run in reverse order, so this one follows those that the command registers.
    @atexit.register
    def skip_interpreter_teardown() -> None:
        """Exit without finalizing the loaded modules, which takes about a second with torch."""
        if status is not None:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                with suppress(OSError):
                    stream.flush()
            os._exit(status)

    install_signal_handlers()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    status = main()
    return status
