"""The neural belief against NumPy: finite-difference Jacobians, ridge regression and a general optimiser."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from flax import nnx

import bayesbandits as bb
from bayesbandits.beliefs.neural import uncertainty

ARMS, INPUTS, HIDDEN, M, LAMBDA = 3, 2, 3, 4, 0.5
TRUNK = HIDDEN + INPUTS * HIDDEN


class Tanh(nnx.Module):
    """Its hidden layer is as wide as its output, so shapes alone do not tell which is which."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.hidden, self.out = nnx.Linear(INPUTS, HIDDEN, rngs=rngs), nnx.Linear(HIDDEN, ARMS, rngs=rngs)

    def __call__(self, x):
        return self.out(jnp.tanh(self.hidden(x)))


def features(weights, x):
    return np.r_[1, np.tanh(x @ weights[HIDDEN:TRUNK].reshape(INPUTS, HIDDEN) + weights[:HIDDEN])]


def outputs(weights, x):
    return weights[TRUNK:].reshape(-1, HIDDEN + 1) @ features(weights, x)


def jacobian(weights, x):
    steps = 1e-6 * np.eye(len(weights))
    return np.array([outputs(weights + step, x) - outputs(weights - step, x) for step in steps]).T / 2e-6


def weights_of(belief):
    return np.asarray(belief.weights, float)


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(0)
    xs, arms = rng.normal(size=(60, INPUTS)), rng.integers(ARMS, size=60)
    return list(zip(xs, arms, np.sin(xs[:, 0] + arms) + 0.1 * rng.normal(size=60), strict=True))


@pytest.fixture(scope="module")
def paper(log):
    """The module, and the belief before each row and after the last."""
    module = Tanh()
    beliefs = [bb.models.neural(ARMS, INPUTS, network=module, form="paper", width=M, regularisation=LAMBDA).prior()]
    for row in log:
        beliefs.append(beliefs[-1].update(*row))
    return module, beliefs


def test_the_paper_form_starts_as_the_users_module(paper):
    module, beliefs = paper
    x = np.array([0.3, -1.2])
    np.testing.assert_allclose(beliefs[0].moments(x).mean, module(x.astype(np.float32)), atol=1e-6)


def test_sigma_matches_a_brute_force_jacobian(paper, log):
    _, beliefs = paper
    z = LAMBDA * np.eye(len(beliefs[0].weights))
    for belief, (x, arm, _) in zip(beliefs, log, strict=False):
        g = jacobian(weights_of(belief), x)
        mean, sd = belief.moments(x)
        np.testing.assert_allclose(sd, np.sqrt(np.diag(g @ np.linalg.solve(z, g.T)) / M), rtol=1e-4)
        np.testing.assert_allclose(mean, outputs(weights_of(belief), x), atol=1e-5)
        z += np.outer(g[arm], g[arm]) / M


def test_the_paper_form_tracks_the_minimum_of_the_papers_loss(paper, log):
    first, last = weights_of(paper[1][0]), weights_of(paper[1][-1])

    def loss(weights):
        misfit = sum((outputs(weights, x)[arm] - y) ** 2 for x, arm, y in log)
        return misfit / 2 + M * LAMBDA / 2 * np.sum((weights - first) ** 2)

    best = scipy.optimize.minimize(loss, last).fun
    assert loss(last) < 1.005 * best < 0.5 * loss(first)


def test_the_default_sigma_matches_the_output_layers_features(log):
    belief = bb.models.neural(ARMS, INPUTS, "binary", Tanh(), regularisation=LAMBDA).prior()
    precision, seen = np.tile(LAMBDA * np.eye(HIDDEN + 1), (ARMS, 1, 1)), []

    def head_gradient(x):
        # Before the third row a column has too few values to be standardised.
        scaled = (x - np.mean(seen, 0)) / np.std(seen, 0)
        return features(weights_of(belief), 3 * np.tanh(scaled / 3))

    for index, (x, arm, y) in enumerate(log):
        if index == 3:
            precision = np.linalg.inv(np.asarray(belief.roots) @ np.asarray(belief.roots).mT)
        if index >= 3:
            g = head_gradient(x)
            np.testing.assert_allclose(belief.scores(x).sd, np.sqrt(np.linalg.inv(precision) @ g @ g), rtol=1e-4)
            rate = min((2 + sum(y > 0 for _, _, y in log[: index + 1])) / (index + 5), 0.5)
            precision[arm] += rate * (1 - rate) * np.outer(g, g)
        belief = belief.update(x, arm, float(y > 0))
        seen.append(x)


def test_no_hidden_layer_gives_linucb():
    rng = np.random.default_rng(1)
    belief, truth = bb.models.neural(3, 4, form="paper", depth=0, regularisation=2.0).prior(), rng.normal(size=(3, 4))
    a, b = np.tile(2.0 * np.eye(5), (3, 1, 1)), np.zeros((3, 5))
    for _ in range(300):
        contexts = rng.normal(size=(3, 4))
        x = np.c_[contexts, np.ones(3)]
        solved = np.linalg.solve(a, x[..., None])[..., 0]
        bounds = np.sum(solved * b, 1) + np.sqrt(np.sum(solved * x, 1))
        mean, sd = map(np.asarray, belief.moments(contexts))
        np.testing.assert_allclose(mean + sd, bounds, atol=1e-4)
        arm = bounds.argmax()
        reward = contexts[arm] @ truth[arm] + rng.normal()
        belief = belief.update(contexts, arm, reward)
        a[arm] += np.outer(x[arm], x[arm])
        b[arm] += reward * x[arm]


def test_the_papers_network_starts_at_zero_with_a_gradient():
    mean, sd = bb.models.neural(2, 3, form="paper", depth=2, width=8).prior().moments(np.ones(3))
    np.testing.assert_allclose(mean, 0, atol=1e-5)
    assert (np.asarray(sd) > 0.5).all()


def test_forgetting_and_resetting_match_dense_matrices():
    rng = np.random.default_rng(2)
    gradients = rng.normal(size=(9, 4))
    precision = 2 * np.eye(4) + gradients.T @ gradients
    which = np.array([False, True, False, True])
    with jax.enable_x64(True):
        roots = jnp.linalg.cholesky(np.linalg.inv(precision))[None]
        (forgotten,), (reset,) = (
            np.asarray(uncertainty.forget(roots, 0.3, 2)),
            np.asarray(uncertainty.reset(roots, which, 2)),
        )
    np.testing.assert_allclose(np.linalg.inv(forgotten @ forgotten.T), 0.3 * precision + 0.7 * 2 * np.eye(4))
    expected = np.linalg.inv(precision) * np.outer(~which, ~which) + np.diag(which / 2)
    np.testing.assert_allclose(reset @ reset.T, expected, atol=1e-12)
