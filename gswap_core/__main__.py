from gswap_core.cli import run_cli

raise SystemExit(run_cli())
