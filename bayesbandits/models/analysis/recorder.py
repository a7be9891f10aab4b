"""The NumPyro handler that records what a function states. What it cannot honour in a site, it refuses."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, ArrayLike

from bayesbandits.models.analysis import densities

# A plate of categories gets two more entries: one that stays at its prior, for deciding on a level that the model
# has not seen, and one that learns from all such rows.
UNSEEN_SLOTS = 2

# NumPyro's record of one site, whose fields are of many types.
type Message = dict[str, Any]


@dataclasses.dataclass
class Declared:
    """A site's shape, and the plate on each axis that has one."""

    shape: tuple[int, ...]
    plates: dict[int, str]
    latent: bool


class Outcome(NamedTuple):
    """What a function states of one outcome."""

    law: dist.Distribution
    scale: Array | None  # from `handlers.scale` and masks; None without those
    is_scored: bool  # False if it has no density in any row, as with `.mask(False)`


class Recorder(numpyro.primitives.Messenger):
    """Records a function's sites, and gives each one a value in place of a draw.

    Args:
        values: the values of the latent sites. A site without one is filled with `values[""]`.
        outcomes: the value of each outcome, by name; NaN if it is absent.
        widened: the sizes of the plates that get slots for unseen levels.
        handlers: whether `scale`, `substitute` and a mask on the outcome are applied. Stored models of the first
            edition were read without them.
    """

    def __init__(
        self, values: Mapping[str, Array], outcomes: Mapping[str, Array], widened: Mapping[str, int], handlers: bool
    ) -> None:
        super().__init__()
        self._values, self._given, self._widened, self._handlers = values, outcomes, widened, handlers
        self.sites: dict[str, Declared] = {}
        self.priors: dict[str, dist.Distribution] = {}
        self.factors: dict[str, Array] = {}
        self.deterministic: dict[str, Array] = {}
        # The factors that only rescale a latent site's prior.
        self.rescalings: set[str] = set()
        self.outcomes: dict[str, Outcome] = {}
        self.met_handlers = False

    def process_message(self, msg: Message) -> None:
        kind, name = msg["type"], msg.get("name", "")
        msg["stop"] = True
        if kind == "plate":
            self._plate(name, msg)
        elif kind == "control_flow":
            msg["kwargs"]["substitute_stack"].append(("substitute", _refuse_inside_control_flow))
        elif kind == "prng_key":
            raise ValueError(
                "the model's function draws random numbers of its own, by numpyro.prng_key or under handlers.block; "
                "state every unknown with numpyro.sample, where it can be learned"
            )
        elif kind in ("param", "mutable") and msg["value"] is None:
            fix = (
                "pass LocScaleReparam(centered=0)"
                if name.endswith("_centered")
                else "give it a prior with numpyro.sample"
            )
            raise ValueError(f"site {name!r} is a numpyro.{kind}; {fix} instead")
        elif kind not in ("sample", "deterministic"):
            return
        elif name in self.sites or name in self.factors or name in self.outcomes:
            raise ValueError(f"the site {name!r} appears twice; give each site its own name")
        elif kind == "deterministic":
            self.deterministic[name] = jnp.asarray(msg["value"])
            self._declare(msg, jnp.shape(msg["value"]), 0, latent=False)
        elif name in self._given:
            self._outcome(name, msg)
        elif msg["is_observed"] or (msg["value"] is not None and self._apply_handler()):
            scale = self._scale(msg)
            self.factors[name] = jnp.sum(msg["fn"].log_prob(msg["value"]) * (1 if scale is None else scale))
        else:
            self._latent(name, msg)

    def _plate(self, name: str, msg: Message) -> None:
        size, subsample = msg["args"]
        if subsample not in (None, size):
            raise ValueError(
                f"plate {name!r} draws a subsample, but a belief is not fitted by SVI; drop subsample_size"
            )
        if self._widened.get(name) == size:
            msg["args"], msg["value"] = (size, None), jnp.arange(size + UNSEEN_SLOTS)

    def _outcome(self, name: str, msg: Message) -> None:
        law, weights, scale = _expanded(msg), [self._scale(msg)], None
        if np.prod(law.shape()) != 1:
            raise ValueError(
                f"site {name!r} has shape {law.shape()}, but it is one outcome of one arm; take it out of any plate, "
                "and index per-arm sites with the arm. For several numbers, name a site for each in outcomes=[...]"
            )
        # A possible value stands in for an absent one, so that what reads it stays finite. That is left out later.
        value = jnp.where(jnp.isnan(self._given[name]), densities.Range.of(law).inside(), self._given[name])
        msg["value"] = jnp.broadcast_to(value.astype(int if law.support.is_discrete else float), law.shape())
        while self._handlers and isinstance(densities.core(law), dist.MaskedDistribution):
            weights.append(densities.core(law)._mask)
            law = densities.core(law).base_dist
        for weight in (jnp.asarray(weight, float) for weight in weights if weight is not None):
            if weight.size != 1:
                raise ValueError(f"the scale of site {name!r} has shape {weight.shape}; give it one number")
            scale = weight.reshape(()) * (1 if scale is None else scale)
        is_scored = not (densities.is_flat(law) or any(weight is False for weight in weights))
        self.outcomes[name] = Outcome(densities.as_scalar(law), scale, is_scored)

    def _latent(self, name: str, msg: Message) -> None:
        if msg["fn"].support.is_discrete:
            raise ValueError(
                f"site {name!r} is discrete, and only continuous sites can be learned; sum it out, for instance "
                f"with a mixture distribution. If it is observed, name it among the outcomes, as in "
                f"bb.Model(..., outcomes={[*self._given, name]})"
            )
        self.priors[name] = law = _expanded(msg)
        msg["value"] = self._value(name, law.shape())
        self._declare(msg, law.shape(), law.event_dim, latent=True)
        if (scale := self._scale(msg)) is not None:
            terms = law.log_prob(msg["value"])
            self.rescalings.add(factor := f"{name} under handlers.scale")
            self.factors[factor] = jnp.sum(scale * terms) - jnp.sum(terms)

    def _value(self, name: str, shape: tuple[int, ...]) -> Array:
        return self._values.get(name, jnp.zeros(shape) + self._values[""])

    def _scale(self, msg: Message) -> ArrayLike | None:
        """What a site's log density is multiplied by; None for 1."""
        scale = msg.get("scale")
        if scale is None:
            return None
        for frame in msg["cond_indep_stack"]:
            # NumPyro takes a widened plate for a subsample, and scales it down.
            if self._widened.get(frame.name) == frame.size - UNSEEN_SLOTS:
                scale = scale * frame.size / (frame.size - UNSEEN_SLOTS)
        is_one = not isinstance(scale, jax.core.Tracer) and np.size(scale) == 1 and np.allclose(scale, 1, 1e-12, 0)
        return None if is_one or not self._apply_handler() else scale

    def _apply_handler(self) -> bool:
        """Note that the function uses such a handler, and say whether this edition applies it."""
        self.met_handlers = True
        return self._handlers

    def _declare(self, msg: Message, shape: tuple[int, ...], event_dims: int, latent: bool) -> None:
        plates = {len(shape) - event_dims + frame.dim: frame for frame in msg.get("cond_indep_stack", ())}
        fitting = {axis: frame.name for axis, frame in plates.items() if axis >= 0 and shape[axis] == frame.size}
        self.sites[msg["name"]] = Declared(shape, fitting, latent)


def _expanded(msg: Message) -> dist.Distribution:
    law, extra = msg["fn"], tuple(msg["kwargs"].get("sample_shape", ()))
    return law.expand((*extra, *law.batch_shape)) if extra else law


def _refuse_inside_control_flow(site: Message) -> None:
    if site["type"] == "sample" and site["value"] is None:
        raise ValueError(
            f"site {site['name']!r} is sampled inside NumPyro's scan or cond, where it cannot be learned. Sample it "
            "outside, in a plate, and compute with it after: a random walk is jnp.cumsum of its steps"
        )
