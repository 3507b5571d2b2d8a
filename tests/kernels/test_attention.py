import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lidarverse_kernels import neighborhood_attention


def inputs(shape, seed=0):
    return tuple(np.random.default_rng(seed).standard_normal((3, *shape), np.float32))


def by_loops(q, k, v, window):
    _, rows, columns, _, dim = q.shape
    out = np.zeros(q.shape)
    for i, j in np.ndindex(rows, columns):
        top = min(max(i - window[0] // 2, 0), rows - window[0])
        places = [(top + a, (j + b - window[1] // 2) % columns) for a, b in np.ndindex(window)]
        weights = np.exp([(q[:, i, j] * k[:, r, c]).sum(-1, keepdims=True) / dim**0.5 for r, c in places])
        out[:, i, j] = (weights * [v[:, r, c] for r, c in places]).sum(0) / weights.sum(0)
    return out


@pytest.mark.parametrize("columns", [9, 20, 40])
def test_reference_is_the_definition(columns):
    qkv = inputs((2, 7, columns, 2, 4))
    np.testing.assert_allclose(
        neighborhood_attention(*qkv, implementation="reference"), by_loops(*qkv, (5, 35)), atol=1e-5
    )


@pytest.mark.parametrize("seed", range(6))
def test_xla_equals_reference_in_values_and_gradients(seed):
    random = np.random.default_rng(seed)
    window = [(5, 35), (3, 5), (1, 7), (7, 1), (5, 35), (3, 19)][seed]
    shape = 2, window[0] + int(random.integers(6)), int(random.integers(3, 60)), int(random.integers(1, 4)), 8
    cotangent = random.standard_normal(shape, np.float32)

    def both(implementation, *qkv):
        attend = functools.partial(neighborhood_attention, window=window, scale=0.7, implementation=implementation)
        out, backward = jax.vjp(attend, *qkv)
        return out, *backward(cotangent)

    found, expected = (jax.jit(both, static_argnums=0)(name, *inputs(shape, seed)) for name in ("xla", "reference"))
    np.testing.assert_allclose(found, expected, atol=5e-5)


def test_turning_the_input_turns_the_output():
    qkv = inputs((1, 6, 48, 2, 8))
    turned = jax.jit(neighborhood_attention)(*np.roll(qkv, 5, axis=3))
    np.testing.assert_allclose(turned, np.roll(jax.jit(neighborhood_attention)(*qkv), 5, axis=2), atol=1e-5)


def test_a_batch_that_is_mapped_in_groups_equals_its_images():
    qkv = inputs((5, 16, 256, 2, 4))
    alone = jax.jit(neighborhood_attention)(*(x[4:] for x in qkv))
    np.testing.assert_allclose(jax.jit(neighborhood_attention)(*qkv)[4:], alone, atol=1e-5)


def test_xla_never_holds_every_querys_keys():
    x = jax.ShapeDtypeStruct((4, 64, 512, 4, 32), jnp.float32)
    held = jax.jit(neighborhood_attention).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes
    gathered_keys_of_one_image = 175 * x.size * 4 / 4
    assert held < gathered_keys_of_one_image / 4


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 4, 40, 1, 16), {}, "4 rows"),
        ((1, 8, 40, 1, 16), {"window": (4, 35)}, "odd"),
        ((8, 40, 1, 16), {}, "one type and shape"),
        ((1, 8, 40, 1, 16), {"implementation": "natten"}, "one of"),
        ((1, 8, 40, 1, 16), {"implementation": "mosaic_gpu"}, "bfloat16 or float16"),
    ],
)
def test_refusals(shape, options, message):
    with pytest.raises(ValueError, match=message):
        neighborhood_attention(*inputs(shape), **options)
