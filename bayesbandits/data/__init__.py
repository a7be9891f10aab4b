"""Users' tables, labels and arms as arrays, and the records that pass between the layers."""

from bayesbandits.data.cells import BadCell, TableLike
from bayesbandits.data.columns import MAX_LEVELS, Column
from bayesbandits.data.schema import Schema

__all__ = ["MAX_LEVELS", "BadCell", "Column", "Schema", "TableLike"]
