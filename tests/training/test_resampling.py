"""What reaches a later frame when the model makes its own geometry."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from toy import CONFIG, random_networks, room

import lidarverse_jax as lv
from lidarverse_jax.models.config import Sampler
from lidarverse_jax.models.ego import ego_state
from lidarverse_jax.objectives.resampling import Resampling
from lidarverse_jax.training.examples import ConditionedClips
from lidarverse_jax.training.sources import frame_numbers
from lidarverse_jax.training.step import as_batch

STILL = dataclasses.replace(CONFIG, tokenizer=dataclasses.replace(CONFIG.tokenizer, temporal_depths=(0, 0, 0)))
KEY, NETWORKS = jax.random.key(0), random_networks(STILL)


def example(**settings):
    examples = ConditionedClips(5, (1,), 0.0, geometry_shares=(0, 1.0, 0), pixels=True, live=True, **settings)
    return jax.jit(lambda clip: as_batch(examples(STILL, NETWORKS["tokenizer"], clip, KEY, KEY)))(room(5))


def test_later_frames_see_the_models_estimate_or_the_observed_scan_and_never_the_truth():
    objective, clips = Resampling(Sampler(visibility="bidirectional")), example(spacing=3)
    made = jax.jit(lambda clips: objective.validate(STILL, NETWORKS, clips, KEY).made_m)
    first, live = np.arange(5) == 0, clips.live

    def changed(base, **changes):
        return (np.abs(made(base._replace(**changes)) - made(base)) > 0.01).any(axis=(1, 2)).tolist()

    other_layout = clips.conditions._replace(layout=clips.conditions.layout + first[:, None, None, None])
    other_scans = live.scans._replace(range_m=live.scans.range_m / 2)
    assert changed(clips, conditions=other_layout)[:2] == [True, True]
    assert not any(changed(clips, clean=clips.clean + 1, live=live._replace(scans=other_scans)))
    unrolled = clips._replace(live=live._replace(rolling=np.array([False])))
    assert changed(unrolled, conditions=other_layout) == first.tolist()
    observed = clips._replace(live=live._replace(scans=live.scans._replace(valid=first[None])))
    assert changed(observed, conditions=other_layout) == first.tolist()
    assert changed(observed, live=live._replace(scans=other_scans._replace(valid=first[None])))[:2] == [False, True]


@pytest.mark.slow
def test_a_causal_models_loss_falls():
    objective, clips, optimizer = Resampling(error_in="clean"), example(), optax.adam(3e-3)

    @jax.jit
    def step(params, state):
        def loss(params):
            return objective.loss(STILL, NETWORKS | {"dit": {"params": params}}, clips, KEY)[0]

        value, gradient = jax.value_and_grad(loss)(params)
        changes, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, changes), state, value

    params, state, first = step(NETWORKS["dit"]["params"], optimizer.init(NETWORKS["dit"]["params"]))
    for _ in range(30):
        params, state, last = step(params, state)
    assert last < 0.7 * first


def test_a_tokenizer_that_sees_earlier_scans_is_refused():
    with pytest.raises(lv.InputError, match="each scan alone"):
        Resampling()(CONFIG, optax.sgd(1))


def test_single_scans_lead_up_to_a_clip_through_the_cache_alone():
    examples = ConditionedClips(
        7, (3,), 1.0, geometry_shares=(0, 1.0, 0), pixels=True, live=True, spacing=7, consecutive=5, ego_dropout=0
    )
    config = dataclasses.replace(STILL, dit=dataclasses.replace(STILL.dit, ego_state=True))
    numbers = frame_numbers(7, 0, 0.0, KEY, examples.spacing, examples.consecutive)
    assert np.diff(numbers)[2:].tolist() == [1] * 4
    assert np.diff(numbers).max() > 1
    networks, clip = random_networks(config), room(7)
    clip.scans.sweeps.world_from_start[:, 0, 3] = 0.3 * numbers
    clips = jax.jit(lambda clip: as_batch(examples(config, networks["tokenizer"], clip, KEY, KEY)))(clip)
    assert clips.conditions.known[0].tolist() == [False, False, True, False, False, False, False]
    steady = ego_state(config.sensor, room(5).scans.sweeps.world_from_start)
    np.testing.assert_allclose(clips.conditions.ego[0], np.pad(steady, ((2, 0), (0, 0))), atol=1e-4)

    made = jax.jit(lambda clips: Resampling().validate(config, networks, clips, KEY).made_m)
    unseen = clips.live._replace(scans=clips.live.scans._replace(valid=np.zeros((1, 7), bool)))
    first = clips.conditions._replace(layout=clips.conditions.layout + (np.arange(7) == 0)[:, None, None, None])

    def changed(live):
        base = clips._replace(live=live)
        return (np.abs(made(base._replace(conditions=first)) - made(base)) > 0.01).any(axis=(1, 2)).tolist()

    assert changed(unseen) == [True, True, False, True, True, True, True]
    assert changed(unseen._replace(rolling=np.array([False]))) == [True] + [False] * 6
