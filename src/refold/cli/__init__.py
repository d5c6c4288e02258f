"""The `refold` command."""

from refold.cli.commands import main

__all__ = ["main"]
