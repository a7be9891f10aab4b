"""Tracing a NumPyro function, and proving the facts about it that decide its inference method."""
