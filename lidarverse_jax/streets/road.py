"""A street's centre line, and the ego vehicle's way along it.

A place is given as `along` (metres along the world's x axis) and `left` (metres from the centre line). Everything on
a street is a function of its key and its own number, so any stretch can be built alone, in any order.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from lidarverse_data.poses import Sweep, compose, from_euler, invert, sine_cosine

LOT_M = 8.0  # the roadside is built in lots of this length
LOTS_PER_BLOCK = 8  # a side street may take the first lot of each block
LOTS = 30  # built around the ego vehicle: a little more than a sensor's reach each way
PARKING_M = 2.3
KERB_M = 0.14
_BANK_M = 14.0  # its width
_MANY = 4096

Scalar = Float[Array, ""]


class Nature(NamedTuple):
    """What real streets and sensors have, and a plain one lacks. All zeros is plain."""

    grade: Scalar  # the road's steepest
    hill_per_m: Scalar
    banks: Float[Array, " 2"]  # the land's slope behind the right and the left pavement
    leafy: Scalar  # how deep gaps reach into foliage, from 0 to 1
    cluttered: Scalar  # the share of lots with a shrub, and with a bin or a sign
    rounded: Scalar  # of vehicles, from 0 to 1
    glass: Scalar  # the share of cars' cabins that returns nothing
    grazing_rad: Scalar  # how much steeper a ray must be to return from the ground
    roof_m: Scalar  # half the length of the vehicle's own roof, if it is in view
    dimming: Scalar  # the share of all intensity that is lost


class Hazards(NamedTuple):
    """What is put in a driver's way. Places and speeds are those at time 0."""

    staged: Bool[Array, ""]  # the ego vehicle's lane holds nothing else
    has_leader: Bool[Array, ""]
    has_walker: Bool[Array, ""]
    leader_m: Scalar
    leader_mps: Scalar
    leader_braking_mps2: Scalar
    walker_m: Scalar
    walker_left_m: Scalar
    walker_mps: Scalar  # across the road, to the left


class Street(NamedTuple):
    key: Array
    nature: Nature
    hazards: Hazards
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
        nature=Nature._make(jnp.zeros(2 if name == "banks" else ()) for name in Nature._fields),
        hazards=Hazards._make([jnp.bool(False)] * 3 + [jnp.float32(0)] * 6),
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


@functools.partial(jax.jit, static_argnums=3)
def draws(street: Street, family: int, number: Int[Array, "*n"], count: int) -> Float[Array, "count *n"]:
    """Uniform numbers that belong to each numbered member of a family of things."""
    key = jax.random.fold_in(street.key, family)
    shares = jax.vmap(lambda n: jax.random.uniform(jax.random.fold_in(key, n), (count,)))(
        number.ravel().astype(jnp.uint32)
    )
    return shares.T.reshape(count, *number.shape)


def natural(street: Street) -> Street:
    u = draws(street, 11, jnp.int32(0), 11)
    nature = Nature(
        grade=0.07 * u[0] ** 2,
        hill_per_m=1 / between(u[1], 45, 120),
        banks=0.25 * between(u[2:4], -0.7, 1) ** 3,
        leafy=between(u[4], 0.4, 1),
        cluttered=between(u[5], 0.1, 0.9),
        rounded=between(u[6], 0.7, 1),
        glass=0.12 * u[7],
        grazing_rad=0.025 * u[8] ** 2,
        roof_m=jnp.where(u[9] < 0.3, between(u[9] / 0.3, 1.2, 1.9), 0),
        dimming=between(u[10], -0.2, 0.9),
    )
    return street._replace(nature=nature, wooded=1.4 * street.wooded, drop_rate=street.drop_rate / 3)


def wave(angle_rad: Array) -> tuple[Array, Array]:
    """The sine and cosine. Each ray needs dozens. On a CPU a series is several times as fast, but slow to compile."""
    if jnp.size(angle_rad) < _MANY:
        return jnp.sin(angle_rad), jnp.cos(angle_rad)
    sine, cosine = sine_cosine(angle_rad / 2 - jnp.pi * jnp.round(angle_rad / (2 * jnp.pi)))
    return 2 * sine * cosine, 1 - 2 * sine * sine


def _centre_line(street: Street, along_m: Array) -> tuple[Array, Array]:
    """Its y, and its slope against x."""
    size_m, rate = street.bend_m, street.bend_per_m
    short, long = (wave(along_m * rate[i] + street.phases[i]) for i in range(2))
    return size_m[0] * short[0] + size_m[1] * long[0], size_m[0] * rate[0] * short[1] + size_m[1] * rate[1] * long[1]


def road_place(street: Street, x_m: Array, y_m: Array) -> tuple[Array, Array]:
    """`along` and `left` of a world position, if the road ran straight on from its x."""
    centre_m, slope = _centre_line(street, x_m)
    cosine2 = 1 / (1 + slope**2)
    return x_m + (y_m - centre_m) * slope * cosine2, (y_m - centre_m) * jnp.sqrt(cosine2)


@jax.jit  # so that its many calls are traced once
def ground_m(street: Street, x_m: Array, y_m: Array) -> Array:
    """The land's height: hills along the road, and banks beside it that leave room for side streets."""
    (along_m, left_m), nature, block_m = road_place(street, x_m, y_m), street.nature, LOT_M * LOTS_PER_BLOCK
    hill_m = nature.grade / jnp.maximum(nature.hill_per_m, 1e-3) * wave(_hill_phase(street, along_m))[0]
    blocks = (along_m - LOT_M / 2) / block_m
    clear = jnp.clip(jnp.abs(blocks - jnp.round(blocks)) * block_m / 12 - 0.8, 0, 1)
    beyond_m = jnp.clip(jnp.abs(left_m) - street.kerb_offset_m - street.pavement_m, 0, _BANK_M)
    return hill_m + jnp.where(left_m < 0, nature.banks[0], nature.banks[1]) * beyond_m * clear


def _hill_phase(street: Street, along_m: Array) -> Array:
    return along_m * street.nature.hill_per_m + street.phases[0] + street.phases[5]


def pitch_rad(street: Street, along_m: Array, heading: Array) -> Array:
    """Of what stands on the road and faces along it."""
    return -street.nature.grade * jnp.cos(_hill_phase(street, along_m)) * jnp.cos(heading)


@jax.jit
def locate(
    street: Street, along_m: Array, left_m: Array, up_m: Array | float = 0.0
) -> tuple[Float[Array, "... 3"], Array]:
    """The world position so far above a place's ground, and the road's heading there."""
    centre_m, slope = _centre_line(street, jnp.asarray(along_m))
    heading = jnp.arctan(slope)
    x_m, y_m = along_m - left_m * jnp.sin(heading), centre_m + left_m * jnp.cos(heading)
    return jnp.stack(jnp.broadcast_arrays(x_m, y_m, ground_m(street, x_m, y_m) + up_m), axis=-1), heading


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
    pitch = street.sensor_tilt_rad[0] + 0.005 * jnp.sin(along_m / 2.3 + street.phases[4])
    pitch += pitch_rad(street, along_m, heading)
    heading += jnp.arctan(street.swerve_per_m * arc_m)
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
