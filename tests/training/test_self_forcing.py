"""Rollouts within a training step, against plainer ways of computing the same."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toy import CONFIG, random_networks, room

import lidarverse_jax as lv
from lidarverse_jax.models import codec, visibility
from lidarverse_jax.models.config import Sampler
from lidarverse_jax.models.dit import Conditions, DiT, clean_estimate
from lidarverse_jax.models.history import History
from lidarverse_jax.objectives import rollout
from lidarverse_jax.objectives.flow import LatentClips
from lidarverse_jax.objectives.self_forcing import SelfForcing, score_windows
from lidarverse_jax.objectives.teacher_forcing import TeacherForcing
from lidarverse_jax.training.examples import Episodes
from lidarverse_jax.training.step import as_batch

KEY, NETWORKS = jax.random.key(0), random_networks()


def made_up(frames, known=0):
    clean, x, layout, geometry = np.random.default_rng(1).standard_normal((4, 1, frames, *CONFIG.latent_shape), "f")
    told = Conditions(layout, geometry, np.arange(frames)[None] < known, np.zeros(1, np.int32))
    return rollout.Rollout(clean, x, np.float32(0.8), told)


@functools.partial(jax.jit, static_argnums=4)
def commit(history, clean, told, valid, unit):
    return history.commit(CONFIG.dit, NETWORKS["dit"], clean, told, valid, unit)


def test_four_commits_of_a_frame_equal_one_call_in_which_each_sees_its_own_window():
    made = made_up(13)
    one_by_one = at_once = History.empty(CONFIG.dit, 5, CONFIG.latent_shape)
    for frames, valid in zip(*rollout.blocks_of(13), strict=True):
        at_once = commit(at_once, made.latents[:, frames], made.conditions.frames(frames), valid, "frame")
        for frame in frames[valid, None]:
            one_by_one = commit(one_by_one, made.latents[:, frame], made.conditions.frames(frame), valid[:1], "block")
    np.testing.assert_allclose(at_once.entries, one_by_one.entries, atol=1e-5)
    # The first layer's keys depend on their own frame alone, and show which frames were kept.
    whole = commit(
        History.empty(CONFIG.dit, 13, CONFIG.latent_shape), made.latents, made.conditions, np.ones(13, bool), "block"
    )
    np.testing.assert_allclose(at_once.entries[0][0], whole.entries[0][0][:, :, [0, 9, 10, 11, 12]], atol=1e-5)


@pytest.mark.parametrize("unit", ["frame", "block"])
def test_teacher_forcing_equals_blocks_on_an_unlimited_history(unit):
    made, history = made_up(9), History.empty(CONFIG.dit, 9, CONFIG.latent_shape)
    sigma, clips = np.full((1, 9), 0.8, "f"), LatentClips(made.latents, made.conditions)
    packed = jax.jit(functools.partial(TeacherForcing(history=unit).estimate, CONFIG))
    expected, estimate = (
        packed(NETWORKS["dit"], made.last_input, sigma, clips, KEY),
        jax.jit(History.estimate, static_argnums=1),
    )
    for frames, valid in zip(*rollout.blocks_of(9), strict=True):
        told = made.conditions.frames(frames)
        found = estimate(history, CONFIG.dit, NETWORKS["dit"], made.last_input[:, frames], sigma[:, :4], told, valid)
        np.testing.assert_allclose(found[:, valid], expected[:, frames[valid]], atol=1e-4)
        history = commit(history, made.latents[:, frames], told, valid, unit)


def test_gradients_pass_within_a_segment_of_generated_blocks_and_no_further():
    @jax.jit
    def reach(made, block):
        def output(x):
            replayed = rollout.replay(
                CONFIG, NETWORKS["dit"], made._replace(last_input=x), segment_blocks=2, unit="frame"
            )
            return (replayed.sum((0, 2, 3, 4)) * (visibility.block_of(21) == block)).sum()

        return jnp.abs(jax.grad(output)(made.last_input)).sum((0, 2, 3, 4))

    for known, segments in (0, [[0, 1], [2, 3], [4, 5]]), (2, [[1, 2], [3, 4], [5]]), (5, [[2, 3], [4, 5]]):
        for segment in segments:
            for number, block in enumerate(segment):
                reached = set(visibility.block_of(21)[np.asarray(reach(made_up(21, known), block)) > 0].tolist())
                assert reached == set(segment[: number + 1])


def test_three_windows_serve_six_blocks():
    windows, window_of = score_windows(21, 13)
    assert [(own[0], own[-1] + 1) for own in windows.tolist()] == [(0, 13), (4, 17), (8, 21)]
    assert window_of.tolist() == [0] * 13 + [1] * 4 + [2] * 4
    assert score_windows(9, 13)[0].tolist() == [list(range(9))]


@pytest.mark.parametrize("guide_on", ["layout", "geometry", "text"])
def test_guidance_guides(guide_on):
    config = dataclasses.replace(CONFIG, dit=dataclasses.replace(CONFIG.dit, text_width=8))
    dit, made, sigma = random_networks(config)["dit"], made_up(9), np.full((1, 9), 0.7, "f")
    layouts = np.array([made.conditions.layout[:, :5], 2 * made.conditions.layout[:, 4:]])
    text = np.random.default_rng(0).standard_normal((1, 3, 8), "f")
    made = made._replace(conditions=made.conditions._replace(text=text), window_layouts=layouts)
    score = functools.partial(SelfForcing(score_frames=5, guide_on=guide_on).score, config)
    found = jax.jit(score, static_argnums=4)(dit, made.last_input, sigma, made, True)

    x, told = made.last_input[:, 4:], made.conditions.frames(np.arange(4, 9))._replace(layout=layouts[1])
    call = jax.jit(
        lambda told: clean_estimate(config.dit, x, sigma[:, 4:], DiT(config.dit).apply(dit, x, sigma[:, 4:], told))
    )
    given, blind = call(told), call(told._replace(**{guide_on: None if guide_on == "text" else 0 * layouts[1]}))
    assert np.abs(given - blind).mean() > 0.003
    np.testing.assert_allclose(found[:, 5:], (blind + 3 * (given - blind))[:, 1:], atol=1e-4)
    with pytest.raises(lv.InputError, match="examples have none"):
        SelfForcing(guide_on="text").score(config, dit, x, sigma, made_up(9), True)


def test_a_rollout_reads_its_own_voxels_leaves_at_its_exit_and_is_replayed():
    config = dataclasses.replace(CONFIG, sampler=Sampler(frames=5), encoder_frames=12)
    examples = Episodes(9, (2,), 1.0, (1.0, 1.0), (0.0, 1.0, 0.0))
    episode = as_batch(jax.jit(functools.partial(examples, config))(NETWORKS["tokenizer"], room(9), KEY, KEY))
    roll = jax.jit(lambda steps: rollout.roll_out(config, NETWORKS, episode, KEY, steps, "frame"))
    replay = jax.jit(functools.partial(rollout.replay, config, NETWORKS["dit"], segment_blocks=2, unit="frame"))
    for steps, sigma in (1, 1), (3, 5 / 6):
        made, _ = roll(steps)
        assert made.last_sigma == pytest.approx(sigma)
        np.testing.assert_array_equal(made.latents[:, :2], episode.observed[:, :2])
        np.testing.assert_allclose(replay(made), made.latents, atol=1e-4)

    @jax.jit
    def geometry_from(made, own):
        scans, world = jax.tree.map(lambda x: x[0], (episode.scans, episode.world))
        decoded_m = codec.decode(config, NETWORKS["tokenizer"], made.latents)[0][0]
        range_m = jnp.where(own & ~episode.known[0, :, None, None], decoded_m, scans.range_m)
        images_m = config.memory.rolling_geometry(world, scans._replace(range_m=range_m))
        return codec.encode(config, NETWORKS["tokenizer"], images_m[None], None)[0]

    np.testing.assert_allclose(made.conditions.geometry, geometry_from(made, True), atol=1e-3)
    assert np.abs(made.conditions.geometry - geometry_from(made, False))[:, 5:].max() > 0.02


def test_the_evidence_is_drawn_as_the_authors_draw_it():
    def draw(key, batch_key):
        episode = Episodes().episode(CONFIG, jax.tree.map(jnp.asarray, room(21)), key, batch_key)
        return episode.known.sum(), episode.use_layout, episode.use_geometry, episode.rolling

    keys = jax.random.split(KEY, 8000)
    known, layout, geometry, rolling = map(
        np.array, jax.jit(lambda keys: jax.lax.map(lambda k: draw(KEY, k), keys))(keys)
    )
    assert set(known.tolist()) == {0, 1, 2, 4, 8, 10, 12, 16}
    shares = [x.mean() for x in (known == 0, layout, geometry, rolling, layout & rolling & (known == 0))]
    np.testing.assert_allclose(shares, [0.5, 0.5, 0.9, 0.45, 0.1125], atol=0.02)
