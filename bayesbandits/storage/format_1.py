"""The migration from format 1, which version 0.1.0 wrote.

Such a file has a table of decisions, a table of learned rows ("lessons"), a snapshot in named parts, and the calls that
its learner has had since ("changes"). Making those calls takes the model, so they are handed on in the new snapshot.
"""

import datetime
import itertools
import json
import math
import sqlite3
import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from bayesbandits.storage import events
from bayesbandits.storage.encoding import Named, Plain, untagged
from bayesbandits.storage.log import EventLog
from bayesbandits.storage.protocol import Store, damaged

_TABLES = ("head", "parts", "changes", "lessons", "decisions")
_STATUSES = (*events.OPEN, "learned", "expired", "defaulted", "failed")
# Format 1 named a plan by its class.
_PLANS = {"_Plan": "LookaheadPlan", "Plan": "DeepPlan"}
_OUTCOME = "y"


def migrate(db: sqlite3.Connection, target: Store) -> None:
    """Write the agent in `db` to an empty store. Both are inside transactions, which may be the same one."""
    try:
        _Migration(db, EventLog(target)).run()
    except (KeyError, IndexError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise damaged(target, f"a record of format 1 is malformed: {error!r:.80}") from None


def drop_tables(db: sqlite3.Connection) -> None:
    """Remove what has been migrated. A process of the old version then fails, where it would have written unseen."""
    for table in _TABLES:
        db.execute(f"DROP TABLE {table}")


class _Migration:
    def __init__(self, db: sqlite3.Connection, log: EventLog) -> None:
        self._db, self._log = db, log
        self._head = next(self._rows("SELECT * FROM head"), {})
        self._parts = {row["name"]: self._decoded(row) for row in self._rows("SELECT * FROM parts")}
        self._known, self._retired, self._original = self._parts["roster"]
        self._width = self._parts["setup"]["model"]["schema"].fields["width"]

    def run(self) -> None:
        head, setup, log = self._head, self._parts["setup"], self._log
        # A file without this part, as the release wrote it, has a clock that was never in doubt.
        tracking = self._parts.get("tracking", {"clock": {"doubted": head["now"]}, "titles": ()})
        log.restart({"now": head["now"], "sure": head["now"]} | tracking["clock"])
        decisions = self._rows("SELECT * FROM decisions ORDER BY number")
        log.append(map(self._archived, itertools.batched(decisions, events.MOST_ROWS, strict=False)))
        log.append(self._learned_rows(isinstance(setup["settings"]["half_life"], datetime.timedelta)))
        log.append([events.StateReplaced(reason="migrated from format 1")])

        model = setup["model"] | {name: setup["model"][name].fields for name in ("arms", "schema")}
        # Those that do not say were promised to go on exactly as they would have.
        seed = setup["seed"] if setup.get("seeded", True) else None
        log.put(events.Setup(model={"edition": 1} | model, settings=setup["settings"], seed=seed))
        opened = list(self._rows("SELECT * FROM decisions WHERE status IN ('pending', 'held') ORDER BY number"))
        snapshot = events.Snapshot(
            arms={"known": self._known.fields, "retired": self._retired, "original": self._original},
            learner=_learner(self._parts["learner"]),
            open_decisions=self._archived(opened).fields(),
            open_positions=[row["position"] for row in opened],
            made=head["made"],
            learned=head["learned"],
            round=head["round"],
            pauses=tracking["pauses"] if "pauses" in tracking else self._implied_pauses(opened),
            writers=dict(self._db.execute("SELECT tag, max(number) + 1 FROM decisions GROUP BY tag")),
            files={},
            titles=list(tracking["titles"]),
            notes=self._parts["notes"],
            format_1_calls=self._calls(),
        )
        log.put(snapshot)
        log.commit(identity=head["identity"], token=head["version"], shared=bool(head["shared"]))

    def _archived(self, rows: Iterable[dict[str, Plain]]) -> events.Archived:
        rows = list(rows)
        if any(row["status"] not in _STATUSES or len(row["context"]) != 8 * self._width for row in rows):
            raise damaged(self._log.store, "a decision is malformed")
        offers = {text: json.loads(text) for text in {row["available"] for row in rows}}
        offers = {text: labels and tuple(labels) for text, labels in offers.items()}
        shown = list(map(self._shown, rows))
        arm_lists, (offered, described) = events.indexed_lists(
            [offers[row["available"]] for row in rows], [labels for labels, _ in shown]
        )
        return events.Archived(
            writers=[row["tag"] for row in rows],
            numbers=[row["number"] for row in rows],
            times=[row["time"] for row in rows],
            rounds=[row["round"] for row in rows],
            arms=[json.loads(row["arm"]) for row in rows],
            propensities=[row["propensity"] or math.nan for row in rows],
            contexts=np.frombuffer(b"".join(row["context"] for row in rows), "<f8").reshape(len(rows), self._width),
            arm_lists=arm_lists,
            offered=offered,
            described=described,
            arm_contexts=described and [contexts for _, contexts in shown],
            statuses=[row["status"] for row in rows],
            outcomes={_OUTCOME: np.array([row["outcome"] for row in rows], float)},
        )

    def _shown(self, row: dict[str, Plain]) -> tuple[tuple[events.Label, ...] | None, np.ndarray | None]:
        """Every arm's context, if it was kept. It lies by position, which may since have gone to another arm."""
        if not row["shown"] or not (self._original or row["status"] in events.OPEN):
            return None, None
        contexts = np.frombuffer(row["shown"], "<f8").reshape(-1, self._width)
        labels = self._known.fields["labels"][: len(contexts)]
        live = [position for position, label in enumerate(labels) if label is not None]
        return tuple(labels[position] for position in live), contexts[live]

    def _learned_rows(self, by_clock: bool) -> Iterator[events.RowsLearned]:
        lessons = map(self._decoded, self._rows("SELECT * FROM lessons ORDER BY sequence"))
        while True:
            arms, tables = [], []
            for lesson in lessons:
                arms += lesson["arms"]
                tables.append(lesson["table"])
                if len(arms) >= events.MOST_ROWS:
                    break
            if not tables:
                return
            table = np.concatenate(tables)
            (outcome, weight, when), unknown = table[:, :3].T, np.full(len(table), np.nan)
            yield events.RowsLearned(
                time=self._head["now"],
                arms=arms,
                contexts=table[:, 3:],
                outcomes={_OUTCOME: outcome},
                counts=weight,
                times=when if by_clock else unknown,
                rounds=unknown if by_clock else when,
            )

    def _calls(self) -> list[tuple[Plain, ...]]:
        since = self._head["snapshot_revision"]
        changes = list(self._rows("SELECT * FROM changes WHERE revision > ? ORDER BY revision", since))
        if len(changes) != self._head["revision"] - since:
            raise damaged(self._log.store, "some changes are missing")
        return [call for change in changes for call in self._decoded(change)["calls"]]

    def _implied_pauses(self, opened: list[dict[str, Plain]]) -> list[tuple[int, int]]:
        """The release made each decision a round, so any other round was a logged row."""
        query = "SELECT round, number FROM decisions WHERE number >= ? ORDER BY number"
        marks = self._db.execute(query, [opened[0]["number"] if opened else self._head["made"]]).fetchall()
        pairs = itertools.pairwise([*marks, (self._head["round"] + 1, self._head["made"])])
        runs = ((round, later[0] - round - later[1] + number) for (round, number), later in pairs)
        return [(after, length) for after, length in runs if length]

    def _rows(self, query: str, *values: int) -> Iterator[dict[str, Plain]]:
        cursor = self._db.execute(query, values)
        names = [column[0] for column in cursor.description]
        return (dict(zip(names, row, strict=True)) for row in cursor)

    def _decoded(self, row: dict[str, Plain]) -> Plain:
        if zlib.crc32(row["arrays"], zlib.crc32(row["text"].encode())) != row["checksum"]:
            raise damaged(self._log.store, "a checksum does not match")
        return _decode(row["text"], row["arrays"])


def _decode(text: str, arrays: bytes) -> Plain:
    """In format 1, every JSON object is a tag with its body."""

    def value(data: Plain) -> Plain:
        if type(data) is not dict:
            return list(map(value, data)) if type(data) is list else data
        [(tag, body)] = data.items()
        if tag in ("arms", "schema", "belief"):
            return Named(tag.title(), body)
        if tag == "record":
            return Named(_PLANS.get(body[1], body[1]), value(body[2]))
        return Named("Unknown", None) if tag == "solved_again" else untagged(tag, value(body), arrays)

    return value(json.loads(text))


def _learner(old: dict[str, Plain]) -> dict[str, Plain]:
    history, planner = dict(old["history"]), old["planner"]
    outcome = history.pop("rows.outcome")
    history |= {"rows.outcomes": outcome[:, None], "rows.count": np.ones(len(outcome)), "rows.time": outcome * np.nan}
    return old | {
        "arms": old["arms"].fields,
        "planner": planner | {"settings": {name: _decode(*value) for name, value in planner["settings"].items()}},
        "plan_structure": _decode(*old["plan_structure"]),
        "history": _with_named_arms(history),
        **{name: _with_named_arms(old[name]) for name in ("belief", "plan", "state")},
    }


def _with_named_arms(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A belief held its arms as one table. That stays too, as a custom planner may have an array of that name."""
    named = dict(arrays)
    for path, table in arrays.items():
        if path.rpartition(".")[2] == "arms" and table.ndim == 2 and table.shape[1] >= 2:
            named |= {f"{path}.value": table[:, 0], f"{path}.payoff": table[:, 1], f"{path}.features": table[:, 2:]}
    return named
