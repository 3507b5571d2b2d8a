import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lidarverse_jax as lv
from lidarverse_jax.evaluation.scores import range_images
from lidarverse_jax.models import codec, float8, streaming_dit
from lidarverse_jax.models.dit import Conditions, DiTConfig, rotary_angles
from lidarverse_jax.models.layers import gelu
from lidarverse_jax.models.tokenizer import Stream
from lidarverse_jax.models.tokenizer_blocks import TemporalAttention
from lidarverse_kernels import devices


def test_far_frames_are_as_far_apart_as_near_ones():
    def between(first):
        angles = np.float64(rotary_angles(DiTConfig(), jnp.array([first, first + 7]), 1, 2))
        return np.exp(1j * (angles[1] - angles[0]))

    for first in 1020, 36_000 * 24, 2**31 - 8:
        np.testing.assert_allclose(between(first), between(0), atol=2e-4)


def test_a_sink_that_is_moved_is_the_sink_made_there(mini):
    dit, shape = mini.config.dit, mini.config.latent_shape
    weights = streaming_dit.prepare(dit, mini.networks["dit"], np.float32([0]), 0)
    x = np.random.default_rng(0).standard_normal((1, 4, *shape), np.float32)
    conditions, valid = Conditions(x, x, np.zeros((1, 4), bool), np.zeros(1, int)), np.arange(4) < 1

    @jax.jit
    def committed(position):
        memory = streaming_dit.empty_memory(dit, 5, shape, sink_follows=True)
        level, positions = jnp.zeros((1, 4), int), position + jnp.arange(4)
        _, memory = streaming_dit.call(dit, weights, memory, x, level, conditions, positions, valid)
        return streaming_dit.keep(memory, jnp.arange(4), valid)

    moved = committed(0)
    for position in 17, 5000:
        moved = streaming_dit.place_sink(dit, moved, jnp.int32(position))
    for found, expected in zip(*(jax.tree.leaves(m.ring.entries) for m in (moved, committed(5000))), strict=True):
        np.testing.assert_allclose(found[:, :, 0], expected[:, :, 0], atol=3e-3)
    assert np.abs(moved.ring.entries[0][0][:, :, :1] - moved.sink_keys[0]).max() > 0.1


def test_float8_keeps_small_tokens_and_channels_beside_large_ones():
    random = np.random.default_rng(0)
    x = random.standard_normal((5, 256), np.float32) * np.float32([0, 1e-4, 1, 50, 1e5])[:, None]
    kernel = random.standard_normal((256, 64), np.float32) * np.logspace(-4, 2, 64, dtype=np.float32)
    found, scale = float8.project(x, float8.quantise(kernel.T)), np.outer(x.std(axis=1), kernel.std(axis=0)) * 16
    assert (found[0] == 0).all()
    error = ((found - x @ kernel)[1:] / scale[1:]).std(axis=1)
    assert ((error > 0.01) & (error < 0.05)).all()


def test_a_gelu_is_quantised_as_well_on_the_scale_of_its_input():
    x = np.random.default_rng(0).standard_normal((3, 512), np.float32) * np.float32([[0.01], [1], [30]])
    x[:, 0] = -20 * x.std(axis=1)  # an outlier that the GELU removes
    values, scale = float8.quantise(expected := gelu(x), bound=x)
    error = np.linalg.norm(values.astype(np.float32) * scale - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert (error < 0.04).all()


def test_a_stream_that_goes_scan_by_scan_equals_the_whole_clip(mini, street):
    config, tokenizer = mini.config, mini.networks["tokenizer"]
    range_m = range_images(street[:6]).reshape(2, 3, *street.sensor.shape)

    @jax.jit
    def there_and_back(encoder=None, decoder=None):
        latents, _ = codec.encode(config, tokenizer, range_m, None, Stream(encoder))
        return latents, codec.decode_pixels(config, tokenizer, latents, Stream(decoder))[0]

    for found, expected in zip(
        there_and_back(*codec.empty_streams(config, tokenizer, 2)), there_and_back(), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(("dtype", "most_m"), [("float16", 0.05), ("bfloat16", 0.4)])
def test_the_tokenizer_in_sixteen_bits_is_close_to_float32(released, dtype, most_m):
    model = lv.load(released)
    range_m = np.random.default_rng(0).uniform(3, 90, (1, 4, *model.config.sensor.shape)).astype(np.float32)

    def round_trip(config):
        tokenizer = model.networks["tokenizer"]
        encoder, decoder = codec.empty_streams(config, tokenizer, 1)
        latents, _ = codec.encode(config, tokenizer, range_m, 0.0, Stream(encoder))
        return codec.to_metres(config, codec.decode_pixels(config, tokenizer, latents, Stream(decoder))[0][..., 0])

    narrow = dataclasses.replace(model.config, tokenizer=dataclasses.replace(model.config.tokenizer, dtype=dtype))
    found, expected = (jax.jit(round_trip, static_argnums=0)(config) for config in (narrow, model.config))
    assert 0 < np.median(np.abs(found - expected)) < most_m


def test_a_gpus_form_of_temporal_attention_is_the_same(monkeypatch):
    random, layer = np.random.default_rng(0), TemporalAttention(4, "float32")
    x, past = (
        random.standard_normal((2, 4, 3, 8, 32), np.float32),
        random.standard_normal((2, 2, 9, 24, 32), np.float32),
    )
    given = x, tuple(past), random.random((4, 13)) < 0.7
    variables = jax.tree.map(lambda p: 0.2 * random.standard_normal(p.shape), layer.init(jax.random.key(0), *given))
    expected, _ = layer.apply(variables, *given)
    monkeypatch.setattr(devices, "platform", lambda: "gpu")
    np.testing.assert_allclose(layer.apply(variables, *given)[0], expected, atol=1e-5)
