import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import parity_files as files
from lidarverse_data.sensor import load_sensor
from lidarverse_jax.models import streaming_dit, visibility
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
    package.check_fit(shapes_of(config), tensors, "the vectors")
    variables = package.assemble(tensors)["dit"]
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
    close(jax.jit(model[0].apply)(model[1], *case(name)), channels_last(IO[f"{name}_out"]))


def streaming(model, sigma, sensor, frames, latent_shape):
    """A call that takes noise levels as the vectors give them, and an empty memory."""
    config, levels = model[0].config, np.unique(np.append(sigma, 0)).astype(np.float32)
    weights = streaming_dit.prepare(config, model[1], levels, int(sensor))

    @jax.jit
    def call(memory, x, sigma, conditions, positions, valid):
        level = jnp.abs(sigma[..., None] - levels).argmin(axis=-1)
        return streaming_dit.call(config, weights, memory, x, level, conditions, positions, valid)

    return call, streaming_dit.empty_memory(config, frames, latent_shape, sink_follows=False)


def by_token(entry):
    return np.moveaxis(entry, 1, 3).ravel()


def test_intermediates(model):
    z, sigma, conditions = case("a", samples=slice(1))
    seen = model[0].apply(model[1], z, sigma, conditions, capture_intermediates=True)[1]["intermediates"]
    close(seen["embed"]["__call__"][0].ravel(), IO["a_mid_tokens"].ravel())
    close(seen["time_out"]["__call__"][0], IO["a_mid_shared_mod"])

    frames = z.shape[1]
    call, memory = streaming(model, sigma, conditions.sensor[0], frames, z.shape[2:])
    found, memory = call(memory, z, sigma, conditions, np.arange(frames), np.ones(frames, bool))
    close(by_token(memory.ring.entries[0][0][:, :, :frames]), IO["a_mid_block0_k"].ravel())
    close(found, channels_last(IO["a_out"][:1]))


def test_block_causal(model):
    z, sigma, conditions = case("c")
    found = model[0].apply(model[1], z, sigma, conditions, visible=visibility.block_causal(z.shape[1]))
    close(found, channels_last(IO["c_out"]))


def test_teacher_forcing(model):
    z, sigma, conditions = case("c")
    clips = LatentClips(channels_last(IO["e_clean"]), conditions)
    close(TeacherForcing().predict(*model, z, sigma, clips, jax.random.key(0)), channels_last(IO["e_out"]))


def test_text(model):
    z, sigma, conditions = case("a", samples=slice(1))
    close(model[0].apply(model[1], z, sigma, conditions._replace(text=IO["f_text"])), channels_last(IO["f_out"]))


@pytest.mark.parametrize("sample", range(len(IO["d_z"])))
def test_cached_rollout_in_blocks_of_one_shape(model, sample):
    def expected(name):
        return channels_last(IO[name])[sample, None]

    z, sigma, conditions = case("d", samples=slice(sample, sample + 1))
    call, memory = streaming(model, sigma, conditions.sensor[0], IO["d_cache_frames"].shape[1], z.shape[2:])
    block = visibility.block_of(z.shape[1])
    for number, held in enumerate(IO["d_cache_frames"]):
        real = np.flatnonzero(block == number)
        frames, valid = real[0] + np.arange(4), np.arange(4) < len(real)
        z, sigma, conditions = case("d", frames, slice(sample, sample + 1))
        out, memory = call(memory, z, sigma, conditions, frames, valid)
        close(out[:, valid], expected("d_out")[:, real])
        out, memory = call(memory, expected("d_clean")[:, frames], 0 * sigma, conditions, frames, valid)
        close(out[:, valid], expected("d_commit_out")[:, real])
        memory = streaming_dit.keep(memory, frames, valid)
        assert sorted(memory.ring.frames.tolist()) == sorted(held)

    for entry, name in zip(memory.ring.entries[-1], "kv", strict=True):
        close(by_token(entry[:, :, jnp.argsort(memory.ring.frames)]), IO[f"d_cache_{name}_last"][sample].ravel())
    close(call(memory, z, sigma, conditions, IO["d_far_positions"], valid)[0], expected("d_far_out"))


def test_bfloat16(model):
    network = DiT(dataclasses.replace(model[0].config, dtype="bfloat16"))
    found = jax.jit(network.apply)(model[1], *case("a", samples=slice(1)))
    for expected in channels_last(IO["a_out"][:1]), channels_last(IO["a_out_bf16"]):
        assert np.linalg.norm(found - expected) <= 0.02 * np.linalg.norm(expected)


def test_released_size():
    config, tensors = map_dit(files.full_size_keys("dit"), {})
    assert config == DiTConfig()
    assert {name: tensor.shape for name, tensor in tensors.items()} == package.stored_shapes(shapes_of(config))
    assert package.parameter_count(shapes_of(config)["dit"]) == 1_957_201_920


def test_released_angles_and_time_input():
    for (frame, row, column), expected in zip(IO["full_rope_tokens"], IO["full_rope_angles"], strict=True):
        angles = rotary_angles(DiTConfig(), jnp.array([frame]), row + 1, 2 * column + 2)[0, -1]
        close(np.tile(angles, 2), expected)
    found = jax.jit(time_input, static_argnums=0)(DiTConfig(), IO["full_t"] / 1000)
    np.testing.assert_array_equal(found, IO["full_u_bf16"])
