"""The `gswap` command line. Each command imports the library only when it runs, so that `--help` starts quickly."""

from gswap_core.cli.main import main, run_cli

__all__ = ["main", "run_cli"]
