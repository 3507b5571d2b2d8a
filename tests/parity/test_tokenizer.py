import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

import parity_files as files
from lidarverse_data.sensor import Sensor, load_sensor
from lidarverse_jax.models import codec
from lidarverse_jax.models.config import RELEASED_CONVENTIONS, ModelConfig
from lidarverse_jax.models.initial import initial_networks, network_shapes
from lidarverse_jax.models.tokenizer import Stream, Tokenizer, TokenizerConfig
from lidarverse_jax.objectives.reconstruction import Reconstruction
from lidarverse_jax.weights import package
from lidarverse_jax.weights.key_mapping import map_tokenizer
from parity_files import channels_last

IO = files.vectors("tokenizer")
ENCODER, DECODER = 3e-4, 1e-3


@pytest.fixture(scope="module")
def model():
    description = files.description("tokenizer")
    theirs = files.weights("tokenizer") | {name: IO[name] for name in ("latent_mean", "latent_std")}
    tokenizer, tensors = map_tokenizer(files.lazy(theirs), description)
    sensor = Sensor.from_rays(IO["ray_directions"], **{key: description[key] for key in ("min_range_m", "max_range_m")})
    config = ModelConfig(sensor, tokenizer, None, RELEASED_CONVENTIONS)
    package.check_fit(network_shapes(config), tensors, "the vectors")
    return config, package.assemble(tensors)["tokenizer"]


def pixels(prefix=""):
    return np.stack([IO[prefix + "x"][:, 0], IO[prefix + "mask"][:, 0]], axis=-1).astype(np.float32)


def run(model, method, *inputs, **options):
    return jax.jit(functools.partial(Tokenizer(model[0].tokenizer).apply, method=method, **options))(model[1], *inputs)


def close(found, expected, limit):
    np.testing.assert_allclose(found, expected, atol=limit, rtol=0)


def mostly_close(found, expected, limit):
    """A few logits lie so near zero that their pixels may flip."""
    assert (np.abs(found - expected) > limit).mean() <= 1e-3


def test_normalisation(model):
    close(codec.to_pixels(model[0], IO["range_m"]), pixels(), 1e-6)


def test_encoder(model):
    (posterior, _), state = run(model, "encode", pixels(), capture_intermediates=True)
    seen, last = state["intermediates"], model[0].tokenizer.spatial_depths[2] - 1
    close(seen["embed"]["__call__"][0][:, -1:], IO["enc_embed_last"], ENCODER)
    layers = {
        "enc_s0_attn0_last": "spatial0_0",
        "enc_s0_block0_last": "spatial0_0_mlp",
        "enc_merge0_last": "merge0",
        "enc_s1_spatial0": "spatial1_0_mlp",
        "enc_s1_temporal0": "temporal1_0_mlp",
        "enc_merge1_last": "merge1",
        "enc_s2_spatial0_last": "spatial2_0_mlp",
        "enc_s2_out_last": f"temporal2_{last}_mlp",
    }
    for name, layer in layers.items():
        close(seen["encoder"][layer]["__call__"][0][:, -IO[name].shape[1] :], IO[name], ENCODER)
    close(posterior.mean, channels_last(IO["mean"]), ENCODER)
    close(posterior.log_variance, channels_last(IO["logvar"]), ENCODER)
    close(posterior.sample(channels_last(IO["eps"])), channels_last(IO["z"]), ENCODER)


def test_decoder(model):
    (decoded, _), state = run(model, "decode", channels_last(IO["z"]), capture_intermediates=True)
    seen = state["intermediates"]
    close(seen["stem"]["__call__"][0][:, -1:], IO["dec_stem_last"], DECODER)
    for stage, depth in enumerate(model[0].tokenizer.spatial_depths):
        found = seen["decoder"][f"spatial{stage}_{depth - 1}_mlp"]["__call__"][0]
        close(found[:, -1:], IO[f"dec_s{stage}_out_last"], DECODER)
    close(decoded[..., 0], IO["recon"][:, 0], DECODER)
    close(decoded[..., 1], IO["logits"][:, 0], DECODER)


def test_losses_and_gradients(model):
    config, variables = model

    def loss(params):
        terms = Reconstruction().terms(config, variables | {"params": params}, IO["range_m"], channels_last(IO["eps"]))
        return sum(terms.values()), terms

    (total, terms), grads = jax.jit(jax.value_and_grad(loss, has_aux=True))(variables["params"])
    for name, value in (terms | {"total": total}).items():
        np.testing.assert_allclose(value, IO[f"loss_{name}"], rtol=1e-5)
    np.testing.assert_allclose(optax.tree.norm(grads), IO["grad_norm"], rtol=2e-3)
    embed = IO["grad_patch_embed"].transpose(2, 3, 1, 0).reshape(grads["embed"]["kernel"].shape)
    temperature = IO["grad_enc_s1_block1_logit_scale"].ravel()
    for found, expected in (
        (grads["embed"]["kernel"], embed),
        (grads["encoder"]["spatial1_1"]["log_temperature"], temperature),
    ):
        assert np.linalg.norm(found - expected) <= 2e-3 * np.linalg.norm(expected)


def test_world_model_path(model):
    config, variables = model
    latents, _ = jax.jit(codec.encode, static_argnums=0)(config, variables, IO["range_m"], channels_last(IO["eps"]))
    close(latents, channels_last(IO["wm_latent"]), ENCODER)
    range_m, _ = jax.jit(codec.decode, static_argnums=0)(config, variables, channels_last(IO["wm_latent"]))
    x = IO["wm_decoded"][:, 0]
    metres_per_unit = (config.sensor.max_range_m - config.sensor.min_range_m) / 2
    mostly_close(range_m, np.where(x > -1 + 1e-5, codec.to_metres(config, x), 0), DECODER * metres_per_unit)


@pytest.mark.parametrize("padded", [False, True])
def test_streaming(model, padded):
    kept, chunks = int(IO["stream_cache_frames"]), IO["stream_chunks"]
    config = dataclasses.replace(model[0], encoder_frames=kept, decoder_frames=kept)
    encoder, decoder = codec.empty_streams(config, model[1], 1)
    for start, count in zip(np.cumsum(chunks) - chunks, chunks, strict=True):
        valid = np.arange(chunks.max() + 1 if padded else count) < count
        frames, real = np.where(valid, start + np.arange(len(valid)), 0), slice(start, start + count)
        posterior, encoder = run(model, "encode", pixels()[:, frames], stream=Stream(encoder, valid))
        decoded, decoder = run(model, "decode", channels_last(IO["z"])[:, frames], stream=Stream(decoder, valid))
        close(posterior.mean[:, :count], channels_last(IO["stream_mean"])[:, real], ENCODER)
        close(decoded[:, :count, ..., 0], IO["stream_recon"][:, 0, real], DECODER)


def test_windowed_reconstruction(model):
    found = jax.jit(codec.reconstruct, static_argnums=(0, 3))(*model, IO["range_m"][0], int(IO["windowed_frames"]))
    found = np.multiply(*found)
    mostly_close(found, IO["windowed_range_m"], 0.05)


def test_grid_narrower_than_the_window(model):
    posterior, _ = run(model, "encode", pixels("narrow_"))
    decoded, _ = run(model, "decode", channels_last(IO["narrow_mean"]))
    close(posterior.mean, channels_last(IO["narrow_mean"]), ENCODER)
    close(decoded, np.stack([IO["narrow_recon"][:, 0], IO["narrow_logits"][:, 0]], axis=-1), DECODER)


def test_released_size():
    statistics = files.lazy({"latent_mean": np.zeros(64), "latent_std": np.ones(64)})
    tokenizer, tensors = map_tokenizer(files.full_size_keys("tokenizer") | statistics, {})
    assert tokenizer == TokenizerConfig()
    shapes = network_shapes(ModelConfig(load_sensor("pai_pandar128"), tokenizer, None))
    assert {name: tensor.shape for name, tensor in tensors.items()} == package.stored_shapes(shapes)
    assert package.parameter_count(shapes["tokenizer"]) == 64_500_768


def test_fresh_rotary_tables_are_the_specified_ones():
    config = ModelConfig(load_sensor("mini32"), dit=None)
    tables = jax.jit(lambda key: initial_networks(config, key)["tokenizer"]["tables"])(jax.random.key(0))
    assert tables["encoder"]["spatial0_0"]["column_frequency"][0].tolist() == [1, 2, 4, 9, 17, 36, 73, 150]
    assert tables["encoder"]["spatial0_0"]["row_frequency"][3].tolist() == [1, 2, 3, 4, 5, 8, 11, 16]
