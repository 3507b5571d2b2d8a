import jax
import pytest


@pytest.fixture(autouse=True)
def full_precision(fully_optimised):
    with jax.default_matmul_precision("highest"):
        yield
