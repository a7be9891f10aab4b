"""posteriordb's models and German credit, on their own data. One predictor of each regression is the arm."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array

from experiments.accuracy.case import Case, Rows


def flat_regression(*terms: Any) -> Array:
    flat = dist.ImproperUniform(dist.constraints.real, (), ())
    return jnp.array([1.0, *terms]) @ numpyro.sample("beta", flat.expand([1 + len(terms)]))


def flat_noise() -> Array:
    return numpyro.sample("sigma", dist.ImproperUniform(dist.constraints.positive, (), ()))


def kidiq(context: None, iq: Array) -> None:
    numpyro.sample("y", dist.Normal(flat_regression(iq), numpyro.sample("sigma", dist.HalfCauchy(2.5))))


def kidiq_school(context: Any, school: Array) -> None:
    mean = flat_regression(school, context["mom_iq"])
    numpyro.sample("y", dist.Normal(mean, numpyro.sample("sigma", dist.HalfCauchy(2.5))))


def earnings(context: None, height: Array) -> None:
    numpyro.sample("y", dist.Normal(flat_regression(height), flat_noise()))


def election(context: Any, age: Array) -> None:
    ages = [age == group for group in (2, 3, 4)]
    others = [context["educ1"], context["gender"], context["income"]]
    numpyro.sample(
        "y", dist.Normal(flat_regression(context["real_ideo"], context["race_adj"], *ages, *others), flat_noise())
    )


def schools_centred(context: Any, school: Array, n_arms: int) -> None:
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
    with numpyro.plate("arm", n_arms):
        theta = numpyro.sample("theta", dist.Normal(mu, tau))
    numpyro.sample("y", dist.Normal(theta[school], context["sigma"]))


def schools_non_centred(context: Any, school: Array, n_arms: int) -> None:
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
    with numpyro.plate("arm", n_arms):
        z = numpyro.sample("z", dist.Normal(0.0, 1.0))
    numpyro.sample("y", dist.Normal(mu + tau * z[school], context["sigma"]))


def _regression(name: str, fn: Callable[..., None], arms: Sequence[int], table: pd.DataFrame) -> Case:
    """A case on a table whose first column is the outcome, and whose second is the arm."""
    outcomes, played, contexts = table.iloc[:, 0].to_numpy(float), table.iloc[:, 1].to_numpy(), table.iloc[:, 2:]
    # Under flat priors the posterior exists only if the rows determine every coefficient.
    levels = played[:, None] == arms if np.isin(played, arms).all() else np.vander(played, 2)
    design = np.column_stack([levels, contexts]).astype(float)

    def rows(rng: np.random.Generator, count: int) -> Rows:
        for _ in range(100):
            kept = rng.permutation(len(table))[:count]
            if np.linalg.matrix_rank(design[kept]) == design.shape[1]:
                break
        return Rows(None if contexts.empty else contexts.iloc[kept], played[kept], outcomes[kept])

    return Case(name, fn, arms, rows, *(() if contexts.empty else (contexts[:2], contexts)))


def _schools(name: str, fn: Callable[..., None], table: pd.DataFrame, **options: Any) -> Case:
    rows = Rows(table[["sigma"]], np.arange(8), table["y"].to_numpy(float))
    return Case(name, fn, 8, lambda rng, count: rows, rows.contexts[:1], rows.contexts, acceptance=0.98, **options)


def _german_credit(data: Path) -> Case:
    table = pd.read_csv(data / "german_credit" / "german_credit_numeric.csv.gz")
    bad_risk, terms = table.pop("label").to_numpy(float), table.pop("x2").to_numpy()
    contexts = ((table - table.mean()) / table.std(ddof=0)).to_numpy()
    usual, spread = float(terms.mean()), float(terms.std())

    def credit(context: Array, months: Array) -> None:
        """The arm is the loan's term. A longer one earns more interest, and is more often lost."""
        x = jnp.append(context, jnp.array([(months - usual) / spread, 1.0]))
        logit = x @ numpyro.sample("weights", dist.Normal(0.0, 1.0).expand([len(x)]))
        numpyro.deterministic("expected_reward", 0.01 * months * jax.nn.sigmoid(-logit) - jax.nn.sigmoid(logit))
        numpyro.sample("y", dist.Bernoulli(logits=logit))

    def rows(rng: np.random.Generator, count: int) -> Rows:
        kept = rng.permutation(len(table))[:count]
        return Rows(contexts[kept], terms[kept], bad_risk[kept])

    return Case("german-credit", credit, [6, 12, 24, 48], rows, contexts[:3], dense=False)


def cases(data: Path) -> list[Case]:
    def read(name: str, *columns: str) -> pd.DataFrame:
        fields = json.loads((data / "posteriordb" / f"{name}.data.json").read_text())
        return pd.DataFrame({column: fields[column] for column in columns})

    earned = read("earnings", "earn", "height").assign(earn=lambda table: np.log(table["earn"]))
    voters = read("nes2000", "partyid7", "age_discrete", "real_ideo", "race_adj", "educ1", "gender", "income")
    schools = read("eight_schools", "y", "sigma")
    return [
        _regression("kidiq-iq", kidiq, [80, 100, 120], read("kidiq", "kid_score", "mom_iq")),
        _regression("kidiq-school", kidiq_school, [0, 1], read("kidiq", "kid_score", "mom_hs", "mom_iq")),
        _regression("earnings", earnings, [60, 66, 72], earned),
        _regression("nes2000", election, [1, 2, 3, 4], voters),
        _schools("eight-schools-centred", schools_centred, schools, decentre=["theta"]),
        _schools("eight-schools-non-centred", schools_non_centred, schools),
        _german_credit(data),
    ]
