"""What a small DiT and its losses have that the released ones lack."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toy import CONFIG, random_networks

from lidarverse_jax.models import streaming_dit, token_grid
from lidarverse_jax.models.dit import Conditions, DiT
from lidarverse_jax.models.history import History
from lidarverse_jax.models.layers import cpu_product
from lidarverse_jax.models.visibility import block_causal
from lidarverse_jax.objectives import surfaces
from lidarverse_kernels import dense_attention

HELPS = {"heads": 4, "width": 48, "patch": (1, 1), "attention_groups": 2, "directions": True, "detail_width": 8}
SMALL = dataclasses.replace(CONFIG, dit=dataclasses.replace(CONFIG.dit, predicts="clean", **HELPS))
RANDOM = np.random.default_rng(0)


def inputs(frames):
    x, layout, geometry = RANDOM.standard_normal((3, 1, frames, *SMALL.latent_shape), np.float32)
    return x, Conditions(layout, geometry, np.zeros((1, frames), bool), np.zeros(1, int))


def test_groups_are_attention_under_a_mask_and_two_layers_join_all_tokens():
    groups, (q, k, v) = token_grid.attention_groups(4, 8, 8, 32), RANDOM.standard_normal((3, 1, 4, 2, 256, 4))
    member = np.argsort(groups.reshape(4, -1)) // 32
    together = member[:, :, None] == member[:, None]
    logits = np.einsum("bhtnd,bhsmd->bhtnsm", q, k) / 2 + np.where(together, 0, -np.inf)[:, None, :, None]
    expected = np.einsum("bhtnsm,bhsmd->bhtnd", jax.nn.softmax(logits, axis=(-2, -1)), v)
    parts = [token_grid.grouped(jnp.asarray(x), groups) for x in (q, k, v)]
    found = dense_attention(*(jax.lax.collapse(x, 2, 4) for x in parts)).reshape(parts[0].shape)
    np.testing.assert_allclose(token_grid.ungrouped(found, groups), expected, atol=1e-5)
    assert (together.any(axis=0) @ together.any(axis=0)).all()


def test_grouping_has_the_gradient_of_a_plain_gather():
    groups, (x, weights) = token_grid.attention_groups(4, 8, 8, 32), jnp.array(RANDOM.random((2, 1, 4, 2, 256, 4)))
    found = jax.grad(lambda x: (token_grid.grouped(x, groups) * token_grid.grouped(weights, groups)).sum())(x)
    np.testing.assert_allclose(found, weights, atol=1e-6)


def test_a_whole_clip_a_simulator_and_a_training_rollout_agree():
    dit, variables, (x, told) = SMALL.dit, random_networks(SMALL)["dit"], inputs(5)
    first, later, one = np.zeros(4, int), np.arange(1, 5), np.arange(4) < 1
    weights = streaming_dit.prepare(dit, variables, np.float32([0, 0.7]), 0)

    @jax.jit
    def each_way():
        whole = DiT(dit).apply(variables, x, np.float32([[0] + [0.7] * 4]), told, visible=block_causal(5))
        memory = streaming_dit.empty_memory(dit, 5, SMALL.latent_shape, sink_follows=False)
        _, memory = streaming_dit.call(dit, weights, memory, x[:, first], first[None], told.frames(first), first, one)
        block = x[:, later], first[None] + 1, told.frames(later), later, later > 0
        streamed, _ = streaming_dit.call(dit, weights, streaming_dit.keep(memory, jnp.arange(4), one), *block)
        history = History.empty(dit, 5, SMALL.latent_shape)
        history = history.commit(dit, variables, x[:, first], told.frames(first), one, "block")
        return whole[:, 1:], streamed, history.estimate(dit, variables, block[0], 0.7 * block[1], block[2], block[4])

    whole, *others = each_way()
    np.testing.assert_allclose(others, [whole, whole], atol=1e-4)
    assert np.abs(whole - told.geometry[:, 1:]).mean() > 0.1


def test_a_new_detail_head_copies_the_geometry():
    x, told = inputs(1)
    made, _ = jax.jit(DiT(SMALL.dit).init_with_output)(jax.random.key(0), x, np.ones((1, 1)), told)
    np.testing.assert_array_equal(made, told.geometry)


@pytest.mark.parametrize("shape", [(3, 5), (4, 4), (5, 3)])
def test_the_cpus_product_has_the_usual_gradients_for_each_example(shape):
    x, kernel = RANDOM.standard_normal((2, 6, 7, shape[0])), RANDOM.standard_normal(shape)
    found, expected = (
        jax.jit(jax.vmap(jax.grad(lambda *u, f=f: jnp.sin(f(*u)).sum(), (0, 1)), (0, None)))(x, kernel)
        for f in (cpu_product, jnp.matmul)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)


def test_slopes_forgive_a_walls_distance_and_not_its_waves():
    returned = np.float32(RANDOM.random((8, 64)) > 0.2)
    farther, wavy = (np.where(returned, error, 9) for error in (0.3, 0.03 * np.sin(np.arange(64))))
    assert surfaces.slope_error(farther, returned, 0.0).max() == 0
    assert surfaces.slope_error(wavy, returned, 0.0).mean() > 0.02


def test_with_a_scale_the_best_guess_is_a_surface_and_not_a_place_between_two():
    surfaces_x, guesses = np.float32([0, 0.5]), np.linspace(0, 0.5, 11, dtype=np.float32)
    plain, scaled = (surfaces.distance(guesses[:, None] - surfaces_x, scale).sum(axis=1) for scale in (0.0, 0.04))
    np.testing.assert_allclose(plain, 0.5, atol=1e-6)
    assert scaled.argmax() == 5
    assert scaled[0] < 0.7 * scaled[5]
