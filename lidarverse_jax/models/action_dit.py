"""DriveLaW's Action DiT (arXiv 2512.23421): a flow model of the next four seconds, which reads the world model."""

import dataclasses
from typing import Any

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from lidarverse_data.actions import WHEELBASE_M
from lidarverse_data.errors import InputError
from lidarverse_data.vehicle import COMMANDS, PLAN_POSES, PLAN_TIMES_S, Plan, Vehicle
from lidarverse_jax.models.layers import rotate_halves
from lidarverse_kernels import dense_attention

Features = Float[Array, "b blocks tokens width"]
Status = Float[Array, "*b status"]
Numbers = Float[Array, "b draws poses 3"]

STATUS = 4 + len(COMMANDS)
_AHEAD_S = PLAN_TIMES_S.astype(np.float32)[:, None]
_SPREAD = (np.array([8, 3, 0.4]) * (_AHEAD_S / _AHEAD_S[-1]) ** [1.7, 1.7, 1]).astype(
    np.float32
)  # about the plans' own


@dataclasses.dataclass(frozen=True)
class PlannerConfig:
    """It has one block for each of the DiT's. The defaults are DriveLaW's."""

    width: int = 512
    heads: int = 16
    sampling_steps: int = 5
    sensor_id: int = 0  # the grid whose features it is trained on
    # If set, that grid's count of tokens, which each get an embedding. Rotary positions do not say which lie ahead.
    places: int = 0
    # A collision costs more than a delay. So a plan goes only as far as the shortest few of some draws.
    draws: int = 8
    shortest: int = 2

    def __post_init__(self) -> None:
        if not 1 <= self.shortest <= self.draws:
            raise InputError(f"A plan is of the {self.shortest} shortest of {self.draws} draws; expected 1 to all.")


def status_of(vehicle: Vehicle, command: Any) -> Status:
    sideways_mps2 = vehicle.speed_mps**2 * jnp.tan(vehicle.steering_rad) / WHEELBASE_M
    moves = vehicle.speed_mps / 5 - 1, 4 * vehicle.steering_rad, vehicle.acceleration_mps2, sideways_mps2
    return jnp.concatenate([jnp.array(moves), jax.nn.one_hot(command, len(COMMANDS))])


def _coasting(status: Status) -> Plan:
    return 5 * (status[..., 0, None, None] + 1) * _AHEAD_S * jnp.array([1, 0, 0])


def to_numbers(plan: Plan, status: Status) -> Float[Array, "*b poses 3"]:
    """What the network makes: a plan's departure from going straight on."""
    return (plan - _coasting(status)) / _SPREAD


def _dense(features: int, name: str, *, zero: bool = False) -> nn.Dense:
    initial = nn.initializers.zeros if zero else nn.initializers.lecun_normal()
    return nn.Dense(features, use_bias=False, kernel_init=initial, name=name)


def _by_head(x: Array, heads: int) -> Array:
    return einops.rearrange(x, "b ... (heads d) -> b heads (...) d", heads=heads)


class Reader(nn.Module):
    """One block's keys and values, which all the denoising steps share."""

    config: PlannerConfig

    @nn.compact
    def __call__(self, features: Float[Array, "b tokens width"]) -> tuple[Array, Array]:
        features, (_, tokens, width) = nn.LayerNorm(use_bias=False, use_scale=False)(features), features.shape
        if self.config.places not in (0, tokens):
            raise InputError(f"planner.places is {self.config.places}; expected 0, or the {tokens} tokens of a scan.")
        if self.config.places:
            features += self.param("places", nn.initializers.normal(1.0), (tokens, width))
        k, v = (_by_head(_dense(self.config.width, name)(features), self.config.heads) for name in ("k", "v"))
        return nn.RMSNorm()(k), v


class Block(nn.Module):
    config: PlannerConfig

    @nn.compact
    def __call__(self, x: Float[Array, "b draws poses width"], modulation: Array, read: Any) -> Array:
        width, heads = self.config.width, self.config.heads
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = jnp.split(
            modulation + self.param("modulation", nn.initializers.zeros, (6 * width,)), 6, axis=-1
        )
        h = jax.lax.collapse(nn.RMSNorm(use_scale=False)(x) * (1 + scale) + shift, 0, 2)
        q, k, v = (_by_head(part, heads) for part in jnp.split(_dense(3 * width, "qkv")(h), 3, axis=-1))
        angle_rad = np.outer(range(PLAN_POSES), np.geomspace(1, 0.02, q.shape[-1] // 2)).astype(np.float32)
        q, k = (rotate_halves(nn.RMSNorm()(u), jnp.asarray(angle_rad)) for u in (q, k))
        heard = dense_attention(q, k, v)
        x += (1 + gate) * _dense(width, "out0", zero=True)(heard.swapaxes(1, 2).reshape(x.shape))
        if read:
            q = nn.RMSNorm()(_by_head(_dense(width, "q")(nn.RMSNorm(use_scale=False)(x)), heads))
            x += _dense(width, "out1", zero=True)(dense_attention(q, *read).swapaxes(1, 2).reshape(x.shape))
        h = nn.RMSNorm(use_scale=False)(x) * (1 + mlp_scale) + mlp_shift
        value, opened = jnp.split(_dense(2 * width, "up")(h), 2, axis=-1)
        return x + (1 + mlp_gate) * _dense(width, "down", zero=True)(value * nn.silu(opened))


class ActionDiT(nn.Module):
    """Without features it has no cross-attention, and plans from the status alone."""

    config: PlannerConfig
    depth: int

    def setup(self) -> None:
        c, zeros = self.config, nn.initializers.zeros
        self.readers = [Reader(c) for _ in range(self.depth)]
        self.stack = [Block(c) for _ in range(self.depth)]
        self.embed, self.head = nn.Dense(c.width), nn.Dense(3, kernel_init=zeros)
        self.places = self.param("places", nn.initializers.normal(1.0), (PLAN_POSES, c.width))
        self.told, self.modulation = nn.Dense(c.width), nn.Dense(8 * c.width, kernel_init=zeros)
        self.norm = nn.LayerNorm(use_bias=False, use_scale=False)

    def read(self, features: Features | None) -> list[Any]:
        return [None if features is None else reader(features[:, i]) for i, reader in enumerate(self.readers)]

    def velocity(self, x: Numbers, sigma: Float[Array, "b draws"], status: Status, read: list[Any]) -> Numbers:
        """For `x = (1 - sigma) clean + sigma noise`."""
        phase = sigma[..., None] * np.pi * 2.0 ** np.arange(4)
        given = jnp.cos(phase), jnp.sin(phase), jnp.broadcast_to(status[:, None], (*sigma.shape, STATUS))
        told = self.told(jnp.concatenate(given, axis=-1))[:, :, None]
        shift, scale, modulation = jnp.split(self.modulation(nn.silu(told)), np.array([1, 2]) * self.config.width, -1)
        tokens = self.embed(x) + self.places + told
        for block, own in zip(self.stack, read, strict=True):
            tokens = block(tokens, modulation, own)
        return self.head(self.norm(tokens) * (1 + scale) + shift)

    def __call__(
        self, x: Numbers, sigma: Float[Array, "b draws"], status: Status, features: Features | None
    ) -> Numbers:
        return self.velocity(x, sigma, status, self.read(features))


def sample_plan(network: ActionDiT, variables: Any, status: Status, features: Features | None, noise: Numbers) -> Plan:
    """By Euler's method. It gives a plan for each draw of noise."""
    read, steps = network.apply(variables, features, method="read"), network.config.sampling_steps

    def descend(step: Array, x: Numbers) -> Numbers:
        velocity: Any = network.apply(
            variables, x, jnp.full(x.shape[:2], 1 - step / steps), status, read, method="velocity"
        )
        return x - velocity / steps

    return jax.lax.fori_loop(0, steps, descend, noise) * _SPREAD + _coasting(status)[:, None]


def careful_plan(network: ActionDiT, variables: Any, status: Status, features: Features | None, key: Array) -> Plan:
    """For a batch of one. Each draw of noise comes with its opposite, so that few of them span the plans."""
    draws = network.config.draws
    noise = jax.random.normal(key, (1, -(-draws // 2), PLAN_POSES, 3))
    plans = sample_plan(network, variables, status, features, jnp.concatenate([noise, -noise], axis=1)[:, :draws])[0]
    # The path is the mean of all, since a few would lean to one side, and in a closed loop that adds up.
    mean = plans.mean(axis=0)
    ahead_m = (plans - mean)[..., 0] * jnp.cos(mean[:, 2]) + (plans - mean)[..., 1] * jnp.sin(mean[:, 2])
    lag_m, path = (
        ahead_m[ahead_m[:, -1].argsort()[: network.config.shortest]].mean(axis=0),
        jnp.pad(mean, ((1, 0), (0, 0))),
    )
    way_m = jnp.linalg.norm(jnp.diff(path[:, :2], axis=0, prepend=0), axis=-1).cumsum()
    return jax.vmap(jnp.interp, (None, None, 1), 1)(way_m[1:] + jnp.minimum(lag_m, 0), way_m, path)
