"""The entry point for `python -m jaxadv`."""

from jaxadv.cli.main import run_cli

run_cli()
