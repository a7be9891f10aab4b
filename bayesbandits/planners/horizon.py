"""How far ahead a planner looks: the `horizon=` and `discount=` settings, and the countdown."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from bayesbandits.beliefs.protocol import Belief
from bayesbandits.data.checks import real_number, whole_number
from bayesbandits.planners.protocol import Planner, Situation, check_setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class HorizonPlanner(Planner):
    """A planner that values information by the decisions still to come. Its state counts those made.

    Attributes:
        horizon: The number of decisions left when the planner is attached. If the run goes on past it, the
            planner takes the run to be open-ended, and plans for as many decisions again as it has made.
        discount: The discount factor per decision, for a run with no fixed end. With neither setting, it plans for
            `least_rounds`, or for as many decisions as it has made once that is more.
    """

    horizon: int | None = None
    discount: float | None = None

    least_rounds: ClassVar[int] = 400

    def __post_init__(self) -> None:
        horizon, discount = self.horizon, self.discount
        if horizon is not None and discount is not None:
            raise ValueError(
                f"{type(self).__name__} got both horizon={horizon!r} and discount={discount!r}; "
                "pass horizon for a run of known length, or discount for one with no fixed end"
            )
        if horizon is not None:
            if isinstance(horizon, float | np.floating) and horizon.is_integer():  # such as 1e6
                object.__setattr__(self, "horizon", int(horizon))
            check_setting(self, "horizon", whole_number, 1, 2**53 - 1)
        if discount is not None:
            check_setting(self, "discount", real_number, most=1)
            if self.discount == 1:
                raise ValueError(
                    f"{type(self).__name__}'s discount is {discount!r}; pass a number from 0 to below 1, such as 0.99, "
                    "or horizon= for an undiscounted run"
                )

    @property
    def gamma(self) -> float:
        """The discount of one backup, which is 1 when there is none."""
        return 1.0 if self.discount is None else self.discount

    @property
    def first_rounds(self) -> float:
        """`rounds_left` at the first decision, as a plain number."""
        return (self.horizon or self.least_rounds) if self.discount is None else 1 / (1 - self.discount)

    def rounds_left(self, made: Array | int) -> Float[Array, ""]:
        """The decisions to plan for after `made` of them, this one included; 1 / (1 - discount) if discounted."""
        made = jnp.asarray(made, float)
        if self.discount is not None:
            return jnp.full_like(made, 1 / (1 - self.discount))
        if self.horizon is None:
            return jnp.maximum(made, self.least_rounds)
        return jnp.where(made < self.horizon, self.horizon - made, made)

    def start(self, plan: PyTree, belief: Belief) -> PyTree:
        """No decision has been made. A subclass with more state keeps this count in it."""
        return jnp.zeros((), int)

    def advance(self, situation: Situation, arm: Array) -> PyTree:
        """One more decision has been made."""
        return situation.state + 1
