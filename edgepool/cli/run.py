"""`edgepool run`."""

import typer

commands = typer.Typer()
