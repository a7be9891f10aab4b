"""Which arms are on offer, which are retired, and which position a new one takes."""

import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from bayesbandits.data import TableLike, cells
from bayesbandits.data.arms import Arms
from bayesbandits.data.keyed import marked_labels, mask_in_arm_order
from bayesbandits.data.records import Label, LiveArms
from bayesbandits.numerics import padded_size

# Up to here arms are added one position at a time, since exact planners pay dearly for spare ones.
_FEW_ARMS = 8
_LONGEST_CHAIN = 128


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Change:
    """Labels, as one change to earlier ones. When arms come and go, each decision would otherwise hold them all."""

    earlier: Lineup
    index: int
    added: Label | None  # or None, if the label at the index was removed
    depth: int

    def __iter__(self) -> Iterator[Label]:
        chain = [self]
        while isinstance(whole := chain[-1].earlier, Change):
            chain.append(whole)
        labels = list(whole)
        for change in reversed(chain):
            if change.added is None:
                del labels[change.index]
            else:
                labels.insert(change.index, change.added)
        return iter(labels)


type Lineup = tuple[Label, ...] | Change


class Offer(NamedTuple):
    """The arms that one decision may take."""

    mask: np.ndarray  # by position
    labels: Lineup | None  # None stands for all the arms that the agent began with


class ArmContexts(NamedTuple):
    """The context that each arm had in one decision."""

    labels: tuple[Label, ...]
    contexts: np.ndarray


class ArmSet:
    """An immutable view of the arms. A retired arm keeps its position until a new arm needs it."""

    def __init__(self, known: Arms, retired: tuple[int, ...] = (), original: bool = True) -> None:
        self.known, self.retired, self.original = known, retired, original
        gone = set(retired)
        self.live = LiveArms.among([None if at in gone else label for at, label in enumerate(known.labels)])
        self.labels, self.positions, self.mask = self.live
        self.everything = Offer(self.mask, None if original else self.labels)

    @functools.cached_property
    def on_offer(self) -> Arms:
        """The arms with the retired ones made spare."""
        return functools.reduce(Arms.without, self.retired, self.known)

    @functools.cached_property
    def label_array(self) -> np.ndarray:
        """The label at each position, in an array of their own type if they share one."""
        is_used = self.known.live.mask
        labels = [label if used else self.labels[0] for label, used in zip(self.known.labels, is_used, strict=True)]
        return np.array(labels, None if len(set(map(type, labels))) == 1 else object)

    def position(self, label: Label) -> int:
        """Where a live arm is."""
        try:
            return self.on_offer.position(label)
        except ValueError:
            if self._retired_position(label) is not None:
                raise ValueError(f"arm {label!r} is retired; leave it out, or bring it back with add_arm") from None
            raise

    def offer(self, available: TableLike) -> Offer:
        """The offer that a list of labels makes."""
        mask = self._mask(available)
        return Offer(mask, self._listed(mask))

    def offers(self, available: TableLike, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's mask and labels, from one list of labels, a list for each row, or a mask over the live arms."""
        labels = np.empty(rows, object)
        available = mask_in_arm_order(available, self.labels)
        if available is None or cells.is_cell(available) or all(map(cells.is_cell, available)):
            mask = self.mask if available is None else self._mask(available)
            labels.fill(self.everything.labels if available is None else self._listed(mask))
            return np.broadcast_to(mask, (rows, len(mask))), labels
        if len(available) != rows:
            raise ValueError(f"available has {len(available)} rows, and contexts {rows}; pass one list for each row")
        masks = np.zeros((rows, len(self.mask)), bool)
        if isinstance(available, np.ndarray) and available.dtype == bool:
            if available.shape[1:] != self.positions.shape:
                raise ValueError(f"available has shape {available.shape}; pass one column for each of `agent.arms`")
            masks[:, self.positions] = available
            for row in np.flatnonzero(~masks.any(axis=1))[:1].tolist():
                raise ValueError(f"row {row}: no arm is available; offer at least one")
        else:
            for row, listed in enumerate(available):
                try:
                    masks[row] = self._mask(listed)
                except ValueError as error:
                    raise ValueError(f"row {row}: {error}") from None
        distinct, which = np.unique(masks, axis=0, return_inverse=True)
        return masks, np.fromiter(map(self._listed, distinct), object)[which]

    def mask_of(self, labels: Lineup | None) -> np.ndarray:
        """The positions that a past offer's arms hold now."""
        offered = set(self.labels if labels is None or labels is self.everything.labels else labels)
        return np.array([label in offered for label in self.known.labels])

    def by_label(self, contexts: np.ndarray) -> ArmContexts:
        """The live arms' contexts, from one for each position."""
        return ArmContexts(self.labels, contexts[self.positions])

    def by_position(self, shown: ArmContexts) -> np.ndarray:
        """The inverse of `by_label`. An arm that had no context borrows that of the arm before it."""
        rows: dict[Label | None, int] = {label: row for row, label in enumerate(shown.labels)}
        found = np.array([rows.get(label, -1) for label in self.known.labels])
        return shown.contexts[
            np.maximum(found[np.maximum.accumulate(np.where(found < 0, 0, np.arange(len(found))))], 0)
        ]

    def without(self, label: Label) -> ArmSet:
        """These arms with this arm retired."""
        position = self.position(label)
        if len(self.labels) == 1:
            raise ValueError(f"{label!r} is the only arm left; add another before retiring it")
        return self._changed(self.known, (*self.retired, position), position)

    def adding(
        self, label: Label, features: object, payoff: float | None, busy: Collection[int], reuse: bool
    ) -> tuple[ArmSet, int | None]:
        """These arms with a new arm, and its position; None if a retired arm has only come back.

        `busy` positions still wait for outcomes. Without `reuse`, the arms only ever grow, one position at a time.
        """
        known = self.known
        former = self._retired_position(label)
        if former is not None:
            unchanged = features is None and payoff is None and known.table.payoff[former] != 0
            known = known.without(former)
            if unchanged or known.with_arm(former, label, features, payoff) == self.known:
                return self._changed(self.known, tuple(at for at in self.retired if at != former), former), None
        size = len(known)
        spare = [at for at in np.flatnonzero(~known.live.mask).tolist() if at not in self.retired]
        idle = [at for at in self.retired if at not in busy]
        if reuse and spare:
            position = spare[0]
        elif reuse and len(idle) >= max(_FEW_ARMS // 2, size // 8):
            # The longest retired goes first, and only from a crowd, so logs that name a recent one still fit.
            position, known = idle[0], known.without(idle[0])
        else:
            position, known = size, known.padded(padded_size(size + 1, 1) if reuse and size >= _FEW_ARMS else size)
        retired = tuple(at for at in self.retired if at != position)
        return self._changed(known.with_arm(position, label, features, payoff), retired, position), position

    def _changed(self, known: Arms, retired: tuple[int, ...], position: int) -> ArmSet:
        """The arms after the one at this position has come or gone."""
        arms, earlier = ArmSet(known, retired, False), self.everything.labels or self.labels
        if (depth := earlier.depth + 1 if isinstance(earlier, Change) else 1) <= _LONGEST_CHAIN:
            added = known.labels[position] if arms.mask[position] else None
            arms.everything = Offer(
                arms.mask, Change(earlier, int(arms.positions.searchsorted(position)), added, depth)
            )
        return arms

    def _retired_position(self, label: Label) -> int | None:
        position = self.known.lookup.find(label) if cells.is_cell(label) else None
        return position if position in self.retired else None

    def _mask(self, available: TableLike) -> np.ndarray:
        if cells.is_cell(available):
            raise ValueError(f"available is {available!r}; pass a list of labels, such as [{self.labels[0]!r}]")
        mask = np.zeros(len(self.mask), bool)
        for label in available if type(available) is list else marked_labels(available):
            position = self.position(label)
            if isinstance(label, bool | np.bool_) and type(self.known.labels[position]) is not bool:
                raise ValueError("available holds True and False; pass the labels of the arms that may be chosen")
            mask[position] = True
        if not mask.any():
            raise ValueError("no arm is available; offer at least one")
        return mask

    def _listed(self, mask: np.ndarray) -> tuple[Label, ...]:
        return tuple(map(self.known.label, np.flatnonzero(mask).tolist()))
