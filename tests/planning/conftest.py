import pytest

import bayesbandits as bb


@pytest.fixture(scope="session")
def pricing():
    return bb.envs.seat_pricing()


@pytest.fixture(scope="session")
def two_coins():
    return bb.models.bernoulli(2)
