"""What is particular to the Hopper kernels: their synchronisation, their compilation, and the trial before use."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from helpers import needs_compiler, somewhere_to_run
from lidarverse_kernels import devices, mosaic_gpu, mosaic_walk, neighborhood_attention, resources, selection, xla
from lidarverse_kernels.mosaic_plan import Plan
from lidarverse_kernels.selection import output_and_gradients, relative_error

ARRAYS = np.random.default_rng(0).standard_normal((4, 1, 7, 40, 1, 16)).astype(jnp.bfloat16)


def interpreted(tiling=mosaic_gpu.TILINGS[0]):
    attend = functools.partial(mosaic_gpu.attend, window=(5, 35), scale=0.25, tiling=tiling)
    with somewhere_to_run("mosaic_gpu"):
        return jax.device_get(jax.jit(functools.partial(output_and_gradients, attend))(*ARRAYS))


@pytest.mark.slow  # only a sweep uses them, and it checks each before timing it
@pytest.mark.parametrize("tiling", mosaic_gpu.TILINGS[1:], ids=str)
def test_the_other_tilings_give_the_same(tiling, no_races):
    expected = output_and_gradients(neighborhood_attention, *ARRAYS.astype(np.float32))
    assert relative_error(interpreted(tiling), expected) < 0.01


@pytest.mark.parametrize("fault", ["no fence", "read too early", "read too late"])
def test_a_planted_race_is_seen(fault, monkeypatch, capfd):
    fold = mosaic_walk._Rows.fold

    def first_row(rows):
        return [buffer.at[0, pl.ds(0, rows.plan.span)] for buffer in rows.ring]

    def before_it_arrives(rows, visit, carry):
        return fold(rows, visit, visit(rows.start, first_row(rows), carry))

    def after_its_slot_is_given_up(rows, visit, carry):
        return fold(rows, lambda row, _, carry: visit(row, first_row(rows), carry), carry)

    planted = {
        "no fence": (plgpu, "commit_smem", lambda: None),
        "read too early": (mosaic_walk._Rows, "fold", before_it_arrives),
        "read too late": (mosaic_walk._Rows, "fold", after_its_slot_is_given_up),
    }
    monkeypatch.setattr(*planted[fault])
    try:
        interpreted()
        said = "".join(capfd.readouterr())
    except Exception as error:  # newer versions raise
        said = str(error)
    assert re.search(r"\brace\b", said, re.IGNORECASE)


@pytest.mark.parametrize("seed", range(40))
def test_no_copy_crosses_the_seam_and_the_backward_pass_visits_every_query_that_sees_a_key(seed):
    random = np.random.default_rng(seed)
    height, columns = int(random.choice([1, 3, 5, 9])), 8 * int(random.integers(1, 340))
    rows, (tile_rows, groups, _) = height + int(random.integers(20)), mosaic_gpu.TILINGS[seed % 6]
    plan = Plan((1, rows, columns, 1, 32), (height, int(random.choice([3, 35, 49]))), tile_rows, groups)
    assert sum(width for _, width in plan.pieces) == plan.block_span
    for first in np.arange(plan.blocks) * groups * plan.tile_columns - plan.halo:
        assert all((first + offset) % columns + width <= columns for offset, width in plan.pieces)

    below = np.arange(rows) - np.clip(np.arange(rows) - height // 2, 0, rows - height)[:, None]
    for top in range(0, rows, tile_rows):
        seeing = np.flatnonzero(((below >= 0) & (below < height))[:, top : top + tile_rows].any(axis=1))
        assert plan.query_rows(top, min(top + tile_rows, rows) - 1) == (seeing[0], seeing[-1] + 1)


def test_lowers_for_cuda_with_gradients():
    x, attend = jax.ShapeDtypeStruct((8, 32, 512, 4, 32), jnp.bfloat16), mosaic_gpu.attend
    traced = jax.jit(functools.partial(output_and_gradients, lambda *x: attend(*x, (5, 35), 1.0))).trace(x, x, x, x)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") == 3


@needs_compiler
@pytest.mark.parametrize(
    ("shape", "dtype"), list(zip(resources.SHAPES, ["bfloat16", "float16", "bfloat16"], strict=True)), ids=str
)
def test_compiles_for_an_h100_with_no_spill_no_atomic_and_no_copy(shape, dtype):
    found = resources.resources(shape, dtype)
    assert set(found["kernels"]) == {"attention_forward", "attention_queries", "attention_keys"}
    for kernel in found["kernels"].values():
        assert (kernel["target"], kernel["spilled_bytes"], kernel["atomics"]) == ("sm_90a", 0, 0)
        assert not kernel["serialised_wgmma"]
    assert found["temporary_arrays"] < 0.5
    if shape[4] <= 32:  # two blocks of two warpgroups then share a multiprocessor
        assert found["kernels"]["attention_forward"]["registers"] <= 128


@needs_compiler
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_h100s_get_the_kernel_by_default_and_each_keeps_its_own_examples(kind):
    h100s = devices.offline_h100s(per_host=2)
    mesh = jax.sharding.Mesh(h100s, "data", axis_types=(getattr(jax.sharding.AxisType, kind),))
    x = jax.ShapeDtypeStruct((8, 8, 64, 2, 16), jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P("data")))
    with jax.default_device(h100s[0]):
        both = jax.jit(functools.partial(output_and_gradients, lambda *qkv: neighborhood_attention(*qkv)))
        text = both.lower(x, x, x, x).compile().as_text()
    assert text.count('custom_call_target="mosaic_gpu') == 3
    assert "bf16[8," not in text
    assert not re.search("all-gather|all-to-all|all-reduce", text)


@pytest.fixture
def on_hopper(monkeypatch):
    monkeypatch.setattr(devices, "compute_capability", lambda: 9.0)
    selection.passes_trial.cache_clear()
    yield
    selection.passes_trial.cache_clear()


def with_wrong_key_gradients(q, k, v, window, scale):
    return xla.attend(q, k + 0.1 * (k - jax.lax.stop_gradient(k)), v, window, scale)


def crashing(*_, **__):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("kernel", "warning"),
    [
        (with_wrong_key_gradients, "differs from xla"),
        (lambda q, k, v, **_: q * jnp.nan, "nan"),
        (crashing, "no kernel"),
    ],
)
def test_a_kernel_that_fails_its_trial_is_not_used(on_hopper, monkeypatch, kernel, warning):
    monkeypatch.setattr(mosaic_gpu, "attend", kernel)
    with pytest.warns(UserWarning, match=warning):
        found = jax.jit(lambda *qkv: neighborhood_attention(*qkv))(*ARRAYS[:3])
    assert relative_error([found], [neighborhood_attention(*ARRAYS[:3], implementation="reference")]) < 0.01


def test_the_table_picks_the_kernel_only_where_it_fits_and_after_one_trial(on_hopper, monkeypatch):
    calls = []
    monkeypatch.setattr(mosaic_gpu, "attend", lambda *x, **k: calls.append(x[0].shape) or xla.attend(*x, **k))
    for shape in (8, 32, 512, 4, 16), (1, 5, 1200, 1, 16):
        assert selection.best(shape, jnp.float16, (5, 35)) == "mosaic_gpu"
    assert len(calls) == 1
    for shape, dtype, window in [
        ((1, 8, 2650, 1, 16), jnp.float16, (5, 35)),
        ((1, 8, 512, 1, 24), jnp.float16, (5, 35)),
        ((1, 8, 512, 1, 16), jnp.float32, (5, 35)),
        ((1, 8, 512, 1, 16), jnp.float16, (5, 51)),
    ]:
        assert selection.best(shape, dtype, window) == "xla"
    monkeypatch.setenv("LIDARVERSE_KERNELS", "xla")
    assert selection.best((8, 32, 512, 4, 16), jnp.float16, (5, 35)) == "xla"
