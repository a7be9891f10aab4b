"""The `bayesbandits` command. Nothing here imports JAX until a command runs."""

from bayesbandits.cli.app import main

__all__ = ["main"]
