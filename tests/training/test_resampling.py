"""What reaches a later frame when the model makes its own geometry."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from toy import CONFIG, random_networks, room

import lidarverse_jax as lv
from lidarverse_jax.models.config import Sampler
from lidarverse_jax.objectives.resampling import Resampling
from lidarverse_jax.training.examples import ConditionedClips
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
