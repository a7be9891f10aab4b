"""Many compiled runs of planners in an environment."""

from bayesbandits.simulation.driver import simulate

__all__ = ["simulate"]
