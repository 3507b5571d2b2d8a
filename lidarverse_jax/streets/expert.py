"""A driver who knows the route and every object's future. It tries many speeds, and takes the quickest that is safe."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from lidarverse_data.scene import footprints, rectangles_meet
from lidarverse_data.vehicle import CENTRE_AHEAD_M, PLAN_POSES, PLAN_STEP_S, SIZE_M, Plan, Route, Vehicle
from lidarverse_jax.streets import road, traffic, trips
from lidarverse_jax.streets.road import Scalar, Street
from lidarverse_jax.streets.trips import CRUISE_MPS, Trip

_STEP_S, _STEPS = 0.25, 2 * PLAN_POSES
_STOPS_M = np.arange(0, 60, 2, dtype=np.float32)
_SPEEDS_MPS = np.arange(1, CRUISE_MPS + 1, dtype=np.float32)
_BRAKING_MPS2, _SURGE_MPS2, _JERK_MPS3 = 3.6, 1.7, 3.0
_NEARBY = 24  # objects that are watched


def _ways(route: Route, way_m: Scalar, vehicle: Vehicle) -> tuple[Float[Array, "t tries"], Float[Array, "t tries"]]:
    """The way driven and the speed, if it aims to stop at each of some places, or to hold each of some speeds."""
    stop_m = np.pad(_STOPS_M, (0, len(_SPEEDS_MPS)), constant_values=1e3)
    top_mps = np.pad(_SPEEDS_MPS, (len(_STOPS_M), 0), constant_values=CRUISE_MPS)

    def advance(state: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], tuple[Array, Array]]:
        driven_m, speed_mps, gain_mps2 = state
        soon_m = driven_m + 0.8 * speed_mps
        wanted_mps = jnp.minimum(top_mps, trips.safe_speed_mps(route, way_m + soon_m))
        wanted_mps = jnp.minimum(wanted_mps, jnp.sqrt(2 * 1.8 * jnp.maximum(stop_m - soon_m, 0)))
        wanted_mps2 = jnp.clip((wanted_mps - speed_mps) / 0.8, -_BRAKING_MPS2, _SURGE_MPS2)
        gain_mps2 += jnp.clip(wanted_mps2 - gain_mps2, -_JERK_MPS3 * _STEP_S, _JERK_MPS3 * _STEP_S)
        later_mps = jnp.maximum(speed_mps + gain_mps2 * _STEP_S, 0)
        driven_m += (speed_mps + later_mps) / 2 * _STEP_S
        return (driven_m, later_mps, gain_mps2), (driven_m, later_mps)

    start = tuple(jnp.full(len(stop_m), x, jnp.float32) for x in (0, vehicle.speed_mps, vehicle.acceleration_mps2))
    return jax.lax.scan(advance, start, length=_STEPS)[1]


def _back_to_the_route(route: Route, vehicle: Vehicle) -> Callable[[Array], Vehicle]:
    """Where it is after so many metres."""
    way_m, left_m = route.find(vehicle.place_m)
    slope, reach_m = jnp.sin(vehicle.yaw_rad - route.at(way_m)[1]), jnp.maximum(10, 2.5 * vehicle.speed_mps)

    def after(driven_m: Array) -> Vehicle:
        (place_m, heading), u = route.at(way_m + driven_m), jnp.minimum(driven_m / reach_m, 1)
        aside_m = (left_m * (1 + 2 * u) + slope * reach_m * u) * (1 - u) ** 2
        lean = (slope * (1 - 3 * u) - 6 * left_m / reach_m * u) * (1 - u)
        return Vehicle(place_m + 1j * aside_m * jnp.exp(1j * heading), heading + jnp.arcsin(lean), 0.0)

    return after


def plan(street: Street, route: Route, vehicle: Vehicle, time_s: Scalar) -> tuple[Plan, Bool[Array, ""]]:
    """Also whether it is safe. If no try is, it is the one that is in danger least."""
    driven_m, speed_mps = _ways(route, route.find(vehicle.place_m)[0], vehicle)
    after = _back_to_the_route(route, vehicle)
    along_m = road.road_place(street, vehicle.place_m.real, vehicle.place_m.imag)[0]

    def danger(step: tuple[Array, Array, Array]) -> Array:
        boxes, tries = traffic.objects_at(street, step[0], along_m).boxes, after(step[1])
        others = footprints(boxes.world_from_box, boxes.size_m)
        near = jax.lax.top_k(-jnp.where(boxes.valid, jnp.abs(others[0] - tries.place_m.mean()), jnp.inf), _NEARBY)[1]
        others = tuple(part[near] for part in others)
        # Its own footprint with room to spare, and again where it would be within a second.
        met = [
            rectangles_meet((own.ahead_m(ahead_m)[:, None], own.yaw_rad[:, None], *np.add(SIZE_M, room_m)), others)
            for own, ahead_m, room_m in (
                (tries, CENTRE_AHEAD_M, (0.3, 0.2)),
                (after(step[1] + 0.5 * step[2] + 2), CENTRE_AHEAD_M, (0.5, 0.5)),
                (tries, CENTRE_AHEAD_M + 0.95 * step[2], (0.3, 0.1)),
            )
        ]
        return (np.array([10, 1, 1]) @ (jnp.stack(met) & boxes.valid[near]).any(axis=-1)).astype(jnp.float32)

    dangers = jax.lax.map(danger, (time_s + _STEP_S * np.arange(1, _STEPS + 1), driven_m, speed_mps)).sum(axis=0)
    best = jnp.argmin(100 * dangers + jnp.where(dangers > 0, 1, -1) * driven_m[-1])
    every = round(PLAN_STEP_S / _STEP_S)
    chosen = after(driven_m[every - 1 :: every, best])
    seen_m, turn_rad = vehicle.seen(chosen.place_m), jnp.angle(jnp.exp(1j * (chosen.yaw_rad - vehicle.yaw_rad)))
    return jnp.stack([seen_m.real, seen_m.imag, turn_rad], axis=-1), dangers[best] == 0


def fair_trip(key: Array) -> tuple[Trip, Plan]:
    """The first of a key's trips that can be driven safely, and how."""

    def draw(turn: Array) -> tuple[Array, Trip, Plan, Array]:
        trip = trips.new_trip(road.natural(road.new_street(jax.random.fold_in(key, turn))))
        return turn + 1, trip, *plan(trip.street, trip.route, trips.vehicle_at(trip, jnp.float32(0)), jnp.float32(0))

    none = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(draw, jnp.int32(0)))
    return jax.lax.while_loop(lambda last: ~last[3], lambda last: draw(last[0]), none)[1:3]
