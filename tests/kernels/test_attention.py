import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import on_cpu_devices, somewhere_to_run
from lidarverse_kernels import devices, neighborhood_attention, xla
from lidarverse_kernels.selection import output_and_gradients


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


def drawn(seed):
    """A shape that every implementation takes, and a window, a type and a scale for it."""
    random = np.random.default_rng(seed)
    window = (5, 35) if seed % 2 else (int(random.choice([1, 3, 7])), int(random.choice([1, 5, 19, 49])))
    rows, columns = window[0] + int(random.integers(7)), 8 * int(random.integers(1, 7))
    shape = 1 + (seed == 0), rows, columns, 1 + (seed == 2), (16, 32, 64)[seed % 3]
    return shape, window, (jnp.bfloat16, jnp.float16)[seed // 2 % 2], None


CASES = {
    **{f"seed {seed}": drawn(seed) for seed in range(6)},
    "top, middle and bottom bands": ((1, 17, 32, 1, 16), (5, 35), jnp.bfloat16, None),
    "at the seam, away from it and over the edge": ((1, 5, 104, 1, 32), (5, 35), jnp.float16, None),
    "narrower than the window": ((1, 6, 16, 1, 16), (5, 35), jnp.float16, None),
    "a negative scale": ((1, 3, 16, 1, 16), (3, 5), jnp.float16, -0.25),
}


def assert_equals_reference(implementation, arrays, tolerance, **options):
    """In the output and in each gradient, at every element, as a share of that array's largest."""

    def run(name, arrays):
        attend = functools.partial(neighborhood_attention, implementation=name, **options)
        return jax.jit(functools.partial(output_and_gradients, attend))(*arrays)

    with jax.default_matmul_precision("highest"):
        expected = run("reference", arrays.astype(jnp.float32))
        found = run(implementation, arrays) if arrays.dtype == jnp.float32 else None
    with somewhere_to_run(implementation):
        found = found or jax.block_until_ready(run(implementation, arrays))
    for ours, true in zip(found, expected, strict=True):
        assert ours.dtype == arrays.dtype
        np.testing.assert_allclose(ours.astype(jnp.float32), true, atol=tolerance * np.abs(true).max() + 1e-4)


@pytest.mark.parametrize(  # the first three seeds have every head size and type
    "case", [pytest.param(name, marks=[pytest.mark.slow] * (name in ("seed 3", "seed 4", "seed 5"))) for name in CASES]
)
@pytest.mark.parametrize("implementation", ["xla", "mosaic_gpu"])
def test_every_implementation_equals_reference_in_values_and_gradients(implementation, case, no_races):
    shape, window, dtype, scale = CASES[case]
    arrays = jnp.asarray(np.random.default_rng(0).standard_normal((4, *shape)), dtype)
    assert_equals_reference(implementation, arrays, 2 * float(jnp.finfo(dtype).eps), window=window, scale=scale)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("implementation", ["xla", "mosaic_gpu"])
def test_logits_of_a_hundred_either_way(implementation, dtype, no_races):
    random = np.random.default_rng(0)
    arrays = random.standard_normal((4, 1, 6, 40, 1, 16))
    arrays[:2] = np.eye(16)[0] + 0.05 * arrays[:2]  # nearly parallel, as cosine attention's can be
    arrays[:2] /= np.linalg.norm(arrays[:2], axis=-1, keepdims=True)
    arrays[0] *= 100 * random.choice([-1, 1], (6, 40, 1, 1))  # some queries see only logits near -100
    assert_equals_reference(implementation, jnp.asarray(arrays, dtype), 16 * float(jnp.finfo(dtype).eps), scale=1.0)


@pytest.mark.parametrize(
    ("columns", "window"), [(1200, (5, 35)), (1800, (5, 35)), (2650, (5, 35)), (3, (5, 35)), (29, (7, 1)), (1, (1, 3))]
)
def test_any_width_works_through_the_entry_point(columns, window):
    arrays = jnp.asarray(np.random.default_rng(0).standard_normal((4, 1, 7, columns, 3, 4), np.float32))
    assert_equals_reference(None, arrays, 1e-5, window=window)


@pytest.mark.parametrize("implementation", ["xla", "mosaic_gpu"])
def test_vmap_with_shared_keys_equals_a_batch_to_the_bit(implementation, no_races):
    q, k, v = jnp.asarray(inputs((2, 3, 16, 1, 16)), jnp.bfloat16)

    def gradient(q, k, v):
        attend = functools.partial(neighborhood_attention, window=(3, 5), implementation=implementation)
        return jax.grad(lambda *x: jnp.square(attend(*x)).sum(), (0, 1, 2))(q, k, v)

    with somewhere_to_run(implementation):
        found = jax.device_get(jax.jit(jax.vmap(gradient, (0, None, 0)))(q[:, None], k[:1], v[:, None]))
        expected = jax.device_get(jax.jit(gradient)(q, jnp.repeat(k[:1], 2, 0), v))
    tolerance = 0.05 if implementation == "xla" and jax.default_backend() != "cpu" else 0  # its scatters are atomic
    np.testing.assert_allclose(np.float32(found)[:, :, 0], np.float32(expected), atol=tolerance)


def on_a_sharded_batch():
    q, k, v = inputs((4, 16, 256, 2, 4))
    gradient = jax.jit(jax.grad(lambda *x: jnp.square(neighborhood_attention(*x)).sum(), (0, 1, 2)))
    expected = gradient(q, k, v)
    for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
        split = jax.NamedSharding(jax.make_mesh((4,), ("data",), axis_types=(kind,)), jax.P("data"))
        placed = jax.device_put((q, k, v), split)
        with jax.set_mesh(split.mesh) if kind.name == "Explicit" else contextlib.nullcontext():
            assert not re.search(
                "all-gather|all-to-all|collective-permute", gradient.lower(*placed).compile().as_text()
            )
            found = gradient(*placed)
        assert all(x.sharding.is_equivalent_to(split, 5) for x in found)
        np.testing.assert_allclose(found, expected, atol=1e-4)
        np.testing.assert_allclose(neighborhood_attention(*placed), neighborhood_attention(q, k, v), atol=1e-5)


def test_a_sharded_batch_is_never_gathered():
    on_cpu_devices(4, __file__, "on_a_sharded_batch")


def test_xla_lowers_for_a_tpu_gradients_included():
    x = jax.ShapeDtypeStruct((8, 32, 512, 4, 32), jnp.bfloat16)
    with devices.offline_tpu():
        traced = jax.jit(functools.partial(output_and_gradients, neighborhood_attention)).trace(x, x, x, x)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "dot_general" in text
    assert "tpu_custom_call" not in text


def test_turning_the_input_turns_the_output():
    qkv = inputs((1, 6, 48, 2, 8))
    turned = jax.jit(neighborhood_attention)(*np.roll(qkv, 5, axis=3))
    np.testing.assert_allclose(turned, np.roll(jax.jit(neighborhood_attention)(*qkv), 5, axis=2), atol=1e-5)


def test_tiles_that_are_taken_in_turns_equal_those_taken_at_once(monkeypatch):
    monkeypatch.setattr(xla, "_CPU_SCORES", 40_000)  # four tiles a turn, and fifteen to take
    arrays = jnp.asarray(np.random.default_rng(0).standard_normal((4, 1, 9, 45, 1, 4), np.float32))
    assert_equals_reference("xla", arrays, 1e-5)


def test_xla_holds_little_besides_its_arrays():
    x = jax.ShapeDtypeStruct((32, 64, 512, 4, 32), jnp.float32)
    compiled = jax.jit(functools.partial(output_and_gradients, neighborhood_attention)).lower(x, x, x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 4 * x.size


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
