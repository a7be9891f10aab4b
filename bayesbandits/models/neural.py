"""The neural model: a network from contexts to each arm's expected outcome."""

import copy
import math
from typing import Any, Literal

import numpy as np
from flax import nnx

from bayesbandits.beliefs.neural.base import NeuralBelief, Settings
from bayesbandits.beliefs.neural.inputs import Encoder
from bayesbandits.beliefs.neural.network import Body, Network, built_in_body
from bayesbandits.beliefs.neural.outcomes import Binary, Normal
from bayesbandits.data import Schema, TableLike
from bayesbandits.data.arms import Arms, ArmsLike
from bayesbandits.data.checks import one_of, positive_number, whole_number
from bayesbandits.data.records import Rows
from bayesbandits.inference.neural.base import NeuralInference
from bayesbandits.inference.neural.full import GaussNewton
from bayesbandits.inference.neural.last_layer import WIDTH, ReplayedAdam
from bayesbandits.models.base import EDITION, FIRST_EDITION, BaseModel
from bayesbandits.models.recipes import notes_given_settings
from bayesbandits.numerics import in_float64

# The most that the weights with their optimiser, the covariance, or the replay may each take.
MAX_BYTES = 2**30
_FORMS: dict[str, NeuralInference] = {"default": ReplayedAdam(), "paper": GaussNewton()}
_DEFAULTS = {
    "default": {"width": WIDTH, "depth": 2, "learning_rate": 0.02},
    "paper": {"width": 32, "depth": 1, "learning_rate": 1.0},
}


@notes_given_settings
@in_float64
def neural(
    arms: ArmsLike,
    context: TableLike,
    outcome: Literal["normal", "binary"] = "normal",
    network: nnx.Module | None = None,
    *,
    form: Literal["default", "paper"] = "default",
    width: int | None = None,
    depth: int | None = None,
    regularisation: float = 1.0,
    learning_rate: float | None = None,
    replay: int = 16_384,
    shared_head: bool = False,
    arm_features: TableLike = None,
    payoff: TableLike = None,
    seed: int = 0,
) -> NeuralModel:
    """A network that learns each arm's expected outcome, with uncertainty from its gradients.

    `UCB` on it is NeuralUCB, and `Thompson` is NeuralTS, whose ν is `scale`.

    Args:
        arms: a count, or a list of names or numbers.
        context: the length of a context vector, or an example table. Columns need no scaling.
        outcome: `"normal"` for any number, or `"binary"` for 0 and 1.
        network: a Flax NNX module from `(rows, inputs)` to one score for each arm, or to a single score. Either
            way every arm gets an output layer, its *head*, on the module's other layers. The module is copied.
        form: `"default"` keeps a covariance for each head and trains with Adam. `"paper"` is Shumway's: one Z
            matrix over all the weights, a loss regularised toward the initial ones, and no scaling of the data.
        width: the paper's m, the units in each hidden layer: 64, or 32 in the paper's form. With a `network` it
            only scales the paper's Z and loss, and is 1.
        depth: the number of hidden layers of the built-in network: 2, or 1 in the paper's form.
        regularisation: the paper's λ. It multiplies the prior precision and the penalty on the weights.
        learning_rate: Adam's first step size, 0.02; in the paper's form the longest Gauss-Newton step, 1.
        replay: the number of latest rows that the network is trained on.
        shared_head: score all arms by one function, for arms that differ only in their contexts or features.
        arm_features: a row for each arm, which the network reads after the context.
        payoff: each arm's value for a unit of outcome.
        seed: fixes the initial weights and the order of the replayed rows.

    Example:
        >>> model = neural(["red", "green"], context=3, outcome="binary")
        >>> model.prior().n_arms
        2
    """
    one_of(outcome, "outcome", "normal", "binary")
    one_of(form, "form", *_FORMS)
    if network is not None and (depth is not None or (width is not None and form == "default")):
        raise ValueError("`width` and `depth` size the built-in network; leave them out when you pass `network`")
    given = {"width": width, "depth": depth, "learning_rate": learning_rate}
    options: dict[str, Any] = _DEFAULTS[form] | ({} if network is None else {"width": 1})
    options |= {name: value for name, value in given.items() if value is not None}
    options |= {"regularisation": regularisation, "replay": replay, "seed": seed}
    for name, least, most in [("width", 1, 2**20), ("depth", 0, 64), ("replay", 1, 2**30), ("seed", 0, 2**63 - 1)]:
        options[name] = whole_number(options[name], name, least, most)
    for name in ("regularisation", "learning_rate"):
        options[name] = positive_number(options[name], name)
    options |= {"outcome": outcome, "form": form, "shared_head": bool(shared_head)}
    return NeuralModel(Arms.of(arms, arm_features, payoff), Schema.of(context), network, options)


class NeuralModel(BaseModel):
    """What `neural` returns."""

    def __init__(
        self, arms: Arms, schema: Schema, network: nnx.Module | None, options: dict[str, Any], edition: int = EDITION
    ) -> None:
        self.arms, self.schema, self._options, self._network, self.edition = arms, schema, options, network, edition
        self.recipe = ("neural", options) if network is None else None
        paper = options["form"] == "paper"
        scaling: Literal["plain", "ranked", "squashed"] = (
            "plain" if paper else "ranked" if network is None else "squashed"
        )
        # A user's network has the inputs that it was built for, and none to spare.
        gaps: Literal["filled", "marked", "skipped"] = (
            "filled" if edition == FIRST_EDITION else "marked" if network is None else "skipped"
        )
        self.needed_columns = tuple(int(at) for group in schema.gap_columns for at in group if gaps == "skipped")
        self._encoder = Encoder(schema, len(arms.feature_names), scaling, gaps)
        if not self._encoder.size:
            raise ValueError(
                "a network needs a context or arm features; without them use bb.models.linear or bernoulli"
            )
        self._check_size(8 * options["replay"] * (self._encoder.raw_width + 5), "the replay", "lower `replay`")
        self._body = self._built_in(paper) if network is None else self._custom(network)
        self._settings = self._settings_for(arms)

    def prior(self) -> NeuralBelief:
        return _FORMS[self._options["form"]].prior(self._settings, self.arms.table, len(self.arms.live.labels))

    def with_arms(self, arms: Arms) -> NeuralModel:
        model = copy.copy(self)
        model.arms, model._settings = arms, self._settings_for(arms)
        return model

    @in_float64
    def in_edition(self, edition: int) -> NeuralModel:
        return NeuralModel(self.arms, self.schema, self._network, self._options, edition)

    def outcome_problem(self, context: np.ndarray, arm: int, value: float, outcome: float) -> str | None:
        if self._options["outcome"] == "binary":
            return None if outcome in (0, 1) else "must be 0 or 1"
        return None if math.isfinite(outcome) else "must be a finite number"

    def possible_outcomes(self, rows: Rows) -> np.ndarray:
        return np.isin(rows.outcome, (0, 1)) if self._options["outcome"] == "binary" else np.isfinite(rows.outcome)

    def fingerprint(self) -> dict[str, Any]:
        # Not the initial weights: a module's initialisers may draw others under another JAX version.
        layers = [list(shape) for shape in self._body.trunk_shapes]
        return self._options | {"inputs": self._body.inputs, "layers": layers, "head": self._settings.network.head_size}

    def __repr__(self) -> str:
        options, network = self._options, self._settings.network
        layers = f"{options['depth']} hidden × {options['width']}" if self.recipe else "your module"
        uncertain = "all the weights (the paper's form)" if options["form"] == "paper" else "the output layer"
        return (
            f"Neural model: {len(self.arms)} arms, {options['outcome']} outcomes\n"
            f"  network: {self._body.inputs} inputs, {layers}, {network.size:,} weights\n"
            f"  uncertainty: from the gradient of {uncertain}, λ = {options['regularisation']:g}\n"
            f"  training: on the latest {options['replay']:,} rows"
        )

    def _empty_advice(self, name: object) -> str:
        return f"put an empty {name!r} in the example table, and give the network one more input"

    def _built_in(self, paper: bool) -> Body:
        inputs, width, depth = self._encoder.size, self._options["width"], self._options["depth"]
        if paper and depth and width % 2:
            raise ValueError(f"width is {width}, but the paper's network has two equal halves; pass an even number")
        trunk = (inputs + 1) * width + (depth - 1) * (width + 1) * width if depth else 0
        self._check_network(trunk, width + 1 if depth else inputs + 1, len(self.arms))
        return built_in_body(inputs, width, depth, self._options["seed"], paper, self._encoder.gap_inputs)

    def _custom(self, network: object) -> Body:
        inputs, arms = self._encoder.size, len(self.arms)
        if not isinstance(network, nnx.Module):
            raise ValueError(f"network is {network!r:.80}; pass an instance of a flax.nnx.Module")
        try:
            body = Body(network, inputs)
        except (TypeError, ValueError, AssertionError) as error:
            raise ValueError(
                f"the network cannot be called on an array of shape (rows, {inputs}); build it for {inputs} inputs: "
                f"one for each number, and one for each level of a category ({error})"
            ) from error
        if body.outputs not in (1, arms):
            raise ValueError(f"the network has {body.outputs} outputs; give it 1, or one for each of the {arms} arms")
        if not body.heads.size:
            raise ValueError(
                "the network has no output layer with a column for each output; end it in nnx.Linear, with no softmax"
            )
        return body

    def _settings_for(self, arms: Arms) -> Settings:
        options, paper = self._options, self._options["form"] == "paper"
        network = Network(self._body, 1 if options["shared_head"] else len(arms), not paper, options["shared_head"])
        self._check_network(len(self._body.trunk), network.head_size, len(arms))
        # A wider head has a longer gradient, which a stronger prior on each weight offsets.
        scale = options["width"] if paper else max(1, (network.head_size - 1) / WIDTH)
        return Settings(
            network=network,
            encoder=self._encoder,
            likelihood=(Binary if options["outcome"] == "binary" else Normal)(standardised=not paper),
            has_payoff=arms.has_payoff,
            regularisation=options["regularisation"],
            prior_precision=scale * options["regularisation"],
            learning_rate=options["learning_rate"],
            capacity=options["replay"],
            seed=options["seed"],
        )

    def _check_network(self, trunk: int, head: int, arms: int) -> None:
        heads = 1 if self._options["shared_head"] else arms
        weights = trunk + heads * head
        if self._options["form"] == "paper":
            fix = "use form='default', which keeps only the output layer's, or a smaller network"
            self._check_size(8 * weights**2, f"the full Z matrix of {weights:,} weights", fix)
        fix = "narrow the last hidden layer, or pass shared_head=True with `arm_features`"
        self._check_size(8 * heads * head**2, f"the covariances of {heads:,} heads of {head:,} weights", fix)
        self._check_size(16 * weights, f"training {weights:,} weights", "use a smaller network")

    @staticmethod
    def _check_size(size: int, what: str, fix: str) -> None:
        if size > MAX_BYTES:
            raise ValueError(f"{what} would take {size / 2**30:,.1f} GiB, over the limit of 1; {fix}")
