"""`choose` and `observe`."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bayesbandits.agent.agent import Agent
from bayesbandits.agent.decision import RefusedOutcome
from bayesbandits.agent.observing import LATE
from bayesbandits.cli import inputs, output, states
from bayesbandits.cli.settings import Reading
from bayesbandits.data import BadCell, cells
from bayesbandits.logs.chunks import BadLog, Chunk, positions
from bayesbandits.logs.spelling import Spelling, tidy
from bayesbandits.logs.totals import total_among_last


def choose(
    agent: Agent, path: str | None, pairs: Sequence[str], count: int, available: Sequence[str], reading: Reading
) -> dict[str, Sequence | np.ndarray]:
    """One decision for each row of a file, or `count` of them in the context that `NAME=VALUE` pairs give."""
    names, spelling = states.context_names(agent), Spelling(reading.decimal, reading.missing)
    if path is not None and (pairs or count != 1):
        raise ValueError("a file gives one decision for each row; leave --context and --count out")
    if not names and (path is not None or pairs):
        raise ValueError("this agent has no context; pass only --count, for the number of decisions")
    try:
        chunks = _chunks(path, pairs, names, count, reading)
    except BadLog:
        # An agent from Python may know its vector's entries by name.
        if (titles := agent.model.schema.titles) in ((), names):
            raise
        chunks = _chunks(path, pairs, names := titles, count, reading)
    contexts = inputs.joined([chunk.contexts(agent.model.schema, names) for chunk in chunks]) if names else count
    if contexts is None:
        return {"id": [], "arm": [], "propensity": []}
    if blank := sum(chunk.passed_over for chunk in chunks):
        output.note(f"Warning: {output.counted(blank, 'empty row')} among the contexts got no decision.")
    offered = spelling.matching([tidy(text) for text in available], agent.arms) or None
    decisions = agent.choose_many(contexts, available=offered)
    return {"id": decisions.id, "arm": decisions.arm, "propensity": decisions.propensity}


def observe(
    agent: Agent, id_or_path: str, outcome: Sequence[str] | None, arm: str | None, reading: Reading
) -> list[str]:
    """Pass on one outcome, or a file of them, and return the lines that say what came of it."""
    spelling = Spelling(reading.decimal)
    if outcome:
        played = None if arm is None else spelling.matching([tidy(arm)], agent.arms)[0]
        agent.observe(id_or_path, _typed_outcome(outcome, agent.model.outcomes, spelling), arm=played)
        return ["Learned from 1 outcome."]
    if id_or_path != "-" and not Path(id_or_path).exists():
        raise ValueError(f"there is no file {id_or_path}; pass an id and its outcome, or a file with those columns")
    with inputs.source(id_or_path, ["id"], reading) as source:
        columns = states.outcome_columns(agent, source.header)
        chunks = list(source.chunks(["id", *columns.values(), *filter(None, [arm])]))
    if not chunks:
        return ["Learned from 0 outcomes."]
    ids, titles = np.concatenate([chunk.texts("id") for chunk in chunks]), list(columns.values())
    outcomes = inputs.joined([chunk.outcomes(titles, required=len(titles) == 1) for chunk in chunks])
    first = np.sort(np.unique(ids, return_index=True)[1])
    arms = np.concatenate([chunk.labels(arm, agent.arms, required=False) for chunk in chunks])[first] if arm else None
    with inputs.located(chunks, first, **{"outcome": titles[0], "arm": arm or "", **columns}):
        try:
            skipped = agent.observe(ids[first], dict(zip(columns, outcomes[first].T, strict=True)), arm=arms)
        except RefusedOutcome as error:
            raise BadCell(error.row, "id", str(error).removeprefix(f"row {error.row}: ")) from None
    late = [id for id, reason in skipped.items() if reason == LATE]
    repeated = [id for id, reason in skipped.items() if reason != LATE] + np.delete(ids, first).tolist()
    return [f"Learned from {output.counted(len(first) - len(skipped), 'outcome')}."] + [
        f"Skipped {output.counted(len(some), 'outcome')} ({why}): {cells.listed(some, 3)}."
        for some, why in ((repeated, "already observed"), (late, "expired"))
        if some
    ]


def _typed_outcome(texts: Sequence[str], names: Sequence[str], spelling: Spelling) -> float | dict[str, float | None]:
    """One number, or `NAME=NUMBER` pairs. A comma parts two pairs only before a name, as it may be a decimal mark."""
    if len(texts) == len(names) == 1 and "=" not in texts[0]:
        return spelling.number(tidy(texts[0]), "pass the outcome as one")
    pairs = [pair.partition("=") for text in texts for pair in re.split(r",(?=[^,=]*=)", text)]
    if not all(sign for _, sign, _ in pairs) or len({tidy(name) for name, _, _ in pairs}) < len(pairs):
        example = " ".join(f"{name}=..." for name in names) if len(names) > 1 else "one number"
        raise ValueError(f"the outcome is {' '.join(texts)!r:.80}; pass {example}")
    fix = "pass one, or leave that outcome out"
    return {tidy(name): spelling.number(tidy(text), fix) if tidy(text) else None for name, _, text in pairs}


def _chunks(path: str | None, pairs: Sequence[str], names: Sequence[str], count: int, reading: Reading) -> list[Chunk]:
    if path is None:
        return [_typed(pairs, names, count, Spelling(reading.decimal, reading.missing))] if names else []
    with inputs.source(path, names, reading) as source:
        chunks = list(source.chunks(names))
    # The reader leaves the first column that is asked for, a log's arm, to its caller.
    for chunk in chunks[-1:]:
        if total := total_among_last(chunk.columns[names[0]][:, None]):
            raise ValueError(f"{chunk.place(total[0])}: the row {total[1]!r} holds totals; delete it")
    return chunks


def _typed(pairs: Sequence[str], names: Sequence[str], count: int, spelling: Spelling) -> Chunk:
    if not pairs or not all("=" in pair for pair in pairs):
        example = ",".join(f"{name}=..." for name in names)
        raise ValueError(f"this agent needs a context; pass a file, or --context {example!r}")
    header, _, values = zip(*(pair.partition("=") for pair in pairs), strict=True)
    places = positions([tidy(title) for title in header], names, "--context")
    columns = {name: np.full(count, values[at], object) for name, at in places.items()}
    return Chunk(columns, spelling, "--context", 0, count)
