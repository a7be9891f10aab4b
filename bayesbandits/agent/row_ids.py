"""The ids of logged rows, kept as 64-bit hashes so that ten million of them take 80 MB."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from bayesbandits.data import BadCell, cells


def id_texts(ids: Iterable[object], column: str = "ids") -> list[str]:
    """Ids as text, so that 7, 7.0 and "7" are one id whichever kind of file they came from."""
    texts = []
    for row, id in enumerate(ids):
        if type(id) is not str and type(id) is not int:
            id = cells.plain(id)
            if isinstance(id, float) and abs(id) >= 2**53:
                raise BadCell(row, column, f"{id} may have lost digits as a float; pass ids as text or as integers")
            id = "" if cells.is_empty(id) else int(id) if isinstance(id, float) and id.is_integer() else id
        if not (text := str(id).strip()):
            raise BadCell(row, column, "the cell is empty; give every row its id")
        texts.append(text)
    return texts


def hashed(ids: Sequence[str]) -> np.ndarray:
    """Each id's hash, which is part of the file format."""
    digests = (hashlib.blake2b(id.encode(errors="surrogatepass"), digest_size=8).digest() for id in ids)
    return np.frombuffer(b"".join(digests), "<u8")


class IdSet:
    """Hashes in a few sorted runs of falling length, so that adding some does not sort them all again."""

    def __init__(self) -> None:
        self._runs: list[np.ndarray] = []

    def __len__(self) -> int:
        return sum(map(len, self._runs))

    def add(self, hashes: np.ndarray) -> None:
        """Take hashes that are not in the set yet."""
        if len(hashes):
            while self._runs and len(self._runs[-1]) <= 2 * len(hashes):
                hashes = np.concatenate([self._runs.pop(), hashes])
            self._runs.append(np.sort(hashes))

    def holds(self, hashes: np.ndarray) -> np.ndarray:
        """Whether each of these is in the set."""
        found = np.zeros(len(hashes), bool)
        for run in self._runs:
            found |= run[np.minimum(run.searchsorted(hashes), len(run) - 1)] == hashes
        return found

    def hashes(self) -> np.ndarray:
        """All of them."""
        return np.concatenate([np.zeros(0, np.uint64), *self._runs])
