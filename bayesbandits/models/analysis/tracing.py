"""The one place where a user's NumPyro function is run: once, on abstract values, to get a program."""

import annotationlib
import copy
import functools
import inspect
import threading
import traceback
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, PyTree

from bayesbandits.beliefs.structure import Play, Values
from bayesbandits.data import Schema, cells
from bayesbandits.data.arms import Arms
from bayesbandits.data.records import Label
from bayesbandits.models.analysis.densities import Range
from bayesbandits.models.analysis.likelihood import Likelihood, need_absent
from bayesbandits.models.analysis.program import Program
from bayesbandits.models.analysis.recorder import UNSEEN_SLOTS, Declared, Outcome, Recorder
from bayesbandits.models.base import FIRST_EDITION

# NumPyro keeps its handlers on one global stack.
NUMPYRO_LOCK = threading.RLock()

REWARD = "expected_reward"

# A user's NumPyro function. It takes (context, arm), and may also name `position`, `n_arms` and `features`.
type ModelFunction = Callable[..., object]


class TableRow(dict[Hashable, Array]):
    """A context from a table: each column's number, by name or by position.

    Attributes:
        empty: for each column, whether its cell was empty. A number is then the example's mean.
        raw: the whole encoded row.
    """

    empty: dict[Hashable, Array]
    raw: Array

    def __missing__(self, key: Hashable) -> Array:
        if type(key) is int and -len(self) <= key < len(self):
            return list(self.values())[key]
        raise ValueError(f"the model reads the column {key!r}, but the example table has {cells.listed(list(self))}")


class Inputs(NamedTuple):
    """One play, split up so that a program shows which parts it reads. Among a program's inputs, it holds atoms."""

    context: PyTree[Array]
    categories: list[PyTree[Array]]  # each category column's code
    position: PyTree[Array]
    number: PyTree[Array]
    features: PyTree[Array]
    outcomes: PyTree[Array]  # NaN where absent; None will do for a program that reads none

    @classmethod
    def of(cls, schema: Schema, play: Play) -> Inputs:
        codes = [play.context[place].astype(int) for place, column in enumerate(schema.columns) if column.levels]
        return cls(play.context, codes, play.position, play.arm.value, play.arm.features, play.outcomes)

    @classmethod
    def example(cls, schema: Schema, arms: Arms, outcomes: int) -> Inputs:
        codes = [np.int64(0) for column in schema.columns if column.levels]
        return cls(
            np.zeros(schema.width), codes, np.int64(0), np.float64(0), arms.table.features[0], np.zeros(outcomes)
        )


class Statements(NamedTuple):
    """All that the function states. As a program's outputs, it holds atoms in place of the arrays."""

    priors: dict[str, dist.Distribution]
    # The log densities of `numpyro.factor` and of other observed sites, unless they read the row.
    factors: dict[str, PyTree[Array]]
    deterministic: dict[str, PyTree[Array]]
    likelihood: Likelihood
    reward: PyTree[Array]
    # For each outcome: its value as given, its range, and what `handlers.scale` and masks multiply it by, or None.
    given: tuple[PyTree[Array], ...]
    ranges: tuple[Range, ...]
    scales: tuple[PyTree[Array] | None, ...]
    # For each number column, by position: its entries of `context` and of `context.empty`.
    numbers: dict[int, tuple[PyTree[Array], PyTree[Array]]]
    # For each term of a compound likelihood: whether it is left out only because it reads an absent outcome.
    stranded: tuple[PyTree[Array], ...] = ()

    @property
    def outcome(self) -> dist.Distribution:
        """The first outcome's distribution."""
        return self.likelihood.laws[0]

    @property
    def weight(self) -> PyTree[Array] | None:
        """The whole row's weight, or None if it is 1. In a compound likelihood, each term has its own instead."""
        return None if self.likelihood.weights else self.scales[0]


class Trace(NamedTuple):
    """A program from (values of the latent sites, `Inputs`) to `Statements`, and the sites in their order."""

    program: Program
    sites: dict[str, Declared]
    # The category columns whose plates hold slots for unseen levels.
    widened: frozenset[str]
    # Whether the function uses a handler that its edition does not apply.
    ignores_handlers: bool
    # The outcomes' places in the order in which the function states them, and those that it never scores.
    order: tuple[int, ...]
    unscored: frozenset[int]
    row_factors: tuple[str, ...]  # the names of the likelihood's factors


def plate_levels(schema: Schema) -> dict[str, tuple[Label | None, ...]]:
    """The levels of each category column, by the name that a plate over them would have."""
    return {column.name: column.levels for column in schema.columns if column.levels}


def trace(
    function: ModelFunction, schema: Schema, arms: Arms, outcomes: Sequence[str], widen: bool, edition: int
) -> Trace:
    """Trace the function; with `widen`, give plates of categories their slots for unseen levels."""
    levels = {name: len(levels) for name, levels in plate_levels(schema).items() if name != "arm"}
    recorders = []

    def run(values: Values, inputs: Inputs) -> Statements:
        given = {name: inputs.outcomes[at] for at, name in enumerate(outcomes)}
        recorders.append(recorder := Recorder(values, given, levels if widen else {}, edition > FIRST_EDITION))
        context = _context(schema, inputs)
        numbers = {
            at: (context[column.name], context.empty[column.name])
            for at, column in enumerate(schema.columns)
            if isinstance(context, TableRow) and column.levels is None
        }
        with NUMPYRO_LOCK, recorder:
            _call(function, context, arms, inputs)
        laws, scales, _ = zip(*_in_order(recorder.outcomes, outcomes), strict=True)
        reward = _reward(recorder.deterministic.get(REWARD), laws[0], outcomes)
        stated = recorder.priors, recorder.factors, recorder.deterministic, Likelihood(laws), reward
        return Statements(*stated, tuple(given.values()), tuple(map(Range.of, laws)), scales, numbers)

    inputs = Inputs.example(schema, arms, len(outcomes))
    try:
        # The first run finds the sites' shapes. Their values are filled from one tracer, so nothing is computed.
        with jax.disable_jit():
            jax.make_jaxpr(run)({"": 0.0}, inputs)
        sites = recorders[0].sites
        values = {name: np.zeros(site.shape) for name, site in sites.items() if site.latent}
        program = Program.trace(lambda values, inputs: run(values | {"": 0.0}, inputs), values, inputs)
    except AssertionError as error:
        if "numpyro" not in traceback.extract_tb(error.__traceback__)[-1].filename:
            raise
        raise ValueError(_refused_by_numpyro(error)) from error
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            "the model's function uses its context, its arm or a site as a plain Python value. Use jax.numpy for "
            "NumPy and math, jnp.where for `if`, and jnp.asarray(table)[arm] to look an arm up. "
            f"JAX says: {str(error).splitlines()[0]}"
        ) from error
    except TypeError as error:
        if "integer or boolean type" not in str(error):
            raise
        raise ValueError(
            "the model's function indexes with a float. To index by arm where `arms` lists numbers, add an argument "
            'named `position`. To index by a column of numbers, make it a category: .astype("category") in the '
            "example table, or --categorical on the command line"
        ) from error
    wide = {
        plate
        for site in sites.values()
        for axis, plate in site.plates.items()
        if site.shape[axis] - UNSEEN_SLOTS == levels.get(plate)
    }
    recorder = recorders[0]
    row_factors = tuple(
        name
        for name, atom in program.outputs.factors.items()
        if name not in recorder.rescalings and program.giving(atom).reads(program.inputs[1])
    )
    if row_factors or len(outcomes) > 1:
        program = Program.trace(functools.partial(_compound, program, row_factors), values, inputs)
    return Trace(
        program,
        sites,
        frozenset(wide if widen else ()),
        recorder.met_handlers and edition == FIRST_EDITION,
        tuple(map(outcomes.index, recorder.outcomes)),
        frozenset(at for at, name in enumerate(outcomes) if not recorder.outcomes[name].is_scored),
        row_factors,
    )


def _compound(program: Program, row_factors: Sequence[str], values: Values, inputs: Inputs) -> Statements:
    """The program's statements, with these factors moved from the prior to the likelihood, and each term's weight."""
    atoms: Statements = program.outputs
    stated: Statements = program(values, inputs)
    count, factors = len(stated.given), [atoms.factors[name] for name in row_factors]
    needs = need_absent(program, atoms.given, [*atoms.scales, *atoms.likelihood.laws, *factors], inputs)
    present, weights, stranded = [~jnp.isnan(value) for value in stated.given], [], []
    for at, scale in enumerate(stated.scales):
        scale = jnp.ones(()) if scale is None else jnp.where(scale >= 0, scale, jnp.nan)
        stranded.append(present[at] & (needs[at] | (needs[count + at] & (scale != 0))))
        weights.append(jnp.where(present[at] & ~stranded[at], scale, 0))
    for atom, is_left_out in zip(factors, needs[2 * count :], strict=True):
        read = [present[at] for at in range(count) if program.giving(atom).reads(atoms.given[at])]
        stranded.append(is_left_out & jnp.array(read, bool).any())
        weights.append(jnp.where(is_left_out, 0.0, 1.0))
    return stated._replace(
        factors={name: factor for name, factor in stated.factors.items() if name not in row_factors},
        likelihood=Likelihood(stated.likelihood.laws, tuple(map(stated.factors.get, row_factors)), tuple(weights)),
        stranded=tuple(stranded),
    )


def _refused_by_numpyro(error: AssertionError) -> str:
    """NumPyro checks some arguments with a bare `assert`, which says nothing."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    name = list(traceback.walk_tb(error.__traceback__))[-1][0].f_code.co_qualname
    if name.startswith("ZeroInflated"):
        return (
            "NumPyro's zero-inflated distributions are for counts. For an amount that is often zero, use a hurdle: "
            "dist.HurdleLogNormal, dist.HurdleGamma, or dist.HurdleDistribution around another"
        )
    return f"NumPyro's {name} refuses what the model's function gave it ({str(error) or frame.line}); correct that call"


def _context(schema: Schema, inputs: Inputs) -> TableRow | Array | None:
    if not schema.columns:
        return inputs.context if schema.width else None
    numbers, empty, codes = schema.filled(inputs.context), jnp.isnan(inputs.context), iter(inputs.categories)
    columns = list(enumerate(schema.columns))
    context = TableRow((column.name, next(codes) if column.levels else numbers[at]) for at, column in columns)
    context.empty = TableRow(
        (
            column.name,
            column.has_empty & (context[column.name] == len(column.levels) - 1) if column.levels else empty[at],
        )
        for at, column in columns
    )
    context.raw = inputs.context
    return context


def _call(function: ModelFunction, context: TableRow | Array | None, arms: Arms, inputs: Inputs) -> None:
    # Annotations may name what is imported only for type checkers.
    signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    offered = {"position": inputs.position, "n_arms": len(arms), "features": inputs.features}
    named = {name: offered[name] for name in list(signature.parameters)[2:] if name in offered}
    if "features" in named and not len(inputs.features):
        if signature.parameters["features"].default is inspect.Parameter.empty:
            raise ValueError("the model's function takes `features`; pass arm_features, with a row for each arm")
        del named["features"]
    try:
        call = signature.bind(context, inputs.number if arms.numeric else inputs.position, **named)
    except TypeError as error:
        raise ValueError(
            f"the model's function cannot be called ({error}); it takes (context, arm), and may also name "
            "position, n_arms and features"
        ) from None
    _unseeded(function)(*call.args, **call.kwargs)


def _unseeded(function: ModelFunction) -> ModelFunction:
    """The function without any `handlers.seed` around it. No key is needed, and the handler would leak a tracer."""
    if not isinstance(function, numpyro.primitives.Messenger):
        return function
    if isinstance(function, numpyro.handlers.seed):
        return _unseeded(function.fn)
    handler = copy.copy(function)
    handler.fn = _unseeded(handler.fn)
    return handler


def _in_order(recorded: Mapping[str, Outcome], outcomes: Sequence[str]) -> list[Outcome]:
    for name in outcomes:
        if name not in recorded:
            raise ValueError(
                f"the model has no site {name!r}; end it with numpyro.sample({name!r}, distribution), outside any "
                "handlers.scope and without obs_mask, or name the sites that you observe in outcomes=[...]"
            )
    return [recorded[name] for name in outcomes]


def _reward(stated: Array | None, outcome: dist.Distribution, outcomes: Sequence[str]) -> Array:
    if stated is None and len(outcomes) > 1:
        raise ValueError(
            f"the model has the outcomes {cells.listed(outcomes)}, and does not say what to maximise; state that with "
            f"numpyro.deterministic({REWARD!r}, ...), from the parameters"
        )
    if stated is not None and stated.size != 1:
        raise ValueError(f"site {REWARD!r} has shape {stated.shape}; state one number, for the arm that is played")
    try:
        return jnp.asarray(outcome.mean if stated is None else stated, float).reshape(())
    except NotImplementedError:
        raise ValueError(
            f"the distribution of site {outcomes[0]!r} has no mean; state what to maximise with "
            f"numpyro.deterministic({REWARD!r}, ...)"
        ) from None
