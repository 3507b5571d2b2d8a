"""The losses, the optimisers and the step, on one device."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats
from toy import CONFIG, Stripes

import lidarverse_jax as lv
from lidarverse_jax import sharding
from lidarverse_jax.bench import workloads
from lidarverse_jax.evaluation.scores import range_images
from lidarverse_jax.models import codec, flops
from lidarverse_jax.models.config import Sampler
from lidarverse_jax.models.dit import Conditions
from lidarverse_jax.objectives.consistency import Consistency
from lidarverse_jax.objectives.distribution_matching import DistributionMatching, score_level
from lidarverse_jax.objectives.flow import Flow, LatentClips
from lidarverse_jax.objectives.objective import Objective, Update
from lidarverse_jax.objectives.optimizers import OptimizerConfig, average_in, build_optimizer
from lidarverse_jax.objectives.teacher_forcing import TeacherForcing
from lidarverse_jax.training.step import Learner

KEY = jax.random.key(0)


def trained(objective, networks, steps, batch=lambda key: jnp.zeros(1)):
    learner = Learner(objective, sharding.data_mesh(1), steps)

    def step(state, key):
        return learner.step(state, batch(key), KEY)

    state, reports = jax.jit(lambda s: jax.lax.scan(step, s, jax.random.split(KEY, steps)))(learner.start(networks))
    return learner.result(state), reports


@pytest.mark.parametrize("objective", [Flow, TeacherForcing])
def test_the_true_velocity_has_no_loss_and_known_frames_do_not_count(objective):
    @dataclasses.dataclass(frozen=True)
    class Oracle(objective):
        offset: float = 0.0

        def predict(self, network, variables, noisy, sigma, clips, key):
            level = sigma[..., None, None, None]
            return jnp.where(level > 0, (noisy - clips.clean) / level + self.offset, 100.0)

    clips = jax.vmap(lambda key: Stripes()(CONFIG, None, None, key, None))(jax.random.split(KEY, 3))
    for offset in 0.0, 0.5:
        assert Oracle(offset=offset).loss(CONFIG, {"dit": None}, clips, KEY)[0] == pytest.approx(offset**2, abs=1e-5)


def test_the_pixel_error_weighs_returns_in_the_layout(mini):
    range_m = range_images(lv.procedural_drive(3, 1, "mini32"))[None]
    latents, _ = jax.jit(codec.encode, static_argnums=0)(mini.config, mini.networks["tokenizer"], range_m, None)

    @jax.jit
    def error(true_m, in_layout):
        clips = LatentClips(latents, None, true_m, in_layout & (true_m > 0))
        decoded, _ = codec.decode_pixels(mini.config, mini.networks["tokenizer"], latents)
        return Flow(layout_weight=10.0).pixel_error(mini.config, decoded, clips).sum()

    nearer_m = np.where(range_m > 5, range_m / 2, range_m)
    assert error(range_m, False) < 0.03
    assert error(nearer_m, False) == pytest.approx(2 * np.log(2) / np.log(40) * (range_m > 5).mean(), rel=0.1)
    assert error(nearer_m, True) == pytest.approx(10 * float(error(nearer_m, False)), rel=0.02)


def test_the_flops_are_the_published_ones():
    small, released = workloads.student_config("64x1024"), workloads.student_config()
    assert Flow().flops(small, LatentClips(np.zeros((1, 21)), None)) == pytest.approx(171e12, rel=0.005)
    assert flops.tokenizer_flops(released, 1) == pytest.approx(277e9, rel=0.005)
    assert flops.tokenizer_flops(small, 1) == pytest.approx(130e9, rel=0.005)


def scalars(*names):
    return {name: {"params": jnp.zeros(())} for name in names}


def test_each_update_trains_its_own_network_at_its_own_pace():
    def loss(networks, batch, key):
        return -sum(network["params"] for network in networks.values()), {}

    updates = Update(loss, "slow", optax.sgd(1), every=5, first=1), Update(loss, "quick", optax.sgd(1))
    networks, reports = trained(Objective(updates), scalars("slow", "quick", "frozen"), 7)
    assert {name: network["params"] for name, network in networks.items()} == {"slow": 2, "quick": 7, "frozen": 0}
    assert np.flatnonzero(np.isfinite(reports.logs["slow/loss"])).tolist() == [1, 6]
    assert reports.logs["loss"].tolist() == [0, -2, -3, -4, -5, -6, -8]


@pytest.mark.parametrize("loss", [lambda w: w * jnp.nan, lambda w: jnp.sqrt(w), lambda w: w + jnp.inf])
def test_a_loss_or_gradient_that_is_not_finite_changes_nothing(loss):
    update = Update(lambda networks, *_: (loss(networks["a"]["params"]), {}), "a", OptimizerConfig(ema="power"))
    learner = Learner(Objective((update,)), sharding.data_mesh(1), 1)
    before = learner.start(scalars("a"))
    after, report = jax.jit(learner.step)(before, jnp.zeros(1), KEY)
    assert report.skipped.all()
    assert jax.tree.leaves(after[1:]) == jax.tree.leaves(before[1:])


@pytest.mark.parametrize(
    ("settings", "decay"),
    [
        ({"ema": "power"}, lambda n: (1 - 1 / (n + 1)) ** 7.9372),
        ({"ema": "constant", "ema_decay": 0.9}, lambda n: 0.9),
        ({"ema": "constant", "ema_decay": 0.9, "ema_start": 4}, lambda n: 0.9 * (n >= 4)),
    ],
)
def test_the_average_follows_its_formula(settings, decay):
    optimizer, weight, expected = build_optimizer(OptimizerConfig(learning_rate=0.1, **settings), 30), jnp.ones(()), 1
    state, update = optimizer.init(weight), jax.jit(optimizer.update)
    for n in range(30):
        change, state = update(jnp.float32(np.cos(n / 5)), state, weight)
        weight += change
        expected = decay(n) * expected + (1 - decay(n)) * float(weight)
        assert average_in(state) == pytest.approx(expected, abs=1e-5)


def test_a_scores_noise_level_is_clipped_and_not_drawn_again():
    levels = jax.vmap(lambda key: score_level(key, 5.0))(jax.random.split(KEY, 200_000))
    assert (levels == 0.98).mean() == pytest.approx(0.092, abs=0.003)
    assert (levels == 0.02).mean() == pytest.approx(0.005, abs=0.001)


# Toys: each element of a latent is a draw of its own, from a distribution whose denoiser is known exactly.
SHAPE, MODES, WEIGHTS, SPREAD = (1, 1, 1, 256, 1), np.float32([-1.0, 1.5]), np.float32([0.4, 0.6]), 0.4


def exact_clean(x, sigma):
    x, sigma = x[..., None], sigma[..., None, None, None, None]
    variance, gap = ((1 - sigma) * SPREAD) ** 2 + sigma**2, x - (1 - sigma) * MODES
    chance = jax.nn.softmax(np.log(WEIGHTS) - gap**2 / (2 * variance))
    return (chance * (MODES + (1 - sigma) * SPREAD**2 / variance * gap)).sum(-1)


def small_network(seed):
    random = np.random.default_rng(seed)
    layers = [(random.standard_normal((a, b)) / a**0.5, random.standard_normal(b) / 2) for a, b in [(2, 32), (32, 32)]]
    return {"params": jax.tree.map(np.float32, [*layers, (np.zeros((32, 1)), np.zeros(1))])}


def learnt_clean(variables, x, sigma):
    """A correction to the exact denoiser, since every network starts as the teacher."""
    if "params" not in variables:
        return exact_clean(x, sigma)
    hidden = jnp.concatenate([x, 4 * sigma[..., None, None, None] - 2 + 0 * x], -1)
    for kernel, bias in variables["params"][:-1]:
        hidden = jnp.tanh(hidden @ kernel + bias)
    return exact_clean(x, sigma) + hidden @ variables["params"][-1][0] + variables["params"][-1][1]


def one_step(variables, key, shape=SHAPE):
    return learnt_clean(variables, jax.random.normal(key, shape), jnp.ones((1, 1)))


def distance_to_the_truth(variables):
    made, random = one_step(variables, jax.random.key(7), (1, 1, 1, 20_000, 1)), np.random.default_rng(0)
    return stats.wasserstein_distance(made.ravel(), random.normal(random.choice(MODES, 20_000, p=WEIGHTS), SPREAD))


class Made(NamedTuple):
    latents: jax.Array
    known: jax.Array
    key: jax.Array


MATCHING = DistributionMatching(
    lambda variables, noisy, sigma, made, guided: learnt_clean(variables, noisy, sigma),
    lambda variables, made: one_step(variables, made.key),
    shift=1.0,
    error_in="clean",
)


def prepare(networks, example, key, batch_key):
    return Made(one_step(networks["dit"], key), jnp.zeros((1, 1), bool), key)


@pytest.mark.slow
def test_distribution_matching_moves_a_student_onto_the_teachers_distribution():
    networks = {"dit": small_network(0), "fake": small_network(1), "real": {}}
    rates = (OptimizerConfig(learning_rate=rate, betas=(0.5, 0.99), decay_share=0.7) for rate in (4e-3, 5e-3))
    student = trained(Objective(MATCHING.updates(*rates, every=5), prepare), networks, 6000, lambda _: jnp.zeros(4))[0]
    assert distance_to_the_truth(networks["dit"]) > 1.1  # one step of the teacher gives the mean
    assert distance_to_the_truth(student["dit"]) < 0.1


def test_the_direct_gradient_is_the_scores_gap_over_the_distance_and_the_count():
    def score(variables, noisy, sigma, made, guided):
        return made.latents + variables

    matching = DistributionMatching(score, lambda latents, made: latents)
    made = Made(jax.random.normal(KEY, (1, 3, 2, 2, 1)), jnp.array([[True, False, False]]), KEY)
    for fake, expected in (0.5, 0), (2.0, (2.0 - 0.5) / (0.5 * 8)):
        found = jax.grad(lambda z, f=fake: matching.student_loss({"dit": z, "real": 0.5, "fake": f}, made, KEY)[0])
        np.testing.assert_allclose(found(made.latents).mean((0, 2, 3, 4)), [0, expected, expected], atol=1e-5)


@pytest.mark.slow
def test_consistency_distillation_moves_a_student_onto_the_teachers_distribution():
    @dataclasses.dataclass(frozen=True)
    class OnTheToy(Consistency):
        def estimate(self, config, variables, noisy, sigma, clips, key):
            return learnt_clean(variables, noisy, sigma)

    def batch(key):
        mode_key, noise_key = jax.random.split(key)
        clean = jax.random.choice(mode_key, MODES, (8, *SHAPE[1:]), p=WEIGHTS)
        told = Conditions(None, None, jnp.zeros((8, 1), bool), None)
        return LatentClips(clean + SPREAD * jax.random.normal(noise_key, clean.shape), told)

    optimizer = OptimizerConfig(learning_rate=3e-3, betas=(0.5, 0.99), decay_share=0.8)  # at 1e-2, most seeds diverge
    objective = OnTheToy(Sampler(shift=1.0))(CONFIG, optimizer)
    assert distance_to_the_truth(trained(objective, {"dit": small_network(0)}, 2500, batch)[0]["dit"]) < 0.2
