"""The block step of the released size, compiled for an H100 and lowered for a TPU, with neither present."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from helpers import needs_compiler
from lidarverse_jax.bench import programs, workloads
from lidarverse_jax.simulation.simulator import advance
from lidarverse_kernels import devices

pytestmark = pytest.mark.usefixtures("fully_optimised")
NOTHING = {"host_callbacks": 0, "host_waits": 0, "kv_copies": 0, "collectives": 0}


@pytest.mark.slow
@needs_compiler
def test_the_released_size_fits_an_h100_and_neither_waits_nor_copies():
    (h100,) = devices.offline_h100s()
    found = programs.describe_step(programs.shapes_only(workloads.student_config(), "default", h100), [h100])
    assert {name: found[name] for name in NOTHING} == NOTHING
    assert 3.05 < found["state_gb"] < found["memory_gb"] < 16
    assert found["cudnn_attentions"] == 28 + 27 + 8  # a denoising call, a commit that stops early, and the tokenizer
    assert found["hopper_attentions"] == 2 * (4 + 2)


@pytest.mark.slow
@needs_compiler
def test_streams_over_two_h100s_with_a_moving_sink_and_float8_share_nothing():
    config = workloads.student_config("64x1024")
    config = dataclasses.replace(
        config,
        tokenizer=dataclasses.replace(config.tokenizer, spatial_depths=(1, 0, 0), temporal_depths=(0, 0, 1)),
        dit=dataclasses.replace(config.dit, depth=2),
        conventions=dataclasses.replace(config.conventions, sink_distance=20),
    )
    pair = devices.offline_h100s(per_host=2)
    found = programs.describe_step(programs.shapes_only(config, "float8", pair[0]), pair, streams=4)
    assert {name: found[name] for name in NOTHING} == NOTHING
    assert found["float8_matmuls"] == 2 * 4 + 4 + 1


def test_the_released_size_lowers_for_a_tpu_with_splash_attention():
    simulator = programs.shapes_only(workloads.student_config(), "default", None)
    with devices.offline_tpu():
        traced = jax.jit(advance, static_argnums=0).trace(simulator.config, *programs.step_arguments(simulator))
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert traced.out_info[1].range_m.shape == (4, 128, 1024)
    assert "splash" in text
    assert "callback" not in text


@pytest.mark.parametrize(
    ("update", "copies"), [(lambda keys, new: keys.at[3].set(new), 0), (lambda keys, new: jnp.roll(keys, 1, 0), 1)]
)
def test_a_copy_is_told_from_an_update_in_place(update, copies):
    keys = jax.ShapeDtypeStruct((13, 64), jnp.float32)
    text = jax.jit(update, donate_argnums=0).lower(keys, jnp.ones(64)).compile().as_text()
    assert min(programs.whole_copies(text, keys), 1) == copies


def test_the_flop_count_is_the_published_one_less_the_end_of_the_commit():
    for scans, per_frame in ("128x1024", 30.1e12), ("64x1024", 11.1e12):
        assert 0.99 < workloads.dit_flops_per_block(workloads.student_config(scans)) / (4 * per_frame) < 1
