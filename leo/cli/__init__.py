"""The `leo-rl` command."""

from leo.cli.entry import main

__all__ = ["main"]
