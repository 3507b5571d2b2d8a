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
from lidarverse_jax.models.config import Sampler
from lidarverse_jax.models.dit import Conditions, DiT, rotary_angles
from lidarverse_jax.models.dit_blocks import Block, Context
from lidarverse_jax.models.tokenizer import Stream
from lidarverse_jax.rendering.points import finish
from lidarverse_jax.simulation import samplers

encode, decode = (jax.jit(function, static_argnums=0) for function in (codec.encode, codec.decode))


def fixed_noise(key, shape):
    """The same for every frame and key, so that two loops that draw in different orders agree."""
    return jnp.broadcast_to(jnp.sin(jnp.arange(np.prod(shape[-3:])) ** 2.0).reshape(shape[-3:]), shape)


def corridor(sensor, frames):
    images = [ground_and_wall(sensor, wall_x_m=30.7 - 0.37 * frame) for frame in range(frames)]
    scans = [lv.Scan.from_range_image(sensor, image, measured=True) for image in images]
    return lv.Drive(tuple(range(frames)), scans.__getitem__, poses_ahead(frames, 0.37), sensor=sensor), np.array(images)


@functools.partial(jax.jit, static_argnums=0)
def plain_call(config, variables, x, sigma, conditions, positions, past):
    """The DiT's own layers, attending to all the past keys and values joined to theirs."""
    apply = functools.partial(DiT(config).apply, variables)
    timing, tokens = apply(sigma, conditions.sensor, method="timing"), apply(x, conditions, method="to_tokens")
    context, present = Context(timing, rotary_angles(config, positions, *x.shape[2:4]), None), []
    for layer in range(config.depth):

        def attend(q, *kv, layer=layer):
            k, v = (jnp.concatenate([*(p[layer][i] for p in past), kv[i]], axis=2) for i in (0, 1))
            logits = jnp.einsum("bhtnd,bhsmd->bhtnsm", q, k) / q.shape[-1] ** 0.5
            return jnp.einsum("bhtnsm,bhsmd->bhtnd", jax.nn.softmax(logits, axis=(-2, -1)), v), kv

        params = jax.tree.map(lambda stack, layer=layer: stack[layer], variables["params"]["blocks"])
        block = Block(config.heads, config.mlp_ratio, config.modulation_rank, attend)
        tokens, kv = block.apply({"params": params}, tokens, context)
        present.append(kv)
    modulation = apply(timing, method=lambda network, timing: network.head_modulation(timing))
    return apply(tokens, modulation, x, conditions, method="to_latents"), present


def plain_forecast(model, observed_m, frames):
    """Calls of their true lengths, a growing list of keys and values, and no masks."""
    config, tokenizer, count = model.config, model.networks["tokenizer"], len(observed_m)
    dit = functools.partial(plain_call, config.dit, model.networks["dit"])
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

    past, made = [], []
    for block in blocks:
        known = (block < count)[None]
        geometry, encoder = encode(config, tokenizer, render(cache, poses[block])[None], noise, Stream(encoder))
        conditions = Conditions(0 * geometry, geometry, known, np.zeros(1, np.int32))
        x = jnp.broadcast_to(noise, geometry.shape)
        for sigma, lower in (1, 5 / 6), (5 / 6, 0), (0, None):
            for i in np.flatnonzero(known):
                x = x.at[:, i].set(known_latents[block[i]])
            velocity, present = dit(x, np.float32(sigma) * ~known, conditions, block, past)
            if lower is not None:
                x = (1 - lower) * (x - sigma * velocity) + lower * noise
        past = [*past[:1], present]  # five frames: the first, and the newest block
        range_m, decoder = decode(config, tokenizer, x, Stream(decoder))
        if (new := ~known[0]).any():
            cache = insert(cache, poses[block[new]], range_m[0, new])
            made.append(np.where((range_m > 3) & (range_m < 99.5), range_m, 0)[0, new])
    return np.concatenate(made)


def test_forecast_equals_the_plain_loop(released, monkeypatch):
    monkeypatch.setattr(jax.random, "normal", fixed_noise)
    model = lv.load(released).with_options(precision="float32")
    sensor = dataclasses.replace(model.config.sensor, name="fixed noise")  # so no other test shares a compiled step
    model = dataclasses.replace(
        model, config=dataclasses.replace(model.config.with_precision("float32"), sensor=sensor)
    )
    drive, true_m = corridor(model.config.sensor, 17)
    found = range_images(lv.forecast(model, drive, observed=range(6), frames=range(6, 17), fuse=False))
    expected = plain_forecast(model, true_m[:6], 17)
    assert (expected > 0).mean() > 0.1
    assert max((np.abs(found - expected) > 0.05).mean(axis=(1, 2)).tolist()) < 1e-3


def test_the_teacher_makes_one_clip_in_which_early_frames_see_late_ones(released):
    teacher = lv.load(released / "lidarverse-bidir-pai").with_options(steps=3)
    drive, _ = corridor(teacher.config.sensor, 8)
    turned = drive.poses[2:6].copy()
    turned[-1, 1, 3] = 5
    straight, other = (
        range_images(lv.forecast(teacher, drive, observed=2, frames="2:6", poses=p, fuse=False)) for p in (None, turned)
    )
    assert straight.shape == (4, 24, 80)
    assert np.abs(straight[0] - other[0]).max() > 0
    with pytest.raises(lv.InputError, match="at most 6 frames"):
        lv.forecast(teacher, drive, observed=2, frames="2:7")


def test_the_four_step_ladder():
    np.testing.assert_allclose(samplers.ladder(Sampler(4)), [1, 15 / 16, 5 / 6, 5 / 8, 0])


def test_a_distilled_model_stops_early_on_its_own_ladder(released):
    np.testing.assert_allclose(samplers.ladder(Sampler(2, ladder_steps=4)), [1, 15 / 16, 0])
    np.testing.assert_allclose(samplers.ladder(Sampler(2)), [1, 5 / 6, 0])
    np.testing.assert_array_equal(samplers.ladder(Sampler(8, ladder_steps=4)), samplers.ladder(Sampler(8)))
    student = lv.load(released).config.sampler
    assert student.ladder_steps == student.steps


@pytest.mark.parametrize("eta", [0.0, 1.0])
def test_sampling_with_the_exact_denoiser_of_a_gaussian_gives_that_gaussian(eta):
    def denoise(x, level, calls):
        s = jnp.asarray(samplers.ladder(sampler))[level][..., None, None, None]
        return 2 + (1 - s) * 0.25 / ((1 - s) ** 2 * 0.25 + s**2) * (x - 2 * (1 - s)), calls + 1

    sampler, known = Sampler(400, shift=1.0, eta=eta), jnp.array([[True, False]])
    drawn, calls = samplers.sample(sampler, denoise, 0, jnp.full((1, 2, 20, 20, 20), 7.0), known, jax.random.key(0))
    assert calls == 400
    assert (drawn[:, 0] == 7).all()
    assert abs(drawn[:, 1].mean() - 2) < 0.03
    # Fresh noise at every step keeps only the posterior's mean, which halves the variance however fine the ladder.
    assert abs(drawn[:, 1].std() - 0.5 * (0.5**0.5 if eta else 1)) < 0.02
