"""Learning from a log of any size, by summing each chunk's evidence here or on a Dask cluster."""

import contextlib
import dataclasses
import functools
import operator
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import jax
import numpy as np
from rich.console import Console

from bayesbandits.agent.agent import Agent
from bayesbandits.beliefs.parametric import Evidence, Parametric
from bayesbandits.beliefs.passes import fit_in_passes
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data.records import Rows
from bayesbandits.inference.history import History, chunks
from bayesbandits.logs.chunks import BadLog, Part
from bayesbandits.logs.csv_files import CsvFile
from bayesbandits.logs.extras import require
from bayesbandits.logs.reader import Layout, Log
from bayesbandits.models.base import BaseModel
from bayesbandits.numerics import in_float64

# The sample always holds the log's first rows, from which a default linear model takes its unit.
_FIRST_ROWS = 1024


def learn_from_log(agent: Agent, log: Log, *, progress: bool = True) -> int:
    """Teach an agent every row of a log, in bounded memory, and return the number of rows.

    A log that fits the agent's history is learned exactly as by `agent.update`. For a longer one, a conjugate belief
    sums sufficient statistics, and a Laplace belief sums gradients and Hessians once for each Newton step. Its last
    rows stay in the history, for `diagnose`. If any row is at fault, nothing is learned.

    Args:
        agent: The agent, whose model says which context columns are read.
        log: What `read_log` returned. With its `client`, the workers read and sum, and only sums come back.
        progress: Whether to show the pass and the rows read, in a terminal.
    """
    if not isinstance(log, Log):
        raise ValueError(f"log is {log!r:.80}; pass bb.read_log(source, arm, outcome)")
    learned = 0
    with Console(stderr=True, quiet=not progress).status("Reading the log") as status:
        layout = log.layout(agent.model)

        def learn(belief: Belief, history: History) -> Belief:
            nonlocal learned
            before, reader = history.count, _Reader(agent.model, layout, status.update)
            if isinstance(belief, Parametric):
                belief = _sum_up(belief, history, log, reader)
            else:
                for rows in reader.whole(log):
                    belief = history.learn(belief, rows)
            learned = history.count - before
            return belief

        agent.absorb(learn, layout.context)
    return learned


@dataclasses.dataclass
class _Reader:
    model: BaseModel
    layout: Layout
    show: Callable[[str], None]
    passes: int = 0

    def whole(self, log: Log) -> Iterator[Rows]:
        return self.shown(self.layout.rows(chunk, self.model) for chunk in log.source.chunks(self.layout.names))

    def shown(self, blocks: Iterable[Rows]) -> Iterator[Rows]:
        self.next_pass()
        count = 0
        for rows in blocks:
            count += len(rows.arm)
            self.show(f"Pass {self.passes}: {count:,} rows")
            yield rows

    def next_pass(self) -> None:
        self.passes += 1
        self.show(f"Pass {self.passes}")


def _sum_up(belief: Parametric, history: History, log: Log, reader: _Reader) -> Belief:
    with contextlib.ExitStack() as stack:
        if log.client is not None:
            cluster = _Cluster(log, reader, belief)
            outline, evidence_at = cluster.outline(history.capacity), cluster.evidence
        else:
            # Parsing text again for every pass would cost far more than the sums.
            is_text = any(isinstance(part, CsvFile) for part in log.source.parts)
            spool = _Spool(stack.enter_context(tempfile.TemporaryFile())) if is_text else None
            outline = _Outline.of(spool.written(reader.whole(log)) if spool else reader.whole(log), history.capacity)

            def evidence_at(belief: Parametric) -> _Sum:
                return _Sum.of(reader.shown(spool.read()) if spool else reader.whole(log), belief)

        if outline.last is None or outline.count <= history.capacity:
            return belief if outline.last is None else history.learn(belief, outline.last)

        def summarise_all(belief: Parametric) -> Evidence:
            total = evidence_at(belief)
            if total.count != outline.count:
                raise BadLog(f"{log.source.name} changed while it was being read; learn from a copy of it")
            return total.evidence

        fitted = fit_in_passes(belief, summarise_all, start=history.copy().learn(belief, outline.sample))
    history.count_folded(fitted, outline.count, recent=outline.last)
    return fitted


@dataclasses.dataclass(frozen=True)
class _Outline:
    """A log's length, its last rows, and a sample from all over it: the rows that drew the lowest lots. They add."""

    size: int
    count: int = 0
    last: Any = None
    sample: Any = None
    lots: Any = None

    @classmethod
    def of(cls, blocks: Iterable[Rows], size: int) -> _Outline:
        total = cls(size)
        for rows in blocks:
            lots = np.random.default_rng(zlib.crc32(rows.outcome.tobytes(), total.count)).random(len(rows.arm))
            total += cls(size, len(lots), rows, rows, lots)
        return total

    def __add__(self, later: _Outline) -> _Outline:
        both = [outline for outline in (self, later) if outline.count]
        if not both:
            return self
        lots = np.concatenate([outline.lots for outline in both])
        ranked = np.where(np.arange(len(lots)) < _FIRST_ROWS, -1, lots)
        kept = np.sort(np.argpartition(ranked, min(self.size, len(lots) - 1))[: self.size])
        last = _joined([outline.last for outline in both], slice(-self.size, None))
        return _Outline(self.size, self.count + later.count, last, _joined([o.sample for o in both], kept), lots[kept])


def _joined(blocks: list[Rows], index: Any) -> Rows:
    return Rows._make(np.concatenate(parts)[index] for parts in zip(*blocks, strict=True))


@dataclasses.dataclass(frozen=True)
class _Sum:
    """The evidence of some rows, which adds in float64 wherever it is."""

    count: int = 0
    evidence: Evidence = None

    @classmethod
    @in_float64
    def of(cls, blocks: Iterable[Rows], belief: Parametric) -> _Sum:
        total = cls()
        for rows in blocks:
            total += cls(len(rows.arm), functools.reduce(operator.add, map(belief.summarise, chunks(rows))))
        return total

    @in_float64
    def __add__(self, other: _Sum) -> _Sum:
        evidence = functools.reduce(operator.add, [part.evidence for part in (self, other) if part.count] or [None])
        # Fetching waits for JAX, so blocks of rows do not pile up in its queue.
        return _Sum(self.count + other.count, jax.device_get(evidence))


@dataclasses.dataclass
class _Spool:
    """Encoded rows in a temporary file."""

    file: BinaryIO
    blocks: int = 0

    def written(self, blocks: Iterable[Rows]) -> Iterator[Rows]:
        for rows in blocks:
            for part in rows:
                np.save(self.file, part)
            self.blocks += 1
            yield rows

    def read(self) -> Iterator[Rows]:
        self.file.seek(0)
        return (Rows._make(np.load(self.file) for _ in Rows._fields) for _ in range(self.blocks))


class _Cluster:
    """The same passes as tasks, one for each part of the log."""

    def __init__(self, log: Log, reader: _Reader, belief: Parametric) -> None:
        self._log, self._reader = log, reader
        # A model is compiled by its identity, so each worker must unpack it once, not once for each task.
        self._packed = require("cloudpickle", "dask", "a cluster").dumps((reader.model, reader.layout, belief))

    def outline(self, size: int) -> _Outline:
        return self._total(functools.partial(_outline_of_part, self._packed, size))

    def evidence(self, belief: Parametric) -> _Sum:
        return self._total(functools.partial(_evidence_of_part, self._packed, jax.device_get(jax.tree.leaves(belief))))

    def _total(self, summarise: Callable[[Part], Any]) -> Any:
        self._reader.next_pass()
        return self._log.source.total(summarise, self._log.client)


@functools.lru_cache(maxsize=2)
@in_float64
def _unpacked(packed: bytes) -> tuple[BaseModel, Layout, Parametric]:
    return require("cloudpickle", "dask", "a cluster").loads(packed)


def _rows_of_part(packed: bytes, part: Part) -> Iterator[Rows]:
    model, layout, _ = _unpacked(packed)
    return (layout.rows(chunk, model) for chunk in part.chunks(layout.names))


def _outline_of_part(packed: bytes, size: int, part: Part) -> _Outline:
    return _Outline.of(_rows_of_part(packed, part), size)


def _evidence_of_part(packed: bytes, leaves: list[np.ndarray], part: Part) -> _Sum:
    return _Sum.of(_rows_of_part(packed, part), jax.tree.unflatten(jax.tree.structure(_unpacked(packed)[2]), leaves))
