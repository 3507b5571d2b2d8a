"""The Hopper kernel without a GPU: interpreted with race detection, lowered, and compiled for an H100."""

import functools
import importlib.util
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from lidarverse_kernels import neighborhood_attention
from lidarverse_kernels.devices import offline_h100s

kernel = functools.partial(neighborhood_attention, implementation="mosaic_gpu")
needs_interpreter = pytest.mark.skipif(not hasattr(plgpu, "InterpretGPUParams"), reason="needs jax 0.11.2 or newer")
needs_compiler = pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs jax[cuda13]")


def inputs(shape, dtype=jnp.bfloat16):
    return jnp.asarray(np.random.default_rng(0).standard_normal((3, *shape)), dtype)


def interpreted(function, *arguments):
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        return jax.block_until_ready(jax.jit(lambda *x: function(*x))(*arguments))


@needs_interpreter
@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((1, 12, 48, 1, 32), jnp.bfloat16, {}),  # top, middle and bottom bands
        ((1, 6, 24, 2, 16), jnp.bfloat16, {"scale": 6.0}),  # ragged tiles, repeated columns, logits near 100
        ((2, 9, 16, 1, 64), jnp.float16, {"window": (3, 7)}),
    ],
)
def test_interpreted_kernel_equals_reference(shape, dtype, options, capfd):
    qkv = inputs(shape, dtype)
    found = interpreted(functools.partial(kernel, **options), *qkv)
    expected = neighborhood_attention(*qkv.astype(jnp.float32), implementation="reference", **options)
    np.testing.assert_allclose(found.astype(jnp.float32), expected, atol=4e-3, rtol=float(jnp.finfo(dtype).eps))
    assert "RACE DETECTED" not in "".join(capfd.readouterr())  # jax 0.11.2 prints races and carries on


@needs_interpreter
def test_a_planted_race_is_seen(monkeypatch, capfd):
    monkeypatch.setattr(plgpu, "commit_smem", lambda: None)
    try:
        interpreted(kernel, *inputs((1, 5, 16, 1, 16)))
        said = "".join(capfd.readouterr())
    except Exception as error:  # newer versions raise
        said = str(error)
    assert re.search(r"\brace\b", said, re.IGNORECASE)


@needs_interpreter
def test_gradients_equal_the_references():
    qkv = inputs((1, 5, 16, 1, 16))

    def gradients(attend):
        return jax.grad(lambda x: jnp.square(attend(*x).astype(jnp.float32)).sum())

    expected = gradients(functools.partial(neighborhood_attention, implementation="reference"))(qkv.astype(jnp.float32))
    assert np.linalg.norm(interpreted(gradients(kernel), qkv).astype(jnp.float32) - expected) < 0.02 * np.linalg.norm(
        expected
    )


def test_lowers_for_cuda():
    x = jax.ShapeDtypeStruct((8, 32, 512, 4, 32), jnp.bfloat16)
    assert "mosaic_gpu" in jax.jit(kernel).trace(x, x, x).lower(lowering_platforms=("cuda",)).as_text()


@needs_compiler
@pytest.mark.parametrize("shape", [(8, 64, 512, 4, 32), (8, 32, 256, 16, 16), (8, 16, 128, 2, 64)])
def test_compiles_for_an_h100_without_spills(shape, tmp_path, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    devices = offline_h100s()
    x = jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=jax.NamedSharding(jax.sharding.Mesh(devices, "x"), jax.P()))
    with jax.default_device(devices[0]):
        jax.jit(kernel).lower(x, x, x).compile()
    report = next(tmp_path.glob("*.ptxas")).read_text()
    print(report)
    assert "sm_90a" in report
    assert " 0 bytes spill stores" in report
    assert "wgmma" in next(tmp_path.glob("*.ptx")).read_text()
