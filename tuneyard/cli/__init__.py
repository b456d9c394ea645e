"""Private. The `tuneyard` command."""

from tuneyard.cli.app import main

__all__ = ["main"]
