"""Parked cars, moving vehicles and pedestrians, as tracked boxes and as the solids that a sensor sees."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from lidarverse_data.poses import from_euler, transform
from lidarverse_jax.rendering.layout import BoxSlots
from lidarverse_jax.streets.road import (
    KERB_M,
    LOT_M,
    PARKING_M,
    Scalar,
    Street,
    between,
    draws,
    locate,
    lots_around,
    on_side,
    pitch_rad,
    side_street,
)
from lidarverse_jax.streets.roadside import Solids, joined

LABELS = ("car", "truck", "pedestrian")
CAR, TRUCK, PEDESTRIAN = range(3)

_HEADWAY_M = 18.0  # each lane and pavement is a belt with one place in every such stretch
_BELT_PLACES = 13
_STAGED_TRACKS = 2**30, 2**30 + 1
_MARGIN_M = 0.06  # between an object and its box, so that noisy returns still fall inside


class Objects(NamedTuple):
    boxes: BoxSlots
    label: Int[Array, "*t m"]


def _objects(
    street: Street,
    place_m: tuple[Array, Array],
    turn_rad: Array,
    label: Array,
    size: Array,
    track: Array,
    moving: Array | bool,
    there: Array,
) -> Objects:
    least_m = jnp.array([[3.9, 1.75, 1.45], [5.5, 2.1, 2.2], [0.6, 0.6, 1.6]])[label]
    most_m = jnp.array([[5.0, 2.05, 1.9], [9.5, 2.5, 3.4], [0.8, 0.8, 1.95]])[label]
    size_m = between(size[..., None], least_m, most_m)
    centre_m, heading = locate(street, *place_m, size_m[..., 2] / 2 + KERB_M * (label == PEDESTRIAN))
    poses = from_euler(centre_m, heading + turn_rad, pitch_rad(street, place_m[0], heading) * jnp.cos(turn_rad))
    boxes = BoxSlots(poses, size_m, track, jnp.full(there.shape, moving), there)
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), Objects(boxes, label))


def _belt(ego_m: Scalar, travelled_m: Array) -> Int[Array, "places belts"]:
    """The numbers of the places around the ego vehicle on belts that have moved so far."""
    return (
        jnp.round((ego_m - travelled_m) / _HEADWAY_M).astype(jnp.int32)
        + jnp.arange(_BELT_PLACES)[:, None]
        - _BELT_PLACES // 2
    )


def _parked(street: Street, ego_m: Scalar) -> Objects:
    lot = lots_around(ego_m)
    number, side = on_side(lot)
    there, place, askew, van, size = draws(street, 4, number, 5)
    free = ~side_street(street, lot) & ~side_street(street, lot - 1).any(axis=1, keepdims=True)
    place_m = (lot + between(place, 0.4, 0.6)) * LOT_M, side * (street.kerb_offset_m - PARKING_M / 2)
    turn_rad = jnp.pi * (side > 0) + between(askew, -0.05, 0.05)
    label, size = jnp.where(van < 0.08, TRUCK, CAR), jnp.where(van < 0.08, 0.15 * size, size)
    return _objects(street, place_m, turn_rad, label, size, 3 * number, False, free & (there < street.parked))


def _driving(street: Street, around_m: Scalar, time_s: Scalar) -> Objects:
    lane, side = jnp.array([0, 1, 0, 1]), jnp.array([-1, -1, 1, 1])
    ego_lane = (side < 0) & (lane == street.ego_lane)
    speed_mps = -side * between(draws(street, 5, jnp.arange(4), 1)[0], 4, 13)
    travelled_m = jnp.where(ego_lane, around_m, speed_mps * time_s)  # the ego vehicle's lane keeps pace with it
    place = _belt(around_m, travelled_m)
    number = 4 * place + jnp.arange(4)
    there, phase, aside, truck, size = draws(street, 6, number, 5)
    along_m = travelled_m + place * _HEADWAY_M + 3.5 * jnp.sin(0.25 * time_s + 2 * jnp.pi * phase)
    left_m = side * (lane + 0.5) * street.lane_m + between(aside, -0.25, 0.25)
    there = (there < street.busy) & (lane < street.lanes) & ~(ego_lane & ((place == 0) | street.hazards.staged))
    label = jnp.where(truck < 0.1, TRUCK, CAR)
    return _objects(street, (along_m, left_m), jnp.pi * (side > 0), label, size, 3 * number + 1, True, there)


def _walking(street: Street, ego_m: Scalar, time_s: Scalar) -> Objects:
    side = jnp.array([-1, 1])
    travelled_m = -1.3 * side * time_s
    place = _belt(ego_m, travelled_m)
    number = 2 * place + jnp.arange(2)
    there, ahead, aside, size = draws(street, 7, number, 4)
    along_m = travelled_m + (place + between(ahead, -0.45, 0.45)) * _HEADWAY_M
    left_m = side * (street.kerb_offset_m + between(aside, 1.1, street.pavement_m - 0.4))
    label = jnp.full(number.shape, PEDESTRIAN)
    return _objects(
        street, (along_m, left_m), jnp.pi * (side > 0), label, size, 3 * number + 2, True, there < street.busy
    )


def _staged(street: Street, time_s: Scalar) -> Objects:
    """A vehicle ahead, which may have begun to brake half a second before time 0, and a person who crosses."""
    h, far_m = street.hazards, street.kerb_offset_m + 1.5
    stopped_s = h.leader_mps / jnp.maximum(h.leader_braking_mps2, 1e-6)
    braked_s = jnp.clip(time_s + 0.5, 0, stopped_s)
    leader_m = (
        h.leader_m + h.leader_mps * jnp.minimum(time_s, stopped_s - 0.5) - h.leader_braking_mps2 * braked_s**2 / 2
    )
    walked_m = jnp.clip(h.walker_left_m + h.walker_mps * time_s, -far_m, far_m)
    pairs = (
        (leader_m, h.walker_m),
        (-(street.ego_lane + 0.5) * street.lane_m, walked_m),
        (0, jnp.sign(h.walker_mps) * jnp.pi / 2),
        (CAR, PEDESTRIAN),
        (0.5, 0.5),
        _STAGED_TRACKS,
        (h.leader_mps > 0, True),
        (h.has_leader, h.has_walker),
    )
    along_m, left_m, *rest = (jnp.array([pair]) for pair in pairs)
    return _objects(street, (along_m, left_m), *rest)


def objects_at(street: Street, time_s: Scalar, around_m: Scalar) -> Objects:
    """`around_m` is where the ego vehicle is, along the street."""
    groups = _parked(street, around_m), _driving(street, around_m, time_s), _walking(street, around_m, time_s)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *groups, _staged(street, time_s))


def bodies(objects: Objects) -> tuple[Solids, Solids, Solids]:
    """The boxes of vehicles' bodies and of cars' cabins, and the ellipsoids that stand for people."""
    boxes, truck = objects.boxes, (objects.label == TRUCK)[:, None]

    def part(centre: Array, share: Array, valid: Array) -> Solids:
        size_m = boxes.size_m - 2 * _MARGIN_M
        centre_m = transform(boxes.world_from_box, centre * size_m)
        return Solids(boxes.world_from_box.at[:, :3, 3].set(centre_m), share * size_m, boxes.valid & valid)

    vehicle = objects.label != PEDESTRIAN
    lower = part(jnp.array([0, 0, -0.16]), jnp.array([1, 1, 0.5]), vehicle)
    cabin_centre = jnp.where(truck, jnp.array([-0.05, 0, 0.28]), jnp.array([-0.08, 0, 0.28]))
    upper = part(cabin_centre, jnp.where(truck, jnp.array([0.9, 1, 0.44]), jnp.array([0.58, 0.88, 0.44])), vehicle)
    holds, cabins = (upper._replace(valid=upper.valid & own[:, 0]) for own in (truck, ~truck))
    return joined(lower, holds), cabins, part(jnp.zeros(3), jnp.ones(3), ~vehicle)
