"""Frames, mappings and lists to arrays."""

from bayesbandits.tables.cells import BadCell
from bayesbandits.tables.columns import MAX_LEVELS, Column
from bayesbandits.tables.schema import Schema

__all__ = ["MAX_LEVELS", "BadCell", "Column", "Schema"]
