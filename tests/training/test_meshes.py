"""Every objective gives one device's loss and update on any mesh, and with any accumulation."""

import functools
import os

import jax
import numpy as np
import optax
import pytest
from toy import CONFIG, random_networks, room

from helpers import on_cpu_devices
from lidarverse_jax import sharding
from lidarverse_jax.models.config import Sampler
from lidarverse_jax.objectives.consistency import Consistency
from lidarverse_jax.objectives.flow import Flow
from lidarverse_jax.objectives.reconstruction import Reconstruction
from lidarverse_jax.objectives.self_forcing import SelfForcing
from lidarverse_jax.objectives.teacher_forcing import TeacherForcing
from lidarverse_jax.sharding import Layout
from lidarverse_jax.training.examples import ConditionedClips, Episodes, RangeClips
from lidarverse_jax.training.starting import first_networks
from lidarverse_jax.training.step import Learner

BATCH = 8
LATENTS = ConditionedClips(5, (1, 2), geometry_shares=(1.0, 0.0, 0.0), per_clip=True, pixels=True)
OBJECTIVES = {
    "reconstruction": (Reconstruction(latent_noise=0.1), RangeClips(5)),
    "flow": (Flow(pixel_weight=1.0), LATENTS),
    "teacher forcing": (TeacherForcing(sink_gap=5), LATENTS),
    "consistency": (Consistency(), LATENTS),
    "self-forcing": (
        SelfForcing(Sampler(frames=3)),
        Episodes(5, (1, 2), geometry_shares=(0.2, 0.8, 0.0), per_clip=True),
    ),
}
ALL_AT_ONCE = [(Layout(2, 2, 2), 2)]
EACH_ALONE = [(Layout(8), 1), (Layout(1, 8), 1), (Layout(4, 1, 2), 1), (Layout(1), 4)]


@functools.cache
def batch_of(examples):
    make = jax.jit(functools.partial(examples, CONFIG, random_networks()["tokenizer"]))
    keys = jax.random.split(jax.random.key(0), BATCH)
    return jax.tree.map(lambda *x: np.stack(x), *(make(room(5, i), key, key) for i, key in enumerate(keys)))


def one_step(name, layout, accumulate):
    """The logs, and the change of each weight: its gradient. The networks differ, so that none of these is 0."""
    make, examples = OBJECTIVES[name]
    objective, mesh = make(CONFIG, optax.sgd(1)), sharding.make_mesh(layout, BATCH)
    updates = tuple(update._replace(optimizer=optax.sgd(1)) for update in objective.updates)
    learner = Learner(objective._replace(updates=updates), mesh, 2, accumulate)
    state = jax.device_get(learner.start(random_networks()))._replace(step=np.int32(1))
    others = {name: random_networks(seed=len(name))["dit"] for name in {"real", "teacher"} & state.networks.keys()}
    state = state._replace(networks=state.networks | others)
    placed = jax.device_put((state, batch_of(examples)), (sharding.by_weight(mesh, state), sharding.by_example(mesh)))
    after, report = learner.jitted_step(state)(*placed, jax.random.key(1))
    kernel = after.networks["dit"]["params"]["blocks"]["mlp_up"]["kernel"]
    assert kernel.addressable_shards[0].data.size * layout.fsdp * layout.sequence == kernel.size
    changes = jax.tree.map(np.subtract, jax.device_get(after.networks), state.networks)
    return jax.tree.map(float, report.logs), [changes[update.trains]["params"] for update in updates]


def compare():
    for name in os.environ["OBJECTIVES"].split(","):
        logs, changes = one_step(name, Layout(1), 1)
        assert all(optax.tree.norm(own) > 1e-3 for own in changes)
        for layout, accumulate in EACH_ALONE if os.environ["EACH_ALONE"] else ALL_AT_ONCE:
            found_logs, found = one_step(name, layout, accumulate)
            assert found_logs == pytest.approx(logs, rel=1e-3), (name, layout)
            for ours, true in zip(jax.tree.leaves(found), jax.tree.leaves(changes), strict=True):
                np.testing.assert_allclose(
                    ours, true, atol=2e-3 * np.abs(true).max() + 1e-6, err_msg=f"{name}, {layout}"
                )

    alone, apart = (first_networks(CONFIG, {}, jax.random.key(0), sharding.make_mesh(Layout(1, n), 8)) for n in (1, 8))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), alone, apart)
    assert apart["dit"]["params"]["blocks"]["mlp_up"]["kernel"].addressable_shards[0].data.shape == (2, 32, 16)


@pytest.mark.parametrize("each_alone", ["", pytest.param("yes", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "names", ["reconstruction,flow,teacher forcing", pytest.param("consistency,self-forcing", marks=pytest.mark.slow)]
)
def test_a_mesh_gives_the_loss_and_update_of_one_device(names, each_alone, monkeypatch):
    monkeypatch.setenv("OBJECTIVES", names)
    monkeypatch.setenv("EACH_ALONE", each_alone)
    on_cpu_devices(8, __file__, "compare")
