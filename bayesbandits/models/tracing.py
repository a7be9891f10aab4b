"""The one place where a user's NumPyro function is run: once, on abstract values, to get a program."""

import dataclasses
import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array

from bayesbandits.arms import Arms
from bayesbandits.beliefs.structure import Play
from bayesbandits.models.densities import Range
from bayesbandits.models.outcome import as_scalar
from bayesbandits.models.program import Program
from bayesbandits.tables import Schema, cells

# NumPyro keeps its handlers on one global stack.
NUMPYRO_LOCK = threading.RLock()
# A plate of categories gets two more entries: one that stays at its prior, for deciding on a level that the model
# has not seen, and one that learns from all such rows.
UNSEEN_SLOTS = 2

OUTCOME, REWARD = "y", "expected_reward"
Values = dict[str, Array]


class TableRow(dict[Any, Any]):
    """A context from a table: each column's number, by name or by position. `raw` is the whole encoded row."""

    raw: Array

    def __missing__(self, key: Any) -> Any:
        if type(key) is int and -len(self) <= key < len(self):
            return list(self.values())[key]
        raise ValueError(f"the model reads the column {key!r}, but the example table has {cells.listed(list(self))}")


class Inputs(NamedTuple):
    """One play, split up so that a program shows which parts it reads."""

    context: Any
    categories: Any  # a list with each category column's code
    position: Any
    number: Any
    features: Any

    @classmethod
    def of(cls, schema: Schema, play: Play) -> Inputs:
        codes = [play.context[place].astype(int) for place, column in enumerate(schema.columns) if column.levels]
        return cls(play.context, codes, play.position, play.arm[0], play.arm[2:])

    @classmethod
    def example(cls, schema: Schema, arms: Arms) -> Inputs:
        codes = [np.int64(0) for column in schema.columns if column.levels]
        return cls(np.zeros(schema.width), codes, np.int64(0), np.float64(0), arms.table[0, 2:])


class Statements(NamedTuple):
    """All that the function states."""

    priors: dict[str, Any]
    factors: dict[str, Any]  # the log densities of `numpyro.factor` and of other observed sites
    deterministic: dict[str, Any]
    outcome: Any
    reward: Any
    outcome_range: Range


@dataclasses.dataclass
class Declared:
    """A site's shape, and the plate on each axis that has one."""

    shape: tuple[int, ...]
    plates: dict[int, str]
    latent: bool


class Traced(NamedTuple):
    """A program from (values of the latent sites, `Inputs`) to `Statements`, and the sites in their order."""

    program: Program
    sites: dict[str, Declared]
    # The category columns whose plates hold slots for unseen levels.
    widened: frozenset[str]


class _Recorder(numpyro.primitives.Messenger):
    def __init__(self, values: Mapping[str, Any], widened: Mapping[str, int]) -> None:
        super().__init__()
        self.values, self.widened = values, widened
        self.sites: dict[str, Declared] = {}
        self.priors: dict[str, Any] = {}
        self.factors: dict[str, Any] = {}
        self.deterministic: dict[str, Any] = {}
        self.outcome: Any = None

    def process_message(self, msg: dict[str, Any]) -> None:
        kind, name = msg["type"], msg.get("name", "")
        msg["stop"] = True
        if kind == "plate" and self.widened.get(name) == msg["args"][0]:
            msg["value"] = jnp.arange(msg["args"][0] + UNSEEN_SLOTS)
        elif kind in ("param", "mutable", "prng_key"):
            raise ValueError(f"site {name!r} is a numpyro.{kind}; give it a prior with numpyro.sample instead")
        elif kind in ("sample", "deterministic") and (name in self.sites or (name == OUTCOME and self.outcome)):
            raise ValueError(f"the site {name!r} appears twice; give each site its own name")
        elif kind == "deterministic":
            self.deterministic[name] = jnp.asarray(msg["value"])
            self._declare(msg, jnp.shape(msg["value"]), 0, latent=False)
        elif kind == "sample" and name == OUTCOME:
            self.outcome, msg["value"] = (
                msg["fn"],
                jnp.full(msg["fn"].shape(), jnp.nan) if msg["value"] is None else msg["value"],
            )
        elif kind == "sample" and msg["is_observed"]:
            self.factors[name] = jnp.sum(msg["fn"].log_prob(msg["value"]))
        elif kind == "sample":
            self._latent(name, msg)

    def _latent(self, name: str, msg: dict[str, Any]) -> None:
        law, extra = msg["fn"], tuple(msg["kwargs"].get("sample_shape", ()))
        if law.support.is_discrete:
            raise ValueError(
                f"site {name!r} is discrete, and only continuous sites can be learned; sum it out, for instance "
                f"with a mixture distribution. If it is observed, note that a play has one outcome, {OUTCOME!r}: "
                "code several as the cases of one Categorical"
            )
        self.priors[name] = law = law.expand((*extra, *law.batch_shape)) if extra else law
        msg["value"] = self.values.get(name, jnp.zeros(law.shape()) + self.values[""])
        self._declare(msg, law.shape(), law.event_dim, latent=True)

    def _declare(self, msg: dict[str, Any], shape: tuple[int, ...], event_dims: int, latent: bool) -> None:
        plates = {len(shape) - event_dims + frame.dim: frame for frame in msg.get("cond_indep_stack", ())}
        fitting = {axis: frame.name for axis, frame in plates.items() if axis >= 0 and shape[axis] == frame.size}
        self.sites[msg["name"]] = Declared(shape, fitting, latent)


def trace(function: Callable[..., Any], schema: Schema, arms: Arms, widen: bool) -> Traced:
    """Trace the function; with `widen`, give plates of categories their slots for unseen levels."""
    levels = {column.name: len(column.levels) for column in schema.columns if column.levels and column.name != "arm"}
    recorders = []

    def run(values: Values, inputs: Inputs) -> Statements:
        recorders.append(recorder := _Recorder(values, levels if widen else {}))
        with NUMPYRO_LOCK, recorder:
            _call(function, schema, arms, inputs)
        outcome = _scalar_outcome(recorder.outcome)
        reward = _reward(recorder.deterministic.get(REWARD), outcome)
        return Statements(recorder.priors, recorder.factors, recorder.deterministic, outcome, reward, Range.of(outcome))

    inputs = Inputs.example(schema, arms)
    try:
        # The first run finds the sites' shapes. Its stand-in values hang on an abstract number, so nothing is computed.
        with jax.disable_jit():
            jax.make_jaxpr(run)({"": 0.0}, inputs)
        sites = recorders[0].sites
        values = {name: np.zeros(site.shape) for name, site in sites.items() if site.latent}
        program = Program.trace(lambda values, inputs: run(values | {"": 0.0}, inputs), values, inputs)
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
    return Traced(program, sites, frozenset(wide if widen else ()))


def _call(function: Callable[..., Any], schema: Schema, arms: Arms, inputs: Inputs) -> None:
    context = inputs.context if schema.width else None
    if schema.columns:
        numbers, codes = schema.filled(inputs.context), iter(inputs.categories)
        cells = (
            (column.name, next(codes) if column.levels else numbers[at]) for at, column in enumerate(schema.columns)
        )
        context = TableRow(cells)
        context.raw = inputs.context
    signature = inspect.signature(function)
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
    function(*call.args, **call.kwargs)


def _scalar_outcome(law: Any) -> dist.Distribution:
    if law is None:
        raise ValueError(f"the model has no site {OUTCOME!r}; end it with numpyro.sample({OUTCOME!r}, distribution)")
    if np.prod(law.shape()) != 1:
        raise ValueError(
            f"site {OUTCOME!r} has shape {law.shape()}, but it is one outcome of one arm; take it out of any plate, "
            "and index per-arm sites with the arm"
        )
    return as_scalar(law)


def _reward(stated: Array | None, outcome: dist.Distribution) -> Array:
    if stated is not None and stated.size != 1:
        raise ValueError(f"site {REWARD!r} has shape {stated.shape}; state one number, for the arm that is played")
    try:
        return jnp.asarray(outcome.mean if stated is None else stated, float).reshape(())
    except NotImplementedError:
        raise ValueError(
            f"the distribution of site {OUTCOME!r} has no mean; state what to maximise with "
            f"numpyro.deterministic({REWARD!r}, ...)"
        ) from None
