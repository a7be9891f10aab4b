"""Learning from a log of any size, by summing each chunk's evidence here or on a Dask cluster."""

import contextlib
import dataclasses
import functools
import math
import operator
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, cast

import jax
import numpy as np
from rich.console import Console

from bayesbandits.agent.agent import Agent, access_of
from bayesbandits.agent.updating import Dating, Intake
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data import cells
from bayesbandits.data.records import Rows
from bayesbandits.inference.evidence import Evidence, Summing
from bayesbandits.inference.history import History, chunks
from bayesbandits.logs.chunks import BadLog, Part
from bayesbandits.logs.columns import Block, Columns
from bayesbandits.logs.extras import require
from bayesbandits.logs.known_files import without_known
from bayesbandits.logs.reader import Log
from bayesbandits.logs.sources import Source
from bayesbandits.logs.typed_parts import FrameRows, ParquetRows
from bayesbandits.models.base import BaseModel
from bayesbandits.numerics import in_float64

if TYPE_CHECKING:
    from distributed import Client

# The sample always holds the log's first rows, from which a default linear model takes its unit.
_FIRST_ROWS = 1024


class Report(NamedTuple):
    """What came of a log's rows."""

    learned: int
    skipped: dict[str, int]  # by the reason
    columns: dict[str, str | None]  # those that gave their times, ids and counts

    @property
    def skips(self) -> list[str]:
        """A sentence for each reason why rows were skipped."""
        return [f"Skipped {count:,} row{'s' * (count != 1)} {why}." for why, count in self.skipped.items() if count]


def learn_from_log(agent: Agent, log: Log, *, progress: bool = True, again: bool = False) -> int:
    """Teach an agent a log's rows, in bounded memory.

    A log that fits the agent's history is learned exactly as by `agent.update`. For a longer one, a conjugate belief
    sums sufficient statistics, and a Laplace belief sums gradients and Hessians once for each Newton step. Its last
    rows stay in the history, for `diagnose`. If any row is at fault, nothing is learned.

    Args:
        agent: The agent, whose model says which context columns are read.
        log: What `read_log` returned. With its `client`, the workers read and sum, and only sums come back.
        progress: Whether to show the pass and the rows read, in a terminal.
        again: Learn a file even if the agent has learned one with the same content.

    Returns:
        The number of rows that were learned. A warning counts any that were skipped, and says why.
    """
    report = learn(agent, log, progress, again)
    if report.skips:
        warnings.warn(" ".join(report.skips), stacklevel=2)
    return report.learned


def learn(agent: Agent, log: Log, progress: bool, again: bool) -> Report:
    """The same, with a report in place of the warning."""
    if not isinstance(log, Log):
        raise ValueError(f"log is {log!r:.80}; pass bb.read_log(source, arm, outcome)")
    with Console(stderr=True, quiet=not progress).status("Reading the log") as status, access_of(agent) as state:
        columns = log.columns(state.learner.model, state.forgets, state.forgets_by_clock)
        intake, whole = Intake(state), log.source
        source, files, known, rewritten = without_known(whole, [log.arm, *log.outcomes.values()], state.files, again)
        reader = _Reader(source, state.learner.model, columns, intake, status.update)
        # Ids are compared in one place, so their rows are read here.
        client = log.client if columns.id is None else None
        if not source.parts:
            learned = 0
        elif state.learner.history.summing is None or (state.forgets and not state.forgets_by_clock):
            intake.learn_in_turn((block.rows for block in reader.blocks()), columns.time is not None)
            learned = reader.learned
        else:
            learned = _sum_up(reader, client, state.learner.history.capacity)
        skipped = {"whose ids were already learned": reader.repeats}
        if source is not whole:
            new = learned + reader.repeats
            skipped[f"of files that were already learned ({cells.listed(known, 3)}; `again=True` learns them)"] = (
                whole.count(log.arm) - new
            )
        if log.is_ledger:
            every = dataclasses.replace(whole, through=None).count(log.arm)
            skipped["of decisions without a final outcome"] = every - learned - sum(skipped.values())
        intake.finish(files)
        state.name_context(columns.context)
    if rewritten and columns.id is None:
        warnings.warn(
            f"{cells.listed(rewritten, 3)} was learned before with other content, and all its rows were learned now; "
            "if files repeat earlier rows, name a column of row ids in `id=`",
            stacklevel=3,
        )
    return Report(
        learned,
        skipped,
        {"Times": columns.time, "Ids": columns.id, "Trials": columns.trials, "Weights": columns.weight},
    )


@dataclasses.dataclass
class _Reader:
    """Reads a log's rows on this machine, and shows how far it has come."""

    source: Source
    model: BaseModel
    columns: Columns
    intake: Intake
    show: Callable[[str], None]
    passes: int = 0
    # Of the log's rows in the last pass.
    learned: int = 0
    repeats: int = 0

    def blocks(self) -> Iterator[Block]:
        self.next_pass()
        self.learned = self.repeats = 0
        for chunk in self.source.chunks(self.columns.names):
            block = self.columns.block(chunk, self.model, self.intake.dating, self.intake.unseen)
            self.learned, self.repeats = self.learned + block.size, self.repeats + chunk.size - block.size
            self.show(f"Pass {self.passes}: {self.learned + self.repeats:,} rows")
            yield block

    def next_pass(self) -> None:
        self.passes += 1
        self.show(f"Pass {self.passes}")


def _sum_up(reader: _Reader, client: Client | None, capacity: int) -> int:
    """Learn the log as one batch if it fits the history, and else in passes. Returns the number of its rows."""
    intake, source = reader.intake, reader.source
    with contextlib.ExitStack() as stack:
        # Parsing text again for every pass would cost far more than the sums, and ids pass only once.
        keeps = client is None and (
            reader.columns.id or any(not isinstance(part, ParquetRows | FrameRows) for part in source.parts)
        )
        spool = _Spool(stack.enter_context(tempfile.TemporaryFile())) if keeps else None
        cluster = None if client is None else _Cluster(reader, client)
        if cluster:
            outline = cluster.outline(capacity)
        else:
            outline = _Outline.of(spool.written(reader.blocks()) if spool else reader.blocks(), capacity)

        def summarise_all(belief: Belief) -> Evidence:
            if cluster:
                total = cluster.evidence(belief)
            elif spool:
                reader.next_pass()
                total = _Sum.of(spool.read(), belief, intake.dating)
            else:
                total = _Sum.of((block.rows for block in reader.blocks()), belief, intake.dating)
            if total.count != outline.count or total.evidence is None:
                raise BadLog(f"{source.name} changed while it was being read; learn from a copy of it")
            return total.evidence

        def in_passes(belief: Belief, history: History) -> Belief:
            assert history.summing and outline.last and outline.sample
            sample, recent = map(intake.dating.aged, (outline.sample, outline.last))
            return history.summing.learn_in_passes(belief, summarise_all, outline.count, sample, recent)

        if outline.count > capacity:
            intake.absorb(in_passes, lambda: math.ceil(outline.observations))
        elif outline.last is not None:
            intake.learn(outline.last, has_times=reader.columns.time is not None)
    return outline.log_rows


@dataclasses.dataclass(frozen=True)
class _Outline:
    """A log's length, its last rows, and a sample from all over it: the rows that drew the lowest lots. They add."""

    size: int
    count: int = 0
    log_rows: int = 0  # the log's own rows behind that count
    observations: float = 0
    last: Rows | None = None
    sample: Rows | None = None
    lots: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))

    @classmethod
    def of(cls, blocks: Iterable[Block], size: int) -> _Outline:
        total = cls(size)
        for rows, log_rows in blocks:
            lots = np.random.default_rng(zlib.crc32(rows.outcome.tobytes(), total.count)).random(len(rows.arm))
            total += cls(size, len(lots), log_rows, rows.count.sum(), rows, rows, lots)
        return total

    def __add__(self, later: _Outline) -> _Outline:
        sums = self.count + later.count, self.log_rows + later.log_rows, self.observations + later.observations
        if not sums[0]:
            return _Outline(self.size, *sums)
        lots = np.concatenate([self.lots, later.lots])
        ranked = np.where(np.arange(len(lots)) < _FIRST_ROWS, -1, lots)
        kept = np.sort(np.argpartition(ranked, min(self.size, len(lots) - 1))[: self.size])
        last = Rows.joined(filter(None, [self.last, later.last])).take(slice(-self.size, None))
        return _Outline(
            self.size, *sums, last, Rows.joined(filter(None, [self.sample, later.sample])).take(kept), lots[kept]
        )


@dataclasses.dataclass(frozen=True)
class _Sum:
    """The evidence of some rows, which adds in float64 wherever it is."""

    count: int = 0
    evidence: Evidence | None = None

    @classmethod
    @in_float64
    def of(cls, blocks: Iterable[Rows], belief: Belief, dating: Dating) -> _Sum:
        total, inference = cls(), cast(Summing, belief.inference)
        for rows in blocks:
            for piece in chunks(dating.aged(rows)):
                total += cls(0, inference.summarise(belief, piece))
            total += cls(len(rows.arm))
        return total

    @in_float64
    def __add__(self, other: _Sum) -> _Sum:
        both = [part.evidence for part in (self, other) if part.evidence is not None]
        evidence = functools.reduce(operator.add, both) if both else None
        # Fetching waits for JAX, so blocks of rows do not pile up in its queue.
        return _Sum(self.count + other.count, jax.device_get(evidence))


@dataclasses.dataclass
class _Spool:
    """Encoded rows in a temporary file."""

    file: BinaryIO
    blocks: int = 0

    def written(self, blocks: Iterable[Block]) -> Iterator[Block]:
        for block in blocks:
            for part in block.rows:
                np.save(self.file, part)
            self.blocks += 1
            yield block

    def read(self) -> Iterator[Rows]:
        self.file.seek(0)
        return (Rows._make(np.load(self.file) for _ in Rows._fields) for _ in range(self.blocks))


class _Cluster:
    """The same passes as tasks, one for each part of the log."""

    def __init__(self, reader: _Reader, client: Client) -> None:
        self._reader, self._client = reader, client
        # A model is compiled by its identity, so each worker must unpack it once, not once for each task.
        job = (reader.model, reader.columns, reader.intake.dating)
        self._packed = require("cloudpickle", "dask", "a cluster").dumps(job)

    def outline(self, size: int) -> _Outline:
        return self._total(functools.partial(_outline_of_part, self._packed, size))

    def evidence(self, belief: Belief) -> _Sum:
        return self._total(functools.partial(_evidence_of_part, self._packed, jax.device_get(jax.tree.leaves(belief))))

    def _total[T](self, summarise: Callable[[Part], T]) -> T:
        self._reader.next_pass()
        return self._reader.source.total(summarise, self._client)


@functools.lru_cache(maxsize=2)
@in_float64
def _unpacked(packed: bytes) -> tuple[BaseModel, Columns, Dating]:
    return require("cloudpickle", "dask", "a cluster").loads(packed)


def _blocks_of_part(packed: bytes, part: Part) -> Iterator[Block]:
    model, columns, dating = _unpacked(packed)
    return (columns.block(chunk, model, dating) for chunk in part.chunks(columns.names))


def _outline_of_part(packed: bytes, size: int, part: Part) -> _Outline:
    return _Outline.of(_blocks_of_part(packed, part), size)


def _evidence_of_part(packed: bytes, leaves: list[np.ndarray], part: Part) -> _Sum:
    model, _, dating = _unpacked(packed)
    belief = jax.tree.unflatten(jax.tree.structure(model.prior()), leaves)
    return _Sum.of((block.rows for block in _blocks_of_part(packed, part)), belief, dating)
