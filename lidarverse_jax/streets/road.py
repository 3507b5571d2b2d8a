"""A street's centre line, and the ego vehicle's way along it.

A place is given as `along` (metres along the world's x axis) and `left` (metres from the centre line). Everything on
a street is a function of its key and its own number, so any stretch can be built alone, in any order.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lidarverse_data.poses import Sweep, compose, from_euler, invert

LOT_M = 8.0  # the roadside is built in lots of this length
LOTS_PER_BLOCK = 8  # a side street may take the first lot of each block
LOTS = 30  # built around the ego vehicle: a little more than a sensor's reach each way
PARKING_M = 2.3
KERB_M = 0.14

Scalar = Float[Array, ""]


class Street(NamedTuple):
    key: Array
    bend_m: Float[Array, " 2"]  # the centre line is a sum of two sines
    bend_per_m: Float[Array, " 2"]
    phases: Float[Array, " 6"]
    lanes: Int[Array, ""]  # in each direction
    lane_m: Scalar
    pavement_m: Scalar
    setback_m: Scalar
    built: Scalar  # the shares of places that hold a building, a tree, a parked car and a moving one
    wooded: Scalar
    parked: Scalar
    busy: Scalar
    ego_lane: Int[Array, ""]
    ego_start_m: Scalar
    ego_speed_mps: Scalar
    sensor_height_m: Scalar
    sensor_tilt_rad: Float[Array, " 2"]
    drop_rate: Scalar
    rain: Scalar  # from 0 to 1
    fog: Scalar
    # The ego vehicle leaves its lane on an arc, which touches the lane at that time. It is for short clips.
    swerve_per_m: Scalar
    swerve_at_s: Scalar

    @property
    def kerb_offset_m(self) -> Scalar:
        return self.lanes * self.lane_m + PARKING_M


def between(share: Array, low: float | Array, high: float | Array) -> Array:
    return low + share * (high - low)


def new_street(key: Array) -> Street:
    key, own = jax.random.split(key)
    u = jax.random.uniform(own, (26,))
    bend_per_m = 1 / between(u[0:2], jnp.array([45, 90]), jnp.array([70, 160]))
    lanes = jnp.where(u[2] < 0.6, 1, 2)
    return Street(
        key=key,
        bend_m=0.45 * jnp.sqrt(u[3:5] * u[5]) / bend_per_m,
        bend_per_m=bend_per_m,
        phases=2 * jnp.pi * u[6:12],
        lanes=lanes,
        lane_m=between(u[12], 3.1, 3.7),
        pavement_m=between(u[13], 2.2, 4.5),
        setback_m=between(u[14] ** 2, 0.5, 12),
        built=jnp.minimum(between(u[15], 0.25, 1.3), 0.97),
        wooded=between(u[16], 0.05, 0.6),
        parked=between(u[17], 0.05, 0.7),
        busy=between(u[18], 0.1, 0.6),
        ego_lane=(u[19] * lanes).astype(jnp.int32),
        ego_start_m=u[25] * LOT_M * LOTS_PER_BLOCK,
        ego_speed_mps=between(u[20], 1, 15),
        sensor_height_m=between(u[21], 1.6, 2.15),
        sensor_tilt_rad=between(u[22:24], -0.02, 0.02),
        drop_rate=0.03 * u[24] ** 3,
        **dict.fromkeys(("rain", "fog", "swerve_per_m", "swerve_at_s"), jnp.float32(0)),
    )


def draws(street: Street, family: int, number: Int[Array, "*n"], count: int) -> Float[Array, "count *n"]:
    """Uniform numbers that belong to each numbered member of a family of things."""
    key = jax.random.fold_in(street.key, family)
    shares = jax.vmap(lambda n: jax.random.uniform(jax.random.fold_in(key, n), (count,)))(
        number.ravel().astype(jnp.uint32)
    )
    return shares.T.reshape(count, *number.shape)


def locate(
    street: Street, along_m: Array, left_m: Array, up_m: Array | float = 0.0
) -> tuple[Float[Array, "... 3"], Array]:
    """A place's world position, and the road's heading there."""
    phase = jnp.asarray(along_m)[..., None] * street.bend_per_m + street.phases[:2]
    heading = jnp.arctan((street.bend_m * street.bend_per_m * jnp.cos(phase)).sum(-1))
    centre_y_m = (street.bend_m * jnp.sin(phase)).sum(-1)
    parts = along_m - left_m * jnp.sin(heading), centre_y_m + left_m * jnp.cos(heading), up_m
    return jnp.stack(jnp.broadcast_arrays(*parts), axis=-1), heading


def ego_along_m(street: Street, time_s: Array) -> Array:
    """The ego vehicle speeds up and slows down, at times to a crawl."""
    swing_mps = jnp.minimum(street.ego_speed_mps, 3)
    lead_m = swing_mps / 0.35 * jnp.sin(0.35 * time_s + street.phases[2])
    return street.ego_start_m + street.ego_speed_mps * time_s + lead_m


def ego_pose(street: Street, time_s: Array) -> Float[Array, "... 4 4"]:
    """The sensor's pose. The vehicle keeps right, wanders in its lane and sways."""
    along_m = ego_along_m(street, time_s)
    wander = along_m / 14 + street.phases[3]
    left_m = -(street.ego_lane + 0.5) * street.lane_m + 0.4 * jnp.sin(wander)
    arc_m = along_m - ego_along_m(street, street.swerve_at_s)
    position_m, heading = locate(street, along_m, left_m + street.swerve_per_m * arc_m**2 / 2, street.sensor_height_m)
    heading += jnp.arctan(street.swerve_per_m * arc_m)
    pitch = street.sensor_tilt_rad[0] + 0.005 * jnp.sin(along_m / 2.3 + street.phases[4])
    roll = street.sensor_tilt_rad[1] + 0.005 * jnp.sin(along_m / 3.7 + street.phases[5])
    return from_euler(position_m, heading + 0.4 / 14 * jnp.cos(wander), pitch, roll)


def ego_sweep(street: Street, time_s: Array, period_s: float) -> Sweep:
    start = ego_pose(street, time_s)
    return Sweep(start, compose(invert(ego_pose(street, time_s + period_s)), start))


def lots_around(along_m: Scalar) -> Int[Array, "lots 1"]:
    """Lot numbers from an even one on, as a column that broadcasts against `SIDES`."""
    return (2 * jnp.round(along_m / (2 * LOT_M)).astype(jnp.int32) - 2 * (LOTS // 4) + jnp.arange(LOTS))[:, None]


def on_side(number: Int[Array, "n 1"]) -> tuple[Int[Array, "n 2"], Int[Array, "n 2"]]:
    """Distinct numbers for the right and left side of the road, and the sign of `left` there."""
    return 2 * number + jnp.arange(2), jnp.broadcast_to(jnp.array([-1, 1]), (len(number), 2))


def side_street(street: Street, lot: Int[Array, "n 1"]) -> Array:
    """Whether a side street leaves from each lot, on the right and on the left."""
    junction, right, left = draws(street, 0, lot // LOTS_PER_BLOCK, 3)
    return (lot % LOTS_PER_BLOCK == 0) & (junction < 0.65) & (jnp.concatenate([right, left], axis=-1) < 0.8)
