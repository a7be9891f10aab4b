"""Our posteriors against right answers: simulation-based calibration, and published reference posteriors.

With --data, it reads posteriordb/ and german_credit/ from that folder too.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy import special, stats

import bayesbandits as bb
from experiments import common

FLAT = dist.ImproperUniform(dist.constraints.real, (), ())
FLAT_POSITIVE = dist.ImproperUniform(dist.constraints.positive, (), ())


class Reference(NamedTuple):
    """An agent that has learned a data set, and the published `mean` and `sd` of the sites that are compared."""

    agent: bb.Agent
    sites: tuple[str, ...]
    published: pd.DataFrame  # a row for each scalar in `sites`, in their order


def _published(path: Path, prefix: str = "") -> pd.DataFrame:
    table = pd.DataFrame(json.loads(path.read_text())["parameters"]).T
    return table[table.index.str.startswith(prefix)]


def _table(data: Path, name: str, columns: Sequence[str]) -> pd.DataFrame:
    fields = json.loads((data / "posteriordb" / f"{name}.data.json").read_text())
    return pd.DataFrame({column: fields[column] for column in columns})


def _learned(fn: Callable[..., None], contexts: pd.DataFrame, outcomes: Any) -> bb.Agent:
    """A regression is a bandit with one arm."""
    agent = bb.Agent(bb.Model(fn, arms=1, context=contexts), bb.Thompson())
    agent.update(contexts, np.zeros(len(contexts), int), outcomes)
    return agent


def _regression(
    data: Path, name: str, contexts: pd.DataFrame, outcomes: Any, terms: Callable[[Any], list[Any]], noise: Any
) -> Reference:
    def regression(context: Any, arm: Any) -> None:
        x = jnp.array([1.0, *terms(context)])
        beta = numpyro.sample("beta", FLAT.expand([len(x)]))
        numpyro.sample("y", dist.Normal(x @ beta, numpyro.sample("sigma", noise)))

    published = _published(data / "posteriordb" / f"{name}.reference.json")
    return Reference(_learned(regression, contexts, outcomes), ("beta", "sigma"), published)


def kidiq(data: Path, columns: Sequence[str] = ("mom_iq",), name: str = "kidiq-kidscore_momiq") -> Reference:
    table = _table(data, "kidiq", [*columns, "kid_score"])
    score = table.pop("kid_score")
    return _regression(data, name, table, score, lambda row: [row[column] for column in columns], dist.HalfCauchy(2.5))


def earnings(data: Path) -> Reference:
    table = _table(data, "earnings", ["height", "earn"])
    earned = np.log(table.pop("earn"))
    return _regression(data, "earnings-logearn_height", table, earned, lambda row: [row["height"]], FLAT_POSITIVE)


def election(data: Path) -> Reference:
    def terms(row: Any) -> list[Any]:
        ages = [row["age_discrete"] == group for group in (2, 3, 4)]
        return [row["real_ideo"], row["race_adj"], *ages, row["educ1"], row["gender"], row["income"]]

    table = _table(data, "nes2000", ["real_ideo", "race_adj", "age_discrete", "educ1", "gender", "income", "partyid7"])
    party = table.pop("partyid7")
    return _regression(data, "nes2000-nes", table, party, terms, FLAT_POSITIVE)


def eight_schools(data: Path, centred: bool) -> Reference:
    def schools(context: Any, school: Any, n_arms: int) -> None:
        mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
        tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
        with numpyro.plate("arm", n_arms):
            if centred:
                theta = numpyro.sample("theta", dist.Normal(mu, tau))
            else:
                theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", dist.Normal(0.0, 1.0)))
        numpyro.sample("y", dist.Normal(theta[school], context["sigma"]))

    table = _table(data, "eight_schools", ["sigma", "y"])
    effects = table.pop("y")
    agent = bb.Agent(bb.Model(schools, arms=8, context=table), bb.Thompson())
    agent.update(table, range(8), effects)
    published = _published(data / "posteriordb" / "eight_schools-eight_schools_noncentered.reference.json")
    return Reference(agent, ("theta", "mu", "tau"), published)


def german_credit(data: Path) -> Reference:
    table = pd.read_csv(data / "german_credit" / "german_credit_numeric.csv.gz")
    bad_risk = table.pop("label")
    mean, sd = table.mean().to_numpy(), table.std(ddof=0).to_numpy()

    def credit(context: Any, arm: Any) -> None:
        x = (jnp.array([context[column] for column in table]) - mean) / sd
        weights = numpyro.sample("weights", dist.Normal(0.0, 1.0).expand([len(x)]))
        intercept = numpyro.sample("intercept", dist.Normal(0.0, 1.0))
        numpyro.sample("y", dist.Bernoulli(logits=intercept + x @ weights))

    published = _published(data / "german_credit" / "logistic_regression.reference.json")
    return Reference(_learned(credit, table, bad_risk), ("weights", "intercept"), published)


REFERENCES: dict[str, Callable[[Path], Reference]] = {
    "kidiq, IQ": kidiq,
    "kidiq, school and IQ": lambda data: kidiq(data, ("mom_hs", "mom_iq"), "kidiq-kidscore_momhsiq"),
    "earnings": earnings,
    "nes2000": election,
    "eight schools, non-centred": lambda data: eight_schools(data, centred=False),
    "eight schools, centred": lambda data: eight_schools(data, centred=True),
    "German credit": german_credit,
}


def errors(reference: Reference, method: str, draws: int) -> pd.DataFrame:
    """Each parameter's error in the `mean`, in reference sds, and relative error in the `sd`."""
    posterior = reference.agent.to_arviz(draws, method, groups="posterior")["posterior"]
    count = posterior.sizes["chain"] * posterior.sizes["draw"]
    flat = np.column_stack([posterior[site].values.reshape(count, -1) for site in reference.sites])
    mean, sd = reference.published["mean"], reference.published["sd"]
    return pd.DataFrame({"mean": (flat.mean(0) - mean) / sd, "sd": flat.std(0) / sd - 1}).abs()


class BuiltIn(NamedTuple):
    """A built-in model on three arms, and the same model in NumPy, so that the truth shares no code with it."""

    build: Callable[[], bb.Model]
    prior_sd: float | None  # None for uniform rates, without a context
    outcomes: Callable[[np.random.Generator, np.ndarray], np.ndarray]


BUILT_INS = {
    "linear": BuiltIn(
        lambda: bb.models.linear(3, 2, noise_sd=0.5, prior_sd=2.0), 2.0, lambda rng, m: rng.normal(m, 0.5)
    ),
    "logistic": BuiltIn(
        lambda: bb.models.logistic(3, 2, prior_sd=1.0), 1.0, lambda rng, m: rng.binomial(1, special.expit(m))
    ),
    "poisson": BuiltIn(lambda: bb.models.poisson(3, 2, prior_sd=0.7), 0.7, lambda rng, m: rng.poisson(np.exp(m))),
    "bernoulli": BuiltIn(lambda: bb.models.bernoulli(3), None, lambda rng, m: rng.binomial(1, m)),
}
RANK_DRAWS = 100


def calibration_ranks(built_in: BuiltIn, replications: int, rows: int, seed: int) -> np.ndarray:
    """The rank of each true parameter among its posterior draws, shaped (replications, parameters).

    Each replication draws a truth from the prior and learns outcomes drawn from that truth. An exact posterior
    makes every rank uniform on 0 to `RANK_DRAWS`.
    """
    model, rng, ranks = built_in.build(), np.random.default_rng(seed), []
    for replication in range(replications):
        arms = rng.integers(3, size=rows)
        if built_in.prior_sd is None:
            contexts, truth = None, rng.random((3, 1))
            scores = truth[arms, 0]
        else:
            contexts, truth = rng.normal(size=(rows, 2)), rng.normal(0, built_in.prior_sd, (3, 3))
            scores = truth[arms, 0] + np.sum(truth[arms, 1:] * contexts, 1)
        agent = bb.Agent(model, bb.Thompson())
        agent.update(contexts, arms, built_in.outcomes(rng, scores))
        posterior = agent.to_arviz(RANK_DRAWS, groups="posterior", seed=replication)["posterior"]
        latent = [name for name, site in model.sites.items() if site.latent]
        draws = np.concatenate([posterior[name].values.reshape(RANK_DRAWS, 3, -1) for name in latent], -1)
        ranks.append(np.sum(draws < truth, 0).ravel())
    return np.array(ranks)


def uniformity(ranks: np.ndarray) -> float:
    """The least Kolmogorov-Smirnov p-value over the parameters, with Bonferroni's correction."""
    spread = (ranks + np.random.default_rng(0).random(ranks.shape)) / (RANK_DRAWS + 1)
    return min(1.0, ranks.shape[1] * stats.kstest(spread, "uniform").pvalue.min())


def _calibration_table(out: Path, replications: int, seed: int) -> None:
    lines = []
    for name, built_in in BUILT_INS.items():
        ranks = calibration_ranks(built_in, replications, 150, seed)
        coverage = np.mean((ranks >= 5) & (ranks <= RANK_DRAWS - 5), 1) * 100
        lines.append([name, uniformity(ranks), common.estimate(coverage)])
    common.write_table(out, "calibration", ["model", "p-value of uniform ranks", "coverage of 90% intervals, %"], lines)


def _reference_table(out: Path, data: Path, names: Sequence[str], draws: int) -> None:
    def worst(found: pd.DataFrame) -> list[str]:
        return [f"{found['mean'].max():.2f}", f"{found['sd'].max():.0%}"]

    lines = []
    for name in names:
        reference = REFERENCES[name](data)
        belief, nuts = errors(reference, "belief", 10 * draws), errors(reference, "nuts", draws)
        lines.append([name, *worst(belief), *worst(nuts)])
    header = ["posterior", "belief: mean", "belief: sd", "NUTS: mean", "NUTS: sd"]
    common.write_table(out, "posteriors", header, lines)


def main(argv: Sequence[str] | None = None) -> None:
    args = common.parser(__doc__, data=True).parse_args(argv)
    _calibration_table(args.out, 10 if args.quick else 300, args.seed)
    if args.data:
        names = list(REFERENCES)[: 1 if args.quick else None]
        _reference_table(args.out, args.data, names, 200 if args.quick else 2000)


if __name__ == "__main__":
    main()
