"""The block step against a plain loop of the authors' procedure, on their packages in miniature."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lidarverse_jax as lv
from helpers import ground_and_wall, poses_ahead
from lidarverse_data.poses import Sweep
from lidarverse_jax.evaluation.scores import range_images
from lidarverse_jax.memory import voxel_cache
from lidarverse_jax.models import codec
from lidarverse_jax.models.config import RELEASED_CONVENTIONS, ModelConfig, Sampler
from lidarverse_jax.models.dit import Conditions, DiT
from lidarverse_jax.models.initial import network_shapes
from lidarverse_jax.models.tokenizer import Stream
from lidarverse_jax.rendering.points import finish
from lidarverse_jax.simulation import samplers, step
from lidarverse_jax.simulation.frames import frames_of, segments_in_reach, stack_boxes

encode, decode = (jax.jit(function, static_argnums=0) for function in (codec.encode, codec.decode))


def fixed_noise(key, shape):
    """The same for every frame and key, so that two loops that draw in different orders agree."""
    return jnp.broadcast_to(jnp.sin(jnp.arange(np.prod(shape[-3:])) ** 2.0).reshape(shape[-3:]), shape)


def in_float32(model, **sampler):
    c = model.config
    config = dataclasses.replace(
        c, dit=dataclasses.replace(c.dit, dtype="float32"), sampler=dataclasses.replace(c.sampler, **sampler)
    )
    return dataclasses.replace(model, config=config)


def corridor(sensor, frames):
    images = [ground_and_wall(sensor, wall_x_m=30.7 - 0.37 * frame) for frame in range(frames)]
    scans = [lv.Scan.from_range_image(sensor, image, measured=True) for image in images]
    return lv.Drive(tuple(range(frames)), scans.__getitem__, poses_ahead(frames, 0.37), sensor=sensor), np.array(images)


def plain_forecast(model, observed_m, frames):
    """Calls of their true lengths, a growing list of keys and values, and no masks."""
    config, tokenizer, count = model.config, model.networks["tokenizer"], len(observed_m)
    dit = jax.jit(functools.partial(DiT(config.dit).apply, model.networks["dit"]))
    blocks = [np.arange(1), *np.arange(1, frames).reshape(-1, 4)]
    poses = poses_ahead(frames, 0.37).astype(np.float32)
    noise = fixed_noise(None, (1, 1, *config.latent_shape))

    @jax.jit
    def insert(cache, poses, range_m):
        front = ((4 - len(poses), 0), (0, 0), (0, 0))
        sweeps, valid = Sweep(jnp.pad(poses, front, "edge")), jnp.arange(4) >= 4 - len(poses)
        return voxel_cache.update(cache, config.cache, config.sensor, sweeps, jnp.pad(range_m, front), valid)

    render = jax.jit(
        lambda c, poses: finish(voxel_cache.render(c, config.cache, config.sensor, Sweep(poses), clip_to_fan=False))
    )
    observer, decoder = codec.empty_streams(config, tokenizer, 1)
    encoder, cache, known_latents = observer, voxel_cache.VoxelCache.empty(config.cache, config.sensor, 2**14), []
    for image in observed_m:
        latents, observer = encode(config, tokenizer, image[None, None], noise, Stream(observer))
        known_latents.append(latents[:, 0])
    for block in blocks:
        if len(seen := block[block < count]):
            cache = insert(cache, poses[seen], observed_m[seen])

    past, made = None, []
    for block in blocks:
        known = (block < count)[None]
        geometry, encoder = encode(config, tokenizer, render(cache, poses[block])[None], noise, Stream(encoder))
        conditions = Conditions(0 * geometry, geometry, known, np.zeros(1, np.int32))
        visible = jnp.ones((1, len(block) + (0 if past is None else past[0].shape[2])), bool)
        x = jnp.broadcast_to(noise, geometry.shape)
        for sigma, lower in (1, 5 / 6), (5 / 6, 0), (0, None):
            for i in np.flatnonzero(known):
                x = x.at[:, i].set(known_latents[block[i]])
            velocity, present = dit(x, np.float32(sigma) * ~known, conditions, block, visible, past)
            if lower is not None:
                x = (1 - lower) * (x - sigma * velocity) + lower * noise
        past = present if past is None else [jnp.concatenate(pair, axis=2) for pair in zip(past, present, strict=True)]
        past = tuple(jnp.concatenate([held[:, :, :1], held[:, :, 1:][:, :, -4:]], axis=2) for held in past)
        range_m, decoder = decode(config, tokenizer, x, Stream(decoder))
        if (new := ~known[0]).any():
            cache = insert(cache, poses[block[new]], range_m[0, new])
            made.append(np.where((range_m > 3) & (range_m < 99.5), range_m, 0)[0, new])
    return np.concatenate(made)


def test_forecast_equals_the_plain_loop(released, monkeypatch):
    monkeypatch.setattr(jax.random, "normal", fixed_noise)
    model = in_float32(lv.load(released))
    drive, true_m = corridor(model.config.sensor, 17)
    found = range_images(lv.forecast(model, drive, observed=range(6), frames=range(6, 17)))
    expected = plain_forecast(model, true_m[:6], 17)
    assert (expected > 0).mean() > 0.1
    assert max((np.abs(found - expected) > 0.05).mean(axis=(1, 2)).tolist()) < 1e-3


def test_the_teacher_makes_one_clip_in_which_early_frames_see_late_ones(released):
    teacher = lv.load(released / "lidarverse-bidir-pai").with_sampler(steps=3)
    drive, _ = corridor(teacher.config.sensor, 8)
    turned = drive.poses[2:6].copy()
    turned[-1, 1, 3] = 5
    straight, other = (
        range_images(lv.forecast(teacher, drive, observed=2, frames="2:6", poses=p)) for p in (None, turned)
    )
    assert straight.shape == (4, 24, 80)
    assert np.abs(straight[0] - other[0]).max() > 0
    with pytest.raises(lv.InputError, match="at most 6 frames"):
        lv.forecast(teacher, drive, observed=2, frames="2:7")


def test_the_four_step_ladder():
    np.testing.assert_allclose(samplers.ladder(Sampler(4)), [1, 15 / 16, 5 / 6, 5 / 8, 0])


@pytest.mark.parametrize("eta", [0.0, 1.0])
def test_sampling_with_the_exact_denoiser_of_a_gaussian_gives_that_gaussian(eta):
    def denoise(x, sigma):
        s = sigma[..., None, None, None]
        return 2 + (1 - s) * 0.25 / ((1 - s) ** 2 * 0.25 + s**2) * (x - 2 * (1 - s))

    sampler, known = Sampler(400, shift=1.0, eta=eta), jnp.array([[True, False]])
    drawn = samplers.sample(sampler, denoise, jnp.full((1, 2, 20, 20, 20), 7.0), known, jax.random.key(0))
    assert (drawn[:, 0] == 7).all()
    assert abs(drawn[:, 1].mean() - 2) < 0.03
    # Fresh noise at every step keeps only the posterior's mean, which halves the variance however fine the ladder.
    assert abs(drawn[:, 1].std() - 0.5 * (0.5**0.5 if eta else 1)) < 0.02


def test_the_released_size_lowers_for_gpu_and_tpu_with_no_host_callback():
    config = ModelConfig(lv.load_sensor("pai_pandar128"), conventions=RELEASED_CONVENTIONS)
    networks = network_shapes(config)
    state = jax.eval_shape(
        lambda n: step.initial_state(config, n, jax.random.key(0), config.memory.empty(2**23)), networks
    )
    sweeps, yes = Sweep(*[poses_ahead(4).astype(np.float32)] * 2), np.bool_(True)
    frames, origin_m = frames_of(sweeps, None), np.zeros(3)
    boxes, lines = (
        stack_boxes(frames, origin_m, 100, 256),
        segments_in_reach(np.zeros((0, 2, 3)), frames, origin_m, 100, 4096),
    )
    block = step.Block(
        sweeps, boxes, lines, np.ones(4, bool), np.zeros(4, bool), jnp.zeros((4, 16, 128, 64)), yes, yes, yes
    )
    traced = jax.jit(step.step, static_argnums=0).trace(config, networks, state, block)
    assert traced.out_info[1].shape == (4, 128, 1024)
    assert traced.out_info[0].keys_values.entries[0].shape == (28, 1, 9, 1024, 16, 128)
    assert "callback" not in traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
