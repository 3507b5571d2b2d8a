"""What an example is told of the scans before it, and where batches come from."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from toy import CONFIG, room

from lidarverse_data.poses import from_euler
from lidarverse_jax.language.captions import embedded
from lidarverse_jax.language.motion import motion_prompt
from lidarverse_jax.rendering.layout import BoxSlots
from lidarverse_jax.rendering.shading import shade_of, shaded
from lidarverse_jax.streets import road, weather
from lidarverse_jax.training import batches
from lidarverse_jax.training.examples import Episodes
from lidarverse_jax.training.flaws import roughened
from lidarverse_jax.training.sources import frame_numbers
from lidarverse_jax.training.street_text import street_text

KEYS = jax.random.split(jax.random.key(0), 16)


def test_a_lead_is_the_geometry_of_a_lone_frame_and_the_frame_itself_never_is():
    config = dataclasses.replace(CONFIG, cache=dataclasses.replace(CONFIG.cache, min_observations=2))
    clip, lead = jax.device_put((room(1), room(4).scans))
    clip = clip._replace(
        scans=clip.scans._replace(range_m=0 * clip.scans.range_m + 8),
        lead=lead._replace(range_m=0 * lead.range_m + 20),
    )
    examples = Episodes(
        1, known_share=0, geometry_shares=(0, 0.5, 0.5), source_share=0.5, lead_share=1.0, per_clip=True
    )

    @jax.jit
    def geometry(key):
        made = examples.episode(config, clip, key, key)
        rolled_m = config.memory.rolling_geometry(made.world, made.scans)
        return made.rolling, jax.numpy.where(made.rolling, rolled_m, made.frozen_m)

    rolling, images_m = map(np.array, zip(*map(geometry, KEYS), strict=True))
    assert 0 < rolling.mean() < 1
    assert ((images_m > 0).mean(axis=(1, 2, 3)) > 0.9).all()
    assert np.abs(images_m[images_m > 0] - 20).max() < 1


def test_a_streets_lead_ends_within_a_block_of_its_clip_or_lies_around_it():
    before, amid = (jax.vmap(lambda key, s=share: frame_numbers(5, 4, s, key))(KEYS) for share in (0, 1))
    assert (np.diff(before) > 0).all()
    assert set(before[:, 3].tolist()) == {-1, -2, -3, -4}
    assert before.min() >= -20
    assert (amid[:, 4:] == np.arange(5)).all()
    assert ((amid[:, 0] < 0) & (amid[:, 3] > 0)).any()


def test_rough_scans_keep_their_gaps_and_intensity():
    range_m = shaded(np.float32(np.random.default_rng(0).choice([0, 10], (2, 12, 40))), 77)
    rough_m = np.array(jax.jit(jax.vmap(lambda key: roughened(range_m, 0.5, key)))(KEYS))
    assert (shade_of(rough_m) == 77 * (range_m > 0)).all()
    error_m = np.abs(rough_m - range_m).max(axis=(1, 2, 3))
    assert 0.2 < np.mean(error_m == 0) < 0.8
    assert 0.1 < error_m.max() < 0.8


@pytest.mark.parametrize("share", [0, 0.3, 0.9])
def test_streets_take_their_share_of_the_batches_and_resume_anywhere(share):
    made = batches.made(lambda tokenizer, clips, key, number: clips, None, itertools.count, None, share)
    whole = list(itertools.islice(made(0), 100))
    assert [clips for clips in whole if clips is not None] == list(range(round(100 * (1 - share))))
    assert all(list(itertools.islice(made(first), 5)) == whole[first : first + 5] for first in range(95))


@pytest.mark.parametrize("slots", [2, 6])
def test_the_moving_boxes_are_the_last_to_be_left_out(slots):
    valid, moving = np.array([[[1, 0, 1, 1]], [[0, 1, 0, 1]]], bool)
    kept = BoxSlots(np.zeros((1, 4, 4, 4)), np.ones((1, 4, 3)), np.arange(4)[None], moving, valid).foremost(slots)
    assert kept.valid.shape == (1, slots)
    assert kept.track[kept.valid].tolist() == [3, 0, 2][:slots]


def test_a_streets_text_is_that_of_the_same_words_from_a_user(mini, text_encoder):
    street = weather.in_weather(road.new_street(KEYS[0]), 1)
    poses = from_euler(np.outer(range(5), [0.8, -0.1, 0]), -0.02 * np.arange(5))
    prompt = embedded(mini.config, motion_prompt(poses))
    texts = np.array(jax.jit(jax.vmap(lambda key: street_text(mini.config, street, np.float32(poses), key)))(KEYS))
    told = texts[:, 4].any(axis=-1)
    assert 0 < told.mean() < 1
    assert (texts[told, 4:11] == prompt[:7]).all()
    assert {own.tobytes() for own in texts[:, 0]} <= {
        embedded(mini.config, x)[0].tobytes() for x in weather.WEATHER["rain"]
    }
