"""Text, ego state, context noise, intensity and sensors: silent until trained, and never silently ignored."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
import safetensors.numpy

import lidarverse_jax as lv
from helpers import poses_ahead, scan_bytes
from lidarverse_jax import sharding
from lidarverse_jax.language.captions import embedded
from lidarverse_jax.models import cells, codec, streaming_dit
from lidarverse_jax.models.config import Sampler, TextConfig
from lidarverse_jax.models.dit import Conditions, DiT
from lidarverse_jax.models.ego import EGO_FEATURES
from lidarverse_jax.simulation.samplers import sample
from lidarverse_jax.training import sensors, starting
from lidarverse_jax.weights import package


def inputs(config, frames=2):
    random = np.random.default_rng(0)
    x, layout, geometry = random.standard_normal((3, 1, frames, *config.latent_shape), np.float32)
    text, ego = (
        random.standard_normal(s, np.float32) for s in ((1, 3, config.dit.text_width), (1, frames, EGO_FEATURES))
    )
    return x, Conditions(layout, geometry, np.zeros((1, frames), bool), np.full(1, config.sensor_id), text, ego)


def test_controls_that_are_added_to_trained_weights_change_nothing(shipped, street):
    full = shipped.config
    plain = dataclasses.replace(
        full.grids[0],
        text=None,
        tokenizer=dataclasses.replace(full.tokenizer, intensity=False),
        dit=dataclasses.replace(full.dit, text_width=0, ego_state=False, sensors=1),
    )
    tensors = package.tensors_of(shipped.networks)
    table = tensors["dit/params/sensor_embedding"].read()[:1]
    tensors = starting.fitting(
        plain, tensors | {"dit/params/sensor_embedding": package.Tensor(table.shape, lambda: table)}, ""
    )
    x, told = inputs(full)
    image = codec.image_of(full, street.scan(0), street.sensor)[None, None]

    def outputs(config, told):
        networks = starting.first_networks(
            config, starting.fitting(config, tensors, ""), jax.random.key(0), sharding.data_mesh(1)
        )
        latents = jax.jit(codec.encode, static_argnums=0)(config, networks["tokenizer"], image, None)[0]
        return latents, jax.jit(DiT(config.dit).apply)(networks["dit"], x, np.full((1, 2), 0.5), told)

    for before, after in zip(outputs(plain, told._replace(text=None, ego=None)), outputs(full, told), strict=True):
        np.testing.assert_allclose(after, before, atol=1e-5)


def test_a_rollout_reads_text_ego_state_and_sensor_as_training_does(mini):
    config = mini.config
    (x, told), dit, valid = inputs(config), config.dit, np.ones(2, bool)
    weights = streaming_dit.prepare(dit, mini.networks["dit"], np.float32([0.7, 0.1]), config.sensor_id, text=True)
    call = jax.jit(
        lambda told: streaming_dit.call(dit, weights, None, x, np.array([[1, 0]]), told, np.arange(2), valid)[0]
    )
    expected = jax.jit(DiT(dit).apply)(mini.networks["dit"], x, np.float32([[0.1, 0.7]]), told)
    np.testing.assert_allclose(call(told), expected, atol=2e-4)
    for name in "text", "ego":
        assert np.abs(call(told._replace(**{name: 0 * getattr(told, name)})) - expected).max() > 0.01


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda model: lv.generate(model, frames=1, text="rain"), "not trained on text"),
        (lambda model: lv.generate(model, frames=1, prompt="a car, rain"), "not trained on text"),
        (lambda model: model.with_options(text_guidance=2), "not trained on text"),
        (lambda model: model.with_options(context_noise=0.1), "trained on 0 to 0"),
    ],
)
def test_the_authors_weights_refuse_what_they_were_not_trained_on(released, ask, message):
    with pytest.raises(lv.InputError, match=message):
        ask(lv.load(released))


def test_precomputed_embeddings_plug_in(mini, tmp_path):
    words = np.random.default_rng(0).standard_normal((3, mini.config.dit.text_width), np.float32)
    safetensors.numpy.save_file({"wet, and dark": words}, tmp_path / "captions.safetensors")
    config = dataclasses.replace(mini.config, text=TextConfig(str(tmp_path / "captions.safetensors"), tokens=4))
    np.testing.assert_array_equal(embedded(config, "wet, and dark"), [*words, 0 * words[0]])
    for text, message in ("dry", "'dry'"), (words[:, :5], "rows of 384"), (np.tile(words, (2, 1)), "at most 4"):
        with pytest.raises(lv.InputError, match=message):
            embedded(config, text)


def test_streams_give_text_to_those_that_have_it(mini):
    words = np.random.default_rng(0).standard_normal((3, mini.config.dit.text_width), np.float32)
    scheduler, (_, state) = lv.Simulator(mini).scheduler, lv.Simulator(mini).reset(0)
    blocks = [next(scheduler.blocks(state, lv.Controls(poses_ahead(1), text=text)))[1] for text in (words, None)]
    assert [block.text.any() for block in scheduler.alike([*blocks, None])] == [True, False, False]


def test_held_cells_end_as_given_and_noise_is_reinjected_only_where_there_is_detail():
    observed, left = np.ones((1, 1, 2, 4, 3), np.float32), (np.arange(4) < 2).reshape(1, 1, 1, 4, 1)

    def run(**more):
        walk = Sampler(steps=3, reinjection=0.1), lambda x, level, _: (x / 2, None), None
        return np.asarray(sample(*walk, observed, np.zeros((1, 1), bool), jax.random.key(0), **more)[0])

    plain, held, sharpened = run(), run(held=left), run(detailed=lambda clean: left)
    np.testing.assert_array_equal(held, np.where(left, observed, plain))
    assert ((np.abs(sharpened - plain) > 1e-6) == left).all()


def test_detail_is_found_across_the_seam_and_not_at_dropped_rays(mini):
    range_m = np.full((1, 1, 32, 256), 20, np.float32)
    range_m[..., :4, :4:2], range_m[..., 16:20, 64:68:2] = 10, 0
    assert np.argwhere(cells.detailed(mini.config, range_m)[0, 0, ..., 0]).tolist() == [[0, 0]]
    assert np.argwhere(cells.around(mini.config, range_m == 10)[0, 0, 1, :, 0]).ravel().tolist() == [0, 1, 63]


@pytest.mark.slow
def test_sampler_options_change_the_scans(mini, street):
    def made(**options):
        return lv.forecast(mini.with_options(**options), street, observed=1, frames="1:5", fuse=False)

    plain, noisy = made(context_noise=0.0), made(context_noise=0.1, reinjection=0.1)
    assert scan_bytes(plain) != scan_bytes(noisy)
    errors_m = [
        np.median(np.abs(own.scan(4).range_image(street.sensor) - street.scan(4).range_image(street.sensor)))
        for own in (plain, noisy)
    ]
    assert max(errors_m) < 0.3


@pytest.mark.parametrize(
    ("name", "grid"), [("nuscenes_hdl32e", "mini32"), ("kitti_hdl64e", "mini64"), ("pai_pandar128", "mini128")]
)
def test_a_sensor_gets_the_grid_that_is_most_like_it(shipped, name, grid):
    config = lv.Simulator(shipped, sensor=name).config
    assert (config.sensor.name, config.sensor_id) == (grid, ["mini64", "mini32", "mini128"].index(grid))


def test_sensors_take_their_turns_from_any_step():
    batches = sensors.in_turns({0: itertools.count, 2: itertools.count}, (0, 2, 0))
    whole = list(itertools.islice(batches(0), 12))
    assert whole[:4] == [{0: 0}, {2: 0}, {0: 1}, {0: 2}]
    assert all(list(itertools.islice(batches(first), 4)) == whole[first : first + 4] for first in range(8))


@pytest.mark.slow
def test_intensity_is_forecast_ray_by_ray_on_the_drives_own_scale(mini):
    def in_bytes(scan, _):
        return dataclasses.replace(scan, intensity=255 * scan.intensity)

    def images(seed):
        log = lv.procedural_drive(seed, 20, "mini32", natural=False).with_scans(in_bytes, intensity_scale=255)
        scans = lv.forecast(mini, log, observed=5, frames="5:9", fuse=False).scan(8), log.scan(8)
        return [np.pad(s.intensity, (0, 1), constant_values=np.nan)[s.winners(log.sensor)[1]] for s in scans]

    made, true = np.stack([images(seed) for seed in range(8)], axis=1)
    assert np.nanmean(made) == pytest.approx(np.nanmean(true), rel=0.2)
    assert np.nanmean(np.abs(made - true)) < 0.75 * np.nanmean(np.abs(np.nanmedian(true) - true))
