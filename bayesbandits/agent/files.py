"""A whole agent into its file and out again.

A file holds the ledger and the counters as they are now, and the learner as a snapshot with the changes since. It
also keeps every row that was learned, by label, from which a changed model can be fitted.
"""

import contextlib
import dataclasses
import os
import secrets
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from bayesbandits.agent import identity, snapshot
from bayesbandits.agent.arm_set import Roster
from bayesbandits.agent.encoding import Encoded, decode, encode
from bayesbandits.agent.ledger import Columns, Ledger
from bayesbandits.agent.recoding import recode_log
from bayesbandits.agent.settings import Settings, length
from bayesbandits.agent.state import Desk
from bayesbandits.agent.storage import FilePath, Head, StorageError, Store, UnreadableFile
from bayesbandits.agent.timeline import Pauses, Timeline
from bayesbandits.data.arms import Arms
from bayesbandits.data.records import Rows
from bayesbandits.models.base import BaseModel
from bayesbandits.planners.protocol import Planner
from bayesbandits.runtime.learner import Learner

_PARTS = ("setup", "roster", "learner", "notes", "tracking")
LESSONS_AT_ONCE = 20_000
_LESSONS_REDATED = 10_000
_BLANK = Head("", "", 0, False, 0, 0, 0, 0, 0, 0)


class Contents(NamedTuple):
    """What was read from a file in one transaction, before any slow work is done with it."""

    head: Head
    parts: dict[str, Any]
    changes: list[Encoded]
    decisions: Columns


def read(store: Store, closed: bool) -> Contents:
    """The agent in a file, with its open decisions and, if wanted, the latest closed ones."""
    store.require_agent()
    head, parts = (
        store.head(),
        {name: decode(store.part(name)) for name in _PARTS if name != "tracking" or store.has_part(name)},
    )
    since = head.made - closed * parts["setup"]["settings"]["ledger_size"]
    decisions = store.decisions(parts["setup"]["model"]["schema"].width, since)
    changes = store.changes_after(head.snapshot_revision)
    if len(changes) != head.revision - head.snapshot_revision:
        raise store.damaged("some changes are missing")
    return Contents(head, parts, changes, decisions)


def restore(contents: Contents, model: BaseModel | None, planner: Planner | None) -> Desk:
    """The agent as it was, after checking that the model and planner are the ones it had."""
    setup, roster = contents.parts["setup"], Roster(*contents.parts["roster"])
    base = identity.stored_model(setup["model"], model, roster, replay=False)
    learner = snapshot.restore(contents.parts["learner"], base, planner, length(setup["settings"]["half_life"]))
    for change in contents.changes:
        repeat(learner, decode(change)["calls"])
    desk = desk_around(contents, base, roster, learner)
    desk.seen[contents.head.version] = learner.learned
    return desk


def repeat(learner: Learner, calls: Iterable[tuple[Any, ...]]) -> None:
    """Do to a learner what a journal says was done to another copy of it."""
    for name, *arguments in calls:
        if name not in Learner.JOURNALLED:
            raise UnreadableFile(f"the file holds a change of the unknown kind {name!r:.40}; restore a backup")
        getattr(learner, name)(*arguments)
    learner.flush()


def save(desk: Desk, path: FilePath, overwrite: bool, source: Store | None) -> None:
    """Write an agent in one transaction. One that lives in the file `source` takes its whole log along."""
    parts, decisions = _parts(desk), desk.ledger.columns(desk.ledger.kept_rows())
    try:
        with contextlib.closing(Store(path, create=True)) as store, store.transaction(write=True):
            head = None if store.is_blank() else store.head()
            if head and head.shared and head.version not in desk.seen and not overwrite:
                raise StorageError(
                    f"{store.path} is in use through Agent.open, and holds work that this agent has not seen. "
                    "Open it to join in, save to another path, or pass overwrite=True to discard it"
                )
            follows = head is not None and head.version in desk.seen and source is None
            written = write(store, desk, head if follows else None, source, parts, decisions)
    except UnreadableFile as error:
        if not overwrite:
            raise UnreadableFile(f"{error}. To replace it, pass overwrite=True") from None
        os.unlink(path)
        return save(desk, path, False, source)
    desk.seen.pop(head.version if head else "", None)
    desk.seen[written.version] = desk.learner.learned


def write(
    store: Store,
    desk: Desk,
    previous: Head | None,
    source: Store | None = None,
    parts: dict[str, Encoded] | None = None,
    decisions: Columns | None = None,
) -> Head:
    """Write an agent, keeping the log of the file's `previous` version if it has carried on from there."""
    learner, ledger = desk.learner, desk.ledger
    parts = parts or _parts(desk)
    if previous is None:
        store.clear()
    else:
        old = decode(store.part("setup"))["model"]["schema"]
        if old != learner.model.schema:
            recode_log(store, old, learner.model.schema)
        store.drop_open_decisions()
        store.drop_changes(previous.revision)
    if source is None:
        write_lesson(store, *learner.latest(learner.learned - (desk.seen[previous.version] if previous else 0)))
    else:
        store.copy_log(source)
    store.write_decisions(decisions or ledger.columns(ledger.kept_rows()))
    for name, encoded in parts.items():
        store.write("parts", name, encoded)
    head = next_head(desk, previous or _BLANK._replace(identity=secrets.token_hex(8)))
    head = head._replace(snapshot_revision=head.revision, backlog=0)
    store.write_head(head)
    return head


def twin(desk: Desk) -> Desk:
    """An independent agent in memory, as if this one had been saved and loaded."""
    parts, ledger = {name: decode(part) for name, part in _parts(desk).items()}, desk.ledger
    contents = Contents(next_head(desk, _BLANK), parts, [], ledger.columns(ledger.kept_rows()))
    other = restore(contents, desk.base, desk.learner.planner)
    other.read_clock = desk.read_clock
    return other


def next_head(desk: Desk, head: Head) -> Head:
    """The counters after one more write."""
    counters = {"made": desk.ledger.made, "round": desk.round, "now": desk.now, "learned": desk.learner.learned}
    return head._replace(version=secrets.token_hex(8), revision=head.revision + 1, **counters)  # type: ignore[arg-type]


def write_lesson(store: Store, arms: Arms, rows: Rows, when: np.ndarray) -> None:
    """Add learned rows to the log."""
    for start in range(0, len(when), LESSONS_AT_ONCE):
        piece = slice(start, start + LESSONS_AT_ONCE)
        context, arm, value, outcome, weight = rows.take(piece)
        labels = value.tolist() if arms.numeric else [arms.labels[position] for position in arm.tolist()]
        table = np.column_stack([outcome, weight, when[piece], context])
        store.write("lessons", None, encode({"arms": labels, "table": table}))


def redate_lessons(store: Store, now: float) -> None:
    """Date the latest rows of the log to this time, if a wrong clock has put them after it."""
    for sequence, encoded in store.latest_lessons(_LESSONS_REDATED):
        lesson = decode(encoded)
        if (when := lesson["table"][:, 2]).max() > now:
            np.minimum(when, now, out=when)
            store.write("lessons", sequence, encode(lesson))


def encoded_roster(roster: Roster) -> Encoded:
    """A roster as a file holds it."""
    return encode((roster.known, roster.retired, roster.original))


def tracking(desk: Desk) -> dict[str, Any]:
    """What an agent keeps track of beside its counters. It seldom changes."""
    return {"clock": desk.timeline.to_data(), "pauses": list(desk.pauses.runs), "titles": desk.base.schema.titles}


def track(desk: Desk, head: Head, tracked: dict[str, Any]) -> None:
    """Bring an agent to a file's counters, and to what `tracking` gave."""
    desk.round, desk.timeline = head.round, Timeline(**{"now": head.now, "sure": head.now} | tracked["clock"])
    desk.pauses = Pauses(tracked["pauses"] if desk.expires_by_rounds else ())
    desk.entitle(tracked["titles"])


def _parts(desk: Desk) -> dict[str, Encoded]:
    setup = {"model": identity.describe_model(desk.base), "settings": dataclasses.asdict(desk.settings)}
    return {
        "setup": encode(setup | {"seed": desk.seed, "seeded": desk.seeded}),
        "roster": encoded_roster(desk.roster),
        "learner": encode(snapshot.describe(desk.learner)),
        "notes": desk.notes.encoded(),
        "tracking": encode(tracking(desk)),
    }


def desk_around(contents: Contents, base: BaseModel, roster: Roster, learner: Learner) -> Desk:
    """An agent with a file's ledger, counters and notes, around this learner."""
    setup, head = contents.parts["setup"], contents.head
    settings = Settings(**setup["settings"])
    ledger = Ledger(base.schema.width, settings.ledger_size, head.made)
    ledger.extend(contents.decisions)
    desk = Desk(base, settings, roster, learner, ledger, head.now)
    # A file that does not say was promised to go on exactly as it would have.
    desk.reseed(setup["seed"] if setup.get("seeded", True) else None)
    desk.notes.replace(contents.parts["notes"])
    track(desk, head, contents.parts.get("tracking") or _implied_tracking(head, contents.decisions))
    return desk


def _implied_tracking(head: Head, decisions: Columns) -> dict[str, Any]:
    """For a file without that part. Each of its decisions was a round, so any other round was a logged row."""
    rounds = np.append(decisions["round"], head.round + 1)
    logged = np.diff(rounds - np.append(decisions["number"], head.made))
    pauses = [(after, length) for after, length in zip(rounds.tolist(), logged.tolist(), strict=False) if length]
    return {"clock": Timeline.starting(head.now).to_data(), "pauses": pauses, "titles": ()}
