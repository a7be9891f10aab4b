"""Beliefs: immutable pytrees that hold what is known about the rewards."""
