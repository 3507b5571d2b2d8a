import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import parity_files as files
from lidarverse_data.sensor import load_sensor
from lidarverse_jax.memory.ring import Ring
from lidarverse_jax.models import visibility
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.dit import Conditions, DiT, DiTConfig, rotary_angles, time_input
from lidarverse_jax.models.initial import network_shapes
from lidarverse_jax.models.tokenizer import TokenizerConfig
from lidarverse_jax.objectives.flow import LatentClips
from lidarverse_jax.objectives.teacher_forcing import TeacherForcing
from lidarverse_jax.weights import package
from lidarverse_jax.weights.key_mapping import map_dit
from parity_files import channels_last

IO = files.vectors("dit")


def shapes_of(dit):
    config = ModelConfig(load_sensor("mini32"), TokenizerConfig(latent_channels=dit.latent_channels), dit)
    return {"dit": network_shapes(config)["dit"]}


@pytest.fixture(scope="module")
def model():
    config, tensors = map_dit(files.lazy(files.weights("dit")), files.description("dit"))
    variables = package.assemble(shapes_of(config), tensors, "the vectors")["dit"]
    return DiT(dataclasses.replace(config, dtype="float32")), variables


def case(name, frames=slice(None), samples=slice(None)):
    z, layout, geometry = (channels_last(IO[f"{name}_{part}"])[samples, frames] for part in ("z", "map", "geo"))
    known, t = IO[f"{name}_known"] > 0, IO[f"{name}_t"]
    sigma = np.broadcast_to(t.reshape(len(t), -1) / 1000, known.shape)
    conditions = Conditions(layout, geometry, known[samples, frames], IO[f"{name}_sensor"][samples])
    return z, sigma[samples, frames], conditions


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", "ab")
def test_bidirectional(model, name):
    close(jax.jit(model[0].apply)(model[1], *case(name))[0], channels_last(IO[f"{name}_out"]))


def test_intermediates(model):
    (_, (k, _)), state = model[0].apply(model[1], *case("a", samples=slice(1)), capture_intermediates=True)
    seen = state["intermediates"]
    close(seen["embed"]["__call__"][0].ravel(), IO["a_mid_tokens"].ravel())
    close(seen["time_out"]["__call__"][0], IO["a_mid_shared_mod"])
    close(k[0].ravel(), IO["a_mid_block0_k"].ravel())


def test_block_causal(model):
    z, sigma, conditions = case("c")
    found, _ = model[0].apply(model[1], z, sigma, conditions, visible=visibility.block_causal(z.shape[1]))
    close(found, channels_last(IO["c_out"]))


def test_teacher_forcing(model):
    z, sigma, conditions = case("c")
    clips = LatentClips(channels_last(IO["e_clean"]), conditions)
    close(TeacherForcing().predict(*model, z, sigma, clips, jax.random.key(0)), channels_last(IO["e_out"]))


def test_text(model):
    z, sigma, conditions = case("a", samples=slice(1))
    close(model[0].apply(model[1], z, sigma, conditions._replace(text=IO["f_text"]))[0], channels_last(IO["f_out"]))


def test_cached_rollout_in_blocks_of_one_shape(model):
    @jax.jit
    def call(ring, x, sigma, conditions, positions, valid):
        return model[0].apply(model[1], x, sigma, conditions, positions, visibility.cached(ring, valid), ring.entries)

    slots = IO["d_cache_frames"].shape[1]
    ring = Ring.empty(slots, jax.eval_shape(model[0].apply, model[1], *case("d", slice(1)))[1])
    block = visibility.block_of(IO["d_z"].shape[2])
    for number, held in enumerate(IO["d_cache_frames"]):
        real = np.flatnonzero(block == number)
        frames, valid = real[0] + np.arange(4), np.arange(4) < len(real)
        z, sigma, conditions = case("d", frames)
        close(call(ring, z, sigma, conditions, frames, valid)[0][:, valid], channels_last(IO["d_out"])[:, real])
        out, entries = call(ring, channels_last(IO["d_clean"])[:, frames], 0 * sigma, conditions, frames, valid)
        close(out[:, valid], channels_last(IO["d_commit_out"])[:, real])
        ring = ring.append(frames, valid, entries, sink=1)
        assert sorted(ring.frames.tolist()) == sorted(held)

    for entry, name in zip(ring.entries, "kv", strict=True):
        close(entry[-1][:, jnp.argsort(ring.frames)].ravel(), IO[f"d_cache_{name}_last"].ravel())
    close(call(ring, z, sigma, conditions, IO["d_far_positions"], valid)[0], channels_last(IO["d_far_out"]))


def test_bfloat16(model):
    network = DiT(dataclasses.replace(model[0].config, dtype="bfloat16"))
    found, _ = jax.jit(network.apply)(model[1], *case("a", samples=slice(1)))
    for expected in channels_last(IO["a_out"][:1]), channels_last(IO["a_out_bf16"]):
        assert np.linalg.norm(found - expected) <= 0.02 * np.linalg.norm(expected)


def test_released_size():
    config, tensors = map_dit(files.full_size_keys("dit"), {})
    assert config == DiTConfig()
    assert {name: tensor.shape for name, tensor in tensors.items()} == package.stored_shapes(shapes_of(config))
    assert package.parameter_count(shapes_of(config)["dit"]) == 1_957_201_920


def test_released_angles_and_time_input():
    for (frame, row, column), expected in zip(IO["full_rope_tokens"], IO["full_rope_angles"], strict=True):
        angles = rotary_angles(DiTConfig(), jnp.array([frame]), row + 1, column + 1)[0, -1]
        close(np.tile(angles, 2), expected)
    found = jax.jit(time_input, static_argnums=0)(DiTConfig(), IO["full_t"] / 1000)
    np.testing.assert_array_equal(found, IO["full_u_bf16"])
