import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from scipy.special import softmax

from lidarverse_kernels import dense_attention, devices


def inputs(queries, keys, dim):
    random = np.random.default_rng(0)
    return [random.standard_normal((2, 2, count, dim), np.float32) for count in (queries, keys, keys)]


@pytest.mark.parametrize("key_count", [None, 1, 150])
@pytest.mark.parametrize("implementation", [None, "xla", "splash"])
def test_only_the_leading_keys_are_seen(implementation, key_count):
    q, k, v = inputs(128, 256, 128)
    with pltpu.force_tpu_interpret_mode(), jax.default_matmul_precision("highest"):
        found = jax.jit(functools.partial(dense_attention, implementation=implementation))(q, k, v, key_count=key_count)
    expected = softmax(q @ k[:, :, :key_count].swapaxes(2, 3) / np.sqrt(128), axis=-1) @ v[:, :, :key_count]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_sixteen_bits_with_a_count_for_each_stream():
    """On an NVIDIA GPU, this is cuDNN."""
    q, k, v = (jnp.asarray(x[:, None], jnp.bfloat16) for x in inputs(128, 256, 128))
    counts = jnp.array([64, 192])
    found = jax.jit(jax.vmap(lambda *qkv, n: dense_attention(*qkv, key_count=n)))(q, k, v, n=counts)
    for stream, count in enumerate(counts):
        wide = (x[stream].astype(jnp.float32) for x in (q, k[..., :count, :], v[..., :count, :]))
        np.testing.assert_allclose(found[stream].astype(jnp.float32), dense_attention(*wide), atol=0.02)


@pytest.mark.parametrize(("queries", "kernel"), [(256, True), (100, False)])
def test_a_tpu_gets_splash_attention_where_it_fits_gradients_included(queries, kernel):
    gradient = jax.jit(jax.grad(lambda qkv: dense_attention(*qkv, key_count=jnp.int32(9)).sum()))
    with devices.offline_tpu():
        text = gradient.trace(inputs(queries, 512, 128)).lower(lowering_platforms=("tpu",)).as_text()
    assert ("splash" in text) == kernel


def test_an_unknown_implementation_is_refused():
    with pytest.raises(ValueError, match="cudnn"):
        dense_attention(*inputs(2, 2, 8), implementation="flash")
