"""A drive that needs a driver: a street with hazards, a route that may turn off it, and the vehicle's past."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from lidarverse_data.actions import WHEELBASE_M
from lidarverse_data.poses import Sweep, compose, from_euler, invert
from lidarverse_data.vehicle import Route, Vehicle, flat
from lidarverse_jax.streets import road
from lidarverse_jax.streets.road import LOT_M, LOTS_PER_BLOCK, Hazards, Scalar, Street, between

CRUISE_MPS, CORNERING_MPS2 = 10.0, 2.2

_TURN_SHARE = 0.35
_ROUTE_M = np.arange(-90, 210, dtype=np.float32)  # from where it turns, or would
_RADIUS_M, _INTO_MOUTH_M = (5.0, 8.0), (3.3, 5.0)  # of a turn to the right, and to the left


class Trip(NamedTuple):
    street: Street
    route: Route
    way_m: Scalar  # along the route, at time 0
    speed_mps: Scalar
    acceleration_mps2: Scalar
    wander_m: Scalar  # how far it strays from the route, on a sine
    wander_rad: Scalar


def _route(street: Street, lot: Array, side: Array, turns: Array) -> Route:
    """`side` is -1 for the right and 1 for the left."""
    radius_m, into_m = (jnp.where(side < 0, *pair) for pair in (_RADIUS_M, _INTO_MOUTH_M))
    across_rad, left_m = road.locate(street, (lot + 0.5) * LOT_M, 0.0)[1], -(street.ego_lane + 0.5) * street.lane_m
    start_m = lot * LOT_M + into_m - radius_m * jnp.cos(across_rad)
    lane_m, (corner_m, heading) = (road.locate(street, start_m + way_m, left_m) for way_m in (_ROUTE_M, 0.0))
    bend_m = jnp.minimum(_ROUTE_M, radius_m * (np.pi / 2 + side * (across_rad - heading)))
    swing = jnp.exp(1j * side * bend_m / radius_m)
    turned_m = flat(corner_m) + jnp.exp(1j * heading) * (
        1j * side * radius_m * (1 - swing) + (_ROUTE_M - bend_m) * swing
    )
    return Route.through(jnp.where(turns & (_ROUTE_M > 0), turned_m, flat(lane_m[0])))


def safe_speed_mps(route: Route, way_m: Array) -> Array:
    """From which gentle braking is enough for the bends ahead."""
    ahead_m = np.arange(0, 30, 1.5, dtype=np.float32)
    curvature_per_m = jnp.abs(route.curvature_per_m(jnp.asarray(way_m)[..., None] + ahead_m))
    speed2 = CORNERING_MPS2 / jnp.maximum(curvature_per_m, 1e-3) + 2 * 1.5 * np.maximum(ahead_m - 3, 0)
    return jnp.minimum(jnp.sqrt(speed2.min(axis=-1)), CRUISE_MPS)


def _hazards(street: Street, along_m: Scalar, speed_mps: Scalar) -> Hazards:
    """Each appears where there is still room to stop for it."""
    led, gap, habit, pace, crossed, distance, aside = road.draws(street, 14, jnp.int32(0), 7)
    room_m, lane_m = 8 + speed_mps**2 / 6, -(street.ego_lane + 0.5) * street.lane_m
    return Hazards(
        staged=jnp.bool(True),
        has_leader=led < 0.5,
        leader_m=along_m + room_m + 2 + 22 * gap**2,
        leader_mps=(habit > 0.4) * pace * (speed_mps + 1),
        leader_braking_mps2=jnp.where(habit > 0.7, 2.0, 0),
        has_walker=crossed < 0.3,
        walker_m=along_m + room_m + 14 * distance,
        walker_left_m=lane_m + between(aside, -4, 4),
        walker_mps=jnp.where(aside < 0.5, 1.2, -1.2),
    )


def new_trip(street: Street) -> Trip:
    turning, which, place, pace, surge, wander, phase = road.draws(street, 13, jnp.int32(0), 7)
    side, lots = jnp.where(which < 0.5, -1, 1), LOTS_PER_BLOCK * jnp.arange(1, 9)[:, None]
    open_ = road.side_street(street, lots)[:, (side + 1) // 2]
    turns = (turning < _TURN_SHARE) & open_.any()
    street = street._replace(ego_lane=jnp.where(turns, (side < 0) * (street.lanes - 1), street.ego_lane))
    route = _route(street, lots[jnp.where(turns, open_.argmax(), 0), 0], side, turns)
    way_m = route.way_m[np.argmax(_ROUTE_M == 0)] + jnp.where(turns, between(place, -26, 16), between(place, -32, 32))
    speed_mps = safe_speed_mps(route, way_m) * jnp.clip(between(pace, -0.1, 1.25), 0, 1)
    acceleration_mps2 = jnp.minimum(speed_mps, 1) * between(surge, -1.5, 1.2)
    here_m = route.at(way_m)[0]
    hazards = _hazards(street, road.road_place(street, here_m.real, here_m.imag)[0], speed_mps)
    street = street._replace(hazards=hazards)
    return Trip(street, route, way_m, speed_mps, acceleration_mps2, 0.6 * wander**2, 2 * np.pi * phase)


def vehicle_at(trip: Trip, time_s: Array) -> Vehicle:
    """Before a driver takes over at time 0, it keeps its acceleration. After that, this is what it would have done."""
    speed_mps = jnp.maximum(trip.speed_mps + trip.acceleration_mps2 * time_s, 0)
    moving_s = jnp.where(
        speed_mps > 0, time_s, -trip.speed_mps / jnp.where(trip.speed_mps > 0, trip.acceleration_mps2, 1)
    )
    way_m = trip.way_m + (trip.speed_mps + speed_mps) / 2 * moving_s
    (place_m, heading), wander = trip.route.at(way_m), way_m / 8 + trip.wander_rad
    left_m = trip.wander_m * jnp.sin(wander)
    steering_rad = jnp.arctan(WHEELBASE_M * (trip.route.curvature_per_m(way_m) - left_m / 8**2))
    yaw_rad = heading + trip.wander_m / 8 * jnp.cos(wander)
    return Vehicle(
        place_m + 1j * left_m * jnp.exp(1j * heading), yaw_rad, speed_mps, trip.acceleration_mps2, steering_rad
    )


def sensor_pose(street: Street, vehicle: Vehicle) -> Float[Array, "... 4 4"]:
    """It leans with the land."""
    places_m = [vehicle.sensor_m + step * jnp.exp(1j * vehicle.yaw_rad) for step in (0, 1, 1j)]
    here_m, ahead_m, left_m = (road.ground_m(street, own.real, own.imag) for own in places_m)
    position_m = jnp.stack([places_m[0].real, places_m[0].imag, here_m + street.sensor_height_m], axis=-1)
    pitch, roll = street.sensor_tilt_rad[0] + here_m - ahead_m, street.sensor_tilt_rad[1] + left_m - here_m
    return from_euler(position_m, vehicle.yaw_rad, pitch, roll)


def sweeps_at(trip: Trip, frames: Array, rate_hz: float) -> Sweep:
    start, end = jax.vmap(lambda n: sensor_pose(trip.street, vehicle_at(trip, n / rate_hz)))(frames + np.c_[[0, 1]])
    return Sweep(start, compose(invert(end), start))
