"""What stands still along a street: pavements, buildings, walls, poles and trees, and the map of its lines."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Complex, Float

from lidarverse_data.poses import from_euler, transform
from lidarverse_jax.rendering.layout import Segments
from lidarverse_jax.streets.road import (
    KERB_M,
    LOT_M,
    LOTS_PER_BLOCK,
    Scalar,
    Street,
    between,
    draws,
    ground_m,
    locate,
    lots_around,
    on_side,
    road_place,
    side_street,
)

_SIDE_STREET_M = 56.0
_FOOTING_M = 4.0


class Solids(NamedTuple):
    world_from_solid: Float[Array, "m 4 4"]
    size_m: Float[Array, "m 3"]
    valid: Bool[Array, " m"]


def solids(
    centre_m: Array, yaw_rad: Array, size_m: tuple[Array | float, ...], valid: Array, pitch_rad: Array | float = 0.0
) -> Solids:
    sizes = jnp.stack([jnp.broadcast_to(side, valid.shape) for side in size_m], axis=-1)
    poses = jnp.broadcast_to(from_euler(centre_m, yaw_rad, pitch_rad), (*valid.shape, 4, 4))
    return Solids(poses.reshape(-1, 4, 4), sizes.reshape(-1, 3), valid.ravel())


def joined(*groups: Solids) -> Solids:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *groups)


def _strip(
    start_m: Array,
    end_m: Array,
    to_left_m: Array,
    depth_m: Array,
    height_m: Array | float,
    valid: Array,
    upright: bool = False,
) -> Solids:
    """A box along a line on the ground, with its middle `to_left_m` beside it. Its footing reaches into a slope."""
    run_m = end_m - start_m
    yaw, length_m = jnp.arctan2(run_m[..., 1], run_m[..., 0]), jnp.hypot(run_m[..., 0], run_m[..., 1])
    pitch = 0.0 if upright else -jnp.arctan2(run_m[..., 2], length_m)
    offset_m = jnp.stack(jnp.broadcast_arrays(length_m / 2, to_left_m, (height_m - _FOOTING_M) / 2), axis=-1)
    centre_m = transform(from_euler(start_m, yaw, pitch), offset_m)
    return solids(centre_m, yaw, (length_m / jnp.cos(pitch), depth_m, height_m + _FOOTING_M), valid, pitch)


def _along(street: Street, start_m: Array, length_m: Array | float, left_m: Array) -> tuple[Array, Array]:
    return locate(street, start_m, left_m)[0], locate(street, start_m + length_m, left_m)[0]


def _side_kerbs(street: Street, along_m: Scalar) -> tuple[Array, Array, Array, Array]:
    """Each side street's kerbs: their two ends, the side of their pavements, and whether they are there."""
    first_block = -(-lots_around(along_m)[0] // LOTS_PER_BLOCK)
    lot = (first_block + jnp.arange(4)[:, None]) * LOTS_PER_BLOCK
    side, edge = on_side(lot)[1], jnp.arange(2)[:, None, None]
    start_m = locate(street, (lot + edge) * LOT_M, side * street.kerb_offset_m)[0]
    heading = locate(street, (lot + 0.5) * LOT_M, side)[1]
    outward = side[..., None] * jnp.stack([-jnp.sin(heading), jnp.cos(heading), 0 * heading], axis=-1)
    there = jnp.broadcast_to(side_street(street, lot), (2, *side.shape))
    end_m = start_m + _SIDE_STREET_M * outward
    return start_m, end_m.at[..., 2].set(ground_m(street, end_m[..., 0], end_m[..., 1])), side * (1 - 2 * edge), there


def on_road(street: Street, along_m: Scalar, place_m: Complex[Array, "*n"]) -> Bool[Array, "*n"]:
    """Whether places, as x + iy, lie between the kerbs of the street or of a side street that is near `along_m`."""
    start_m, end_m, _, there = _side_kerbs(street, along_m)
    start_m, end_m = (own[..., 0] + 1j * own[..., 1] for own in (start_m, end_m))
    seen_m, mouth_m = (
        (own - start_m[0]) / jnp.sign(end_m[0] - start_m[0]) for own in (place_m[..., None, None], start_m[1])
    )
    aside = there[0] & (seen_m.real > -2) & (jnp.abs(seen_m.imag / mouth_m.imag - 0.5) < 0.5)
    return aside.any(axis=(-2, -1)) | (
        jnp.abs(road_place(street, place_m.real, place_m.imag)[1]) < street.kerb_offset_m
    )


def _poles(street: Street, along_m: Scalar) -> tuple[Array, Array, Array]:
    lot = lots_around(along_m)[1::2]
    number, side = on_side(lot)
    there, place, height = draws(street, 1, number, 3)
    foot_m = locate(street, (lot + place) * LOT_M, side * (street.kerb_offset_m + 0.5))[0]
    return foot_m, between(height, 3, 8), there < 0.5


def _buildings(street: Street, along_m: Scalar) -> tuple[Solids, Solids]:
    """Each pair of lots has a building, or a garden wall, or nothing; and perhaps a second building further back."""
    lot = lots_around(along_m)[::2]
    number, side = on_side(lot)
    there, gap, setback, depth, height, wall, behind = draws(street, 2, number, 7)
    first_m = jnp.where(side_street(street, lot), LOT_M + street.pavement_m, 4 * gap**3)
    length_m = 2 * LOT_M - first_m - jnp.where(side_street(street, lot + 2), street.pavement_m, 0)
    edge_m = street.kerb_offset_m + street.pavement_m

    def row(offset_m: Array, depth_m: Array, height_m: Array, valid: Array) -> Solids:
        ends = _along(street, lot * LOT_M + first_m, length_m, side * offset_m)
        return _strip(*ends, side * depth_m / 2, depth_m, height_m, valid, upright=True)

    built, front_m = there < street.built, edge_m + street.setback_m * between(setback, 0.4, 1)
    front = row(front_m, between(depth, 7, 14), between(height**2, 4, 20), built)
    back = row(edge_m + between(setback, 22, 40), between(depth, 8, 16), between(height, 5, 15), behind < 0.45)
    walls = row(edge_m, jnp.float32(0.3), between(height, 0.8, 2.2), (wall < 0.3) & (~built | (front_m > edge_m + 3)))
    return joined(front, back), walls


def _clutter(street: Street, along_m: Scalar) -> tuple[Solids, Solids]:
    """Bins, posts and shelters on the pavement, and shrubs and hedges behind it."""
    lot = lots_around(along_m)
    number, side = on_side(lot)
    there, place, across, wide, high, grows, back, long = draws(street, 12, number, 8)
    paved, along_m = ~side_street(street, lot), (lot + place) * LOT_M
    width_m, height_m = between(wide**3, 0.12, 1.6), between(high**2, 0.9, 2.8)
    left_m = street.kerb_offset_m + between(across, 0.4 + width_m / 4, street.pavement_m)
    stood_m, heading = locate(street, along_m, side * left_m, height_m / 2)
    furniture = solids(
        stood_m, heading, (width_m, 0.1 + width_m / 2, height_m), paved & (there < street.nature.cluttered / 2)
    )
    left_m = street.kerb_offset_m + street.pavement_m + 0.7 + back**2 * street.setback_m
    size_m = between(long**2, 1.2, 7), between(wide, 1.1, 2), between(high, 1.4, 3.6)
    grown_m, heading = locate(street, (lot + 1 - place) * LOT_M, side * left_m, size_m[2] / 5)
    return furniture, solids(grown_m, heading, size_m, paved & (grows < street.nature.cluttered))


def fixtures(street: Street, along_m: Scalar) -> tuple[Solids, Solids]:
    """The boxes and the ellipsoids of foliage around a place."""
    lot = lots_around(along_m)
    number, side = on_side(lot)
    paved, width_m = ~side_street(street, lot), street.pavement_m
    kerb = _along(street, lot * LOT_M, LOT_M, side * street.kerb_offset_m)
    pavements = _strip(*kerb, side * width_m / 2, width_m, KERB_M, paved)
    start_m, end_m, inward, there = _side_kerbs(street, along_m)
    side_pavements = _strip(start_m, end_m, inward * width_m / 2, width_m, KERB_M, there)

    foot_m, height_m, there = _poles(street, along_m)
    poles = solids(foot_m.at[..., 2].add(height_m / 2), 0 * height_m, (0.22, 0.22, height_m), there)

    there, place, back, crown, trunk, bush = draws(street, 3, number, 6)
    offset_m = street.kerb_offset_m + between(back**2, 1, width_m + street.setback_m)
    crown_m, trunk_m = between(crown, 2.5, 6.5), jnp.where(bush < 0.3, 0, between(trunk, 2.2, 4))
    offset_m = jnp.where(bush < 0.3, offset_m + width_m + 1, offset_m)
    grows = paved & (there < street.wooded)
    foot_m, heading = locate(street, (lot + between(place, 0.2, 0.8)) * LOT_M, side * offset_m)
    trunks = solids(
        foot_m.at[..., 2].add(trunk_m / 2 + 0.25), heading, (0.35, 0.35, trunk_m + 0.5), grows & (trunk_m > 0)
    )
    crown_height_m = jnp.where(trunk_m > 0, 1.1, 0.6) * crown_m
    centre_m = foot_m.at[..., 2].add(trunk_m + jnp.where(trunk_m > 0, 0.5, 0.2) * crown_height_m)
    crowns = solids(centre_m, heading, (crown_m, jnp.where(trunk_m > 0, 1, 0.6) * crown_m, crown_height_m), grows)
    furniture, shrubs = _clutter(street, along_m)
    built = joined(pavements, side_pavements, poles, trunks, furniture, *_buildings(street, along_m))
    return built, joined(crowns, shrubs)


def map_lines(street: Street, along_m: Scalar) -> dict[str, Segments]:
    """The vector map around a place, by kind of line."""

    def segments(*groups: tuple[Array, Array, Array]) -> Segments:
        ends = [jnp.stack([start_m, end_m], axis=-2).reshape(-1, 2, 3) for start_m, end_m, _ in groups]
        valid = [jnp.broadcast_to(there, start_m.shape[:-1]).ravel() for start_m, _, there in groups]
        return Segments(jnp.concatenate(ends), jnp.concatenate(valid))

    lot, line = lots_around(along_m), jnp.arange(-1, 2)
    side, opening, half_m = on_side(lot)[1], side_street(street, lot), street.kerb_offset_m
    painted = (jnp.abs(line) < street.lanes) & ~opening.any(axis=1, keepdims=True)
    start_m, end_m, _, there = _side_kerbs(street, along_m)
    stripe_m = lot * LOT_M + jnp.array([0.5, 3.5])
    after_junction = side_street(street, lot - 1).any(axis=1, keepdims=True)
    foot_m, height_m, standing = _poles(street, along_m)
    return {
        "lane_line": segments((*_along(street, lot * LOT_M, LOT_M, line * street.lane_m), painted)),
        "road_edge": segments((*_along(street, lot * LOT_M, LOT_M, side * half_m), ~opening), (start_m, end_m, there)),
        "crosswalk": segments(
            (locate(street, stripe_m, -half_m)[0], locate(street, stripe_m, half_m)[0], after_junction)
        ),
        "pole": segments((foot_m, foot_m.at[..., 2].add(height_m), standing)),
    }
