"""The part of the migration from format 1 that needs the model: the calls that a file's learner has yet to get."""

from collections.abc import Iterable

import numpy as np

from bayesbandits.data.arms import Arms
from bayesbandits.data.records import Request, Rows
from bayesbandits.runtime.learner import Learner
from bayesbandits.runtime.live import Feedback
from bayesbandits.storage.encoding import Plain
from bayesbandits.storage.protocol import Unreadable


def repeat(learner: Learner, calls: Iterable[tuple[Plain, ...]]) -> None:
    """Make these calls. Each has the name and the arguments of a method in version 0.1.0."""

    def request(context: np.ndarray, bits: bytes) -> Request:
        mask = np.unpackbits(np.frombuffer(bits, np.uint8), count=len(learner.model.arms), bitorder="little")
        return Request(context, mask.astype(bool))

    for call in calls:
        match call:
            case ("age", clock):
                learner.age(clock)
            case ("unage", clock):
                learner.undo_ageing(clock)
            case ("hold", context, bits, arm, outcome, when, number, tag):
                played, value = context if context.ndim == 1 else context[arm], learner.model.arms.table.value[arm]
                row = Rows.of(played, arm, value, outcome)._replace(
                    weight=np.array(learner.factor(learner.aged_to - when))
                )
                learner.hold(Feedback(request(context, bits), row, (tag, number)))
                learner.flush()
            case ("choose", context, bits, number, seed):
                learner.choose(request(context, bits), number, seed)
            case ("choose_many", contexts, masks, first, seed):
                learner.choose_many(Request(contexts, masks), first, seed)
            case ("learn", columns, when, clock, contexts, masks):
                learner.learn(
                    Rows.of(*columns[:4]), when, clock, None if contexts is None else Request(contexts, masks)
                )
            case ("rearm", arms, position):
                learner.move_to(Arms.from_data(arms.fields), position)
            case ("suppose", columns, when, _):
                learner.suppose(Rows.of(*columns[:4]), when)
            case ("resume", _):
                learner.resume()
            case _:
                raise Unreadable(f"the file holds a change of the unknown kind {call[:1]!r:.40}; restore a backup")
