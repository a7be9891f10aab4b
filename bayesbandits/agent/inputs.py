"""The forms that callers give contexts, logged rows and beliefs in, checked and encoded."""

import jax
import numpy as np

from bayesbandits.agent.row_ids import id_texts
from bayesbandits.agent.state import AgentState
from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data import BadCell, Column, TableLike, cells
from bayesbandits.data import outcomes as given_outcomes
from bayesbandits.data.checks import whole_number
from bayesbandits.data.ledger import CLOSED, outcome_columns
from bayesbandits.data.records import Rows
from bayesbandits.data.times import seconds_of

# No count is this large, and sums of larger ones would lose single rows.
_MOST_WEIGHT = 1e15


def contexts(state: AgentState, given: object) -> np.ndarray:
    """Many rounds' contexts, encoded. A model without a context may be given their number."""
    schema = state.base.schema
    if not schema.width and given is not None and cells.is_cell(given):
        return np.empty((whole_number(given, "the number of rows", least=0), 0))
    return schema.encode_many(given, state.arms.live)


def one_round(state: AgentState, given: object) -> np.ndarray:
    """One round's context, encoded, where a table of several rows must be labelled by arm."""
    schema = state.base.schema
    if schema.is_many(given, state.arms.live):
        raise ValueError(
            "this takes one round's context, and this table has several rows; call it for each row. If the rows are "
            "the arms' own contexts, label them: pass a mapping from arm to row, or put the arms in a pandas index "
            "named 'arm'"
        )
    return schema.encode_one(given, state.arms.live)


def rows(
    state: AgentState, contexts: object, arms: TableLike, outcomes: object, times: object, weights: object
) -> Rows:
    """Logged rows, encoded. They may name retired arms; then a context for each arm covers those too."""
    known, retired = state.arms.known, state.arms.retired
    named = set(cells.distinct(cells.as_column(arms, "arms"), "arms")[1]) if retired else set()
    names_retired = any(known.labels[position] in named for position in retired)
    rows = state.learner.model.rows(contexts, arms, outcomes, known if names_retired else state.arms.on_offer)
    count = len(rows.arm)
    if times is not None:
        is_one = cells.is_cell(times) or not hasattr(times, "__len__")
        seconds = np.repeat(seconds_of([times], "times"), count) if is_one else seconds_of(times, "times")
        rows = rows._replace(time=_one_for_each(seconds, count, "times"))
    if weights is not None:
        column = np.full(count, weights) if cells.is_cell(weights) else cells.as_column(weights, "weights")
        rows = with_counts(rows, _one_for_each(Column("weights").encode_many(column), count, "weights"), "weights")
    return rows


def final_outcomes(state: AgentState, ledger: TableLike, outcomes: TableLike) -> tuple[TableLike, np.ndarray]:
    """The outcomes for a ledger's rows, and the rows that have no final one and so hold a stand-in.

    Among held decisions, the clicks have come and their absence has not, so the ledger's own outcome is not final.
    """
    names, titles = state.base.outcomes, outcome_columns(state.base.outcomes)
    present = given_outcomes.names_in(outcomes) or ()
    wanted = [title if title in present else name for name, title in zip(names, titles, strict=True)]
    if len(names) == 1 and wanted[0] not in present:
        given = np.array(Column("outcome").encode_many(cells.as_column(outcomes, "outcomes")))[:, None]
    else:
        given = np.array(given_outcomes.table(outcomes, wanted))
    status = np.asarray(ledger["status"])
    own = np.column_stack([Column(title).encode_many(np.asarray(ledger[title])) for title in titles])
    is_empty = np.isnan(_one_for_each(given, len(status), "outcomes")).all(1)
    # A table may leave an outcome out altogether.
    kept = ~np.isnan(given).all(0)
    is_unfilled = np.array_equal(given[:, kept], own[:, kept], equal_nan=True) or is_empty[status == "pending"].any()
    unfinished = (is_empty & ~np.isin(status, CLOSED)) | ((status == "held") & is_unfilled)
    if len(names) == 1:
        # Every row is checked, so that an error names its place in the ledger.
        given[unfinished] = next(iter(given[~is_empty]), (state.default_outcomes or (0,))[0] or 1.0)
    return dict(zip(names, given.T, strict=True)), np.flatnonzero(unfinished)


def with_counts(rows: Rows, counts: np.ndarray, column: str) -> Rows:
    """The rows, each standing for so many equal ones."""
    for row in np.flatnonzero(~((counts >= 0) & (counts <= _MOST_WEIGHT)))[:1].tolist():
        raise BadCell(row, column, f"{counts[row]:g} cannot be a count; pass a number from 0 to {_MOST_WEIGHT:g}")
    return rows._replace(weight=np.array(counts), count=np.array(counts))


def ids(given: TableLike, count: int) -> list[str]:
    """The ids of so many logged rows."""
    # A list goes as it is, since NumPy would round large integers that stand beside other numbers.
    column = given if type(given) is list else cells.as_column(given, "ids").tolist()
    return _one_for_each(id_texts(column), count, "ids")


def belief(given: Belief, current: Belief) -> Belief:
    """A belief that can take the place of the current one."""
    leaves, structure = jax.tree.flatten(current)
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(given)]
    # One model's belief may change its method, as when particles hand over to a Gaussian.
    is_same_model = getattr(given, "structure", None) is getattr(current, "structure", False)
    has_changed_method = is_same_model and type(given.inference) is not type(current.inference)
    if not has_changed_method and (type(given) is not type(current) or shapes != [np.shape(leaf) for leaf in leaves]):
        raise ValueError(
            f"a {type(given).__name__} of these shapes does not fit this agent's model; "
            "assign a belief from `model.prior()`, or from an agent with the same model and arms"
        )
    if not all(map(np.array_equal, given.arms, current.arms, strict=True)):
        raise ValueError("that belief is about other arms; assign one from an agent with the same model and arms")
    return given if has_changed_method else jax.tree.unflatten(structure, jax.tree.leaves(given))


def _one_for_each[T: (np.ndarray, list[str])](column: T, count: int, what: str) -> T:
    if len(column) != count:
        raise ValueError(f"got {len(column)} {what} for {count} rows; pass one for each row")
    return column
