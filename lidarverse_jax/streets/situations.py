"""Three seconds of traffic around the ego vehicle, with more variety than a street's, to learn layouts from."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from lidarverse_data.scene import CLASSES, overlapping, usual_shape
from lidarverse_jax.models.layout import SLOTS, STEP_S, STEPS, Layout
from lidarverse_jax.streets.road import KERB_M, PARKING_M, between

_DRIVING, _PARKED, _PAVEMENT, _ANYWHERE = range(4)
_CLASS_SHARES = np.array([0.42, 0.14, 0.09, 0.1, 0.25])
_ROLE_SHARES = np.array(
    [[0.6, 0.32, 0, 0.08], [0.75, 0.2, 0, 0.05], [0.8, 0.15, 0, 0.05], [0.6, 0.2, 0.1, 0.1], [0, 0, 0.75, 0.25]]
)
_TOP_SPEED_MPS = np.array([13, 12, 11, 6, 1.8])
_ROOM_M = 0.5


def situation(key: Array) -> tuple[Layout, Int[Array, " m"], Bool[Array, " m"]]:
    """The objects, their classes, and which slots are in use. The road is straight, and traffic keeps right."""
    keys, is_ego = jax.random.split(key, 6), np.arange(SLOTS) == 0
    wide, lane_share, own_lane, crowd, pace = jax.random.uniform(keys[0], (5,))
    side, far, lane, aside, stops, fast, turns, bend, askew = jax.random.uniform(keys[1], (9, SLOTS))
    kind = jnp.where(is_ego, 0, jax.random.choice(keys[2], len(CLASSES), (SLOTS,), p=_CLASS_SHARES))
    role = jnp.where(is_ego, _DRIVING, jax.random.categorical(keys[3], jnp.log(_ROLE_SHARES)[kind]))
    usual_m = jnp.array([own.size_m for own in CLASSES.values()])[kind]
    size_m = usual_m * (1 + ~is_ego[:, None] * jax.random.uniform(keys[4], (SLOTS, 3), minval=-0.12, maxval=0.12))
    shape = jnp.array([usual_shape(name) for name in CLASSES])[kind]
    shape = jnp.minimum(shape * (1 + 0.1 * jax.random.normal(keys[5], (SLOTS, 1, 2)) * (shape < 1)), 1)

    lanes, lane_m = 1 + (wide < 0.4), between(lane_share, 3.1, 3.7)
    sign, kerb_m = jnp.where(lane < 0.55, -1, 1), lanes * lane_m + PARKING_M
    in_lane_m = sign * (jnp.floor(jnp.abs(lane - 0.55) / 0.56 * lanes) + 0.5) * lane_m + between(aside, -0.3, 0.3)
    left_m = [
        in_lane_m,
        sign * (kerb_m - PARKING_M / 2),
        sign * (kerb_m + between(aside, 0.6, 3.5)),
        between(aside, -12, 12),
    ]
    y_m = jnp.choose(role, left_m, mode="clip") + (jnp.floor(own_lane * lanes) + 0.5) * lane_m
    x_m = jnp.where(side < 0.6, 1, -1) * 48 * far**1.6
    with_traffic_rad = np.pi * (sign > 0) + between(askew, -0.04, 0.04)
    yaws = [with_traffic_rad, with_traffic_rad, np.pi * (askew > 0.5), 2 * np.pi * askew]
    foot_m = jnp.stack([x_m, y_m, KERB_M * (role == _PAVEMENT)], axis=-1) * ~is_ego[:, None]
    yaw_rad = jnp.choose(role, yaws, mode="clip") * ~is_ego

    # Vehicles share a pace, or those in one lane would seldom stay close.
    speed_mps = jnp.array(_TOP_SPEED_MPS)[kind] * between(jnp.where(kind < 3, 0.8 * pace + 0.2 * fast, fast), 0.25, 1)
    speed_mps *= (role != _PARKED) & (stops > 0.2)
    swing_rad = (turns < 0.2) * jnp.sign(bend - 0.5) * between(jnp.abs(2 * bend - 1), 0.4, 1.2)
    heading_rad = swing_rad[:, None] * (np.arange(STEPS) + 0.5) / STEPS
    steps_m = STEP_S * speed_mps[:, None, None] * jnp.stack([jnp.cos(heading_rad), jnp.sin(heading_rad)], axis=-1)

    way_m = jnp.pad(jnp.cumsum(steps_m[..., 0] + 1j * steps_m[..., 1], axis=1), ((0, 0), (1, 0))).T
    way_m = foot_m[:, 0] + 1j * foot_m[:, 1] + way_m * jnp.exp(1j * yaw_rad)
    facing_rad = yaw_rad + jnp.pad(heading_rad * (speed_mps > 0)[:, None], ((0, 0), (1, 0))).T
    meets = overlapping(jnp.stack([way_m.real, way_m.imag], axis=-1), facing_rad, size_m[:, :2] + _ROOM_M).any(axis=0)
    valid = ~jnp.tril(meets).any(axis=1) & (np.arange(SLOTS) <= 1 + crowd * 16)
    return Layout(foot_m, size_m, yaw_rad, steps_m, shape), kind, valid
