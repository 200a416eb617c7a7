"""The `shardfmt` command."""

from shardfmt.cli.app import main

__all__ = ["main"]
