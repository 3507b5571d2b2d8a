"""Where rays meet the surfaces that observed scans saw. Pure functions of fixed shapes.

Each view proposes depths for a ray, from the planes of its points that land nearby. Every view then testifies on each
depth: it saw a surface there, saw through it, or could not see. So an edge stays where the closest rays put it, and
what has since moved away is outvoted.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lidarverse_data.geometry import Pixel, in_range, lift_components, project, to_world
from lidarverse_data.poses import Components, Sweep, components, dot, rotate, transform
from lidarverse_data.sensor import Sensor
from lidarverse_jax.rendering.loops import if_needed
from lidarverse_jax.rendering.points import shifted
from lidarverse_jax.rendering.solids import ray_components

Image = Float[Array, "h w"]
Layers = Float[Array, "layers h w"]

INDEX_BITS = 19  # of a view's pixels, which share a word with the key that they are sorted by
DARK = -1.0  # the intensity of a surface that gives no return
_NONE = 2**31 - 1
_DEPTHS = 4  # that are tested for each ray
_IN_LINE, _STEEPEST = 0.98, 3.0  # chords are of one surface if their cosine is over this, or their length under this
_PLANE_REACH = 0.2  # how far from its point a plane is believed, as a share of the range
_SILENCE = 0.1  # what a ray with no return counts for against a surface, which may only be dark


class View(NamedTuple):
    """One observed scan, on a grid as fine as it was fired."""

    sweep: Sweep
    range_m: Image
    point_m: Components
    normal: Components  # away from the sensor
    intensity: Image
    actor: Int[Array, "h w"]  # 0 for what stands still


class Depths(NamedTuple):
    range_m: Layers  # infinite where there is none
    intensity: Layers
    weight: Layers


class Testimony(NamedTuple):
    surface: Layers
    through: Layers
    silence: Layers


def _minus(a: Components, b: Components) -> Components:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


def _scaled(a: Components, by: Array | float) -> Components:
    return a[0] * by, a[1] * by, a[2] * by


def _length(a: Components) -> Array:
    return jnp.sqrt(dot(a, a))


def _beside(a: Components, rows: int, columns: int) -> Components:
    return jax.tree.map(lambda part: shifted(part, rows, columns), a)


def _at(a: Components, index: Array) -> Components:
    return jax.tree.map(lambda part: jnp.asarray(part).ravel().at[index].get(mode="clip"), a)


def _off_ray_rad(sensor: Sensor, pixel: Pixel) -> Array:
    ray = _at(components(sensor.rays), pixel.row * sensor.columns + pixel.column)
    return _length(_minus(_scaled(pixel.from_origin_m, 1 / pixel.range_m), ray))


def _tangent(
    range_m: Image, point_m: Components, ray: Components, step: tuple[int, int], flat: Components
) -> Components:
    """Along the chords to either neighbour that cross no depth edge. With none, the surface faces the ray."""
    sides = step, (-step[0], -step[1])
    spacing_m = range_m * jnp.maximum(*(_length(_minus(_beside(ray, *side), ray)) for side in sides))
    chords = [_minus(_beside(point_m, *side), point_m) for side in sides]
    lengths_m = [_length(chord) * (shifted(range_m, *side) > 0) for chord, side in zip(chords, sides, strict=True)]
    units = [_scaled(chord, jnp.where(m > 1e-4, 1 / m, 0)) for chord, m in zip(chords, lengths_m, strict=True)]

    def trusted(side: tuple[int, int], unit: Components, length_m: Image) -> Components:
        in_line = jnp.maximum(-dot(*units), dot(unit, _beside(unit, *side))) > _IN_LINE
        return _scaled(unit, (in_line | (length_m < _STEEPEST * spacing_m + 0.05)) / (length_m**2 + 1e-3))

    along = _minus(*map(trusted, sides, units, lengths_m))
    return jax.tree.map(lambda own, other: jnp.where(_length(along) > 1e-9, own / _length(along), other), along, flat)


@functools.partial(jax.jit, static_argnums=0)
def view_of(sensor: Sensor, sweep: Sweep, range_m: Image, fired_m: Components, intensity: Image) -> View:
    """`fired_m` is each pixel's own point, which may lie a little off its ray."""
    point_m = to_world(sweep, sensor.sweep_fraction(np.arange(sensor.columns)).astype(np.float32), fired_m)
    x, y, z = ray = ray_components(sensor, sweep)[1]
    level = jnp.hypot(x, y) + 1e-9
    a = _tangent(range_m, point_m, ray, (0, 1), (y / level, -x / level, 0 * z))
    b = _tangent(range_m, point_m, ray, (1, 0), (z * x / level, z * y / level, -level))
    cross = a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]
    size = _length(cross) * jnp.where(dot(cross, ray) < 0, -1, 1)
    normal = jax.tree.map(lambda own, other: jnp.where(jnp.abs(size) > 0.05, own / size, other), cross, ray)
    return View(sweep, range_m, point_m, normal, intensity, jnp.zeros(sensor.shape, jnp.int32))


@functools.partial(jax.jit, static_argnums=0)
def with_actors(sensor: Sensor, view: View, actor: Int[Array, "h w"]) -> View:
    """Glass and dark paint give no return, but hide what is behind. So gaps in an actor become `DARK` parts of it."""
    own_m, rows = jnp.where(actor > 0, view.range_m, jnp.inf), max(sensor.rows // 4, 1)
    range_m, number = _bridged([own_m, actor], (1, 0), rows)
    is_dark = (view.range_m == 0) & jnp.isfinite(range_m)
    is_dark &= shifted(is_dark, 0, 1) & shifted(is_dark, 0, -1) & (shifted(is_dark, 1, 0) | shifted(is_dark, -1, 0))
    given = lift_components(sensor, view.sweep, jnp.where(is_dark, range_m, 0)), ray_components(sensor, view.sweep)[1]
    dark = View(view.sweep, range_m, *given, jnp.full(sensor.shape, DARK), number)
    return View(
        view.sweep, *jax.tree.map(functools.partial(jnp.where, is_dark), dark[1:], view._replace(actor=actor)[1:])
    )


def _landings(sensor: Sensor, sweep: Sweep, point_m: Components, drawn: Bool[Array, "h w"]) -> Int[Array, "2 g v"]:
    """For each ray, the point that lands closest to it and the one nearest the sensor; else a neighbour's."""
    pixel, count = project(sensor, sweep, point_m, jax.lax.fori_loop), sensor.rows * sensor.columns
    place = jnp.where(
        drawn & pixel.in_fan & in_range(sensor, pixel.range_m), pixel.row * sensor.columns + pixel.column, count
    )
    found = []
    for key, way in (2e5 * _off_ray_rad(sensor, pixel), 1), (600 * jnp.log1p(pixel.range_m), -1):
        packed = (jnp.clip(key, 0, 4000).astype(jnp.int32).ravel() << INDEX_BITS) + jnp.arange(key.size)
        landed = filled = jnp.full(count, _NONE).at[place.ravel()].min(packed, mode="drop").reshape(sensor.shape)
        for offset in (0, way), (0, -way), (way, 0), (-way, 0), (2 * way, 0), (-2 * way, 0):
            filled = jnp.where(filled == _NONE, shifted(landed, *offset), filled)
        found.append(jnp.where(filled == _NONE, -1, filled & (2**INDEX_BITS - 1)))
    return jnp.stack(found)


def _meetings(sensor: Sensor, sweep: Sweep, view: View, index: Array) -> tuple[Layers, Components]:
    """The range at which each ray meets its point's plane, and the way from there to the point."""
    origin_m, ray = ray_components(sensor, sweep)
    point_m, normal = _minus(_at(view.point_m, index), origin_m), _at(view.normal, index)
    own_m, plane_m = _length(point_m), dot(normal, point_m) / dot(normal, ray)
    range_m = jnp.where(jnp.abs(plane_m - own_m) < _PLANE_REACH * own_m, plane_m, own_m)
    return range_m, _minus(point_m, _scaled(ray, range_m))


@functools.partial(jax.jit, static_argnums=0)
def proposals(sensor: Sensor, sweep: Sweep, view: View, trust: float) -> Depths:
    index = _landings(sensor, sweep, view.point_m, (view.range_m > 0) & (view.actor == 0))
    range_m, miss_m = _meetings(sensor, sweep, view, index)
    return Depths(
        jnp.where(index < 0, jnp.inf, range_m), view.intensity.ravel()[index], trust / (dot(miss_m, miss_m) + 1e-3)
    )


@jax.jit
def distinct(each: list[Depths]) -> Depths:
    """The nearest surfaces along each ray, as the means of their proposals, and last the best supported of the rest."""
    range_m, intensity, weight = (jnp.concatenate(parts) for parts in zip(*each, strict=True))
    found = []
    for number in range(_DEPTHS):
        weight = jnp.where(jnp.isfinite(range_m), weight, 0)
        chosen_m = jnp.where(weight >= weight.max(axis=0) * (number == _DEPTHS - 1), range_m, jnp.inf).min(axis=0)
        alike = jnp.abs(range_m - chosen_m) < 0.15 + 0.035 * chosen_m
        total, *sums = (jnp.where(alike, weight * value, 0).sum(axis=0) for value in (1, range_m, intensity))
        found.append(
            Depths(jnp.where(total > 0, sums[0] / total, jnp.inf), jnp.where(total > 0, sums[1] / total, 0), total)
        )
        range_m = jnp.where(alike, jnp.inf, range_m)
    return jax.tree.map(lambda *layers: jnp.stack(layers), *found)


@functools.partial(jax.jit, static_argnums=(0, 1))
def testimony(
    sensor: Sensor, source: Sensor, sweep: Sweep, range_m: Layers, view: View, trust: float, slack_m: float
) -> Testimony:
    """A view's word counts by how closely its own ray passed."""
    proposed = jnp.isfinite(range_m) & (range_m > 0)
    point_m = lift_components(sensor, sweep, jnp.where(proposed, range_m, 10))
    pixel = project(source, view.sweep, point_m, jax.lax.fori_loop)
    index, looked = pixel.row * source.columns + pixel.column, proposed & pixel.in_fan & in_range(source, pixel.range_m)
    seen_m, before_m = (
        view.range_m.ravel()[index],
        dot(_at(view.normal, index), _minus(_at(view.point_m, index), point_m)),
    )
    weight = looked * trust / ((pixel.range_m * _off_ray_rad(source, pixel)) ** 2 + 0.05**2)
    on = (jnp.abs(before_m) < slack_m * (1 + 0.06 * pixel.range_m)) & (
        jnp.abs(seen_m - pixel.range_m) < _PLANE_REACH * seen_m
    )
    through = ~on & (seen_m > pixel.range_m) & (before_m > 0)
    silent = (seen_m == 0) & (pixel.range_m < 1.5 * range_m + 15)  # from much farther, even a road may give no return
    return Testimony(weight * (on & (view.actor.ravel()[index] == 0)), weight * through, weight * silent)


def _bridged(layers: list[Image], step: tuple[int, int], reach: int) -> list[Image]:
    """Across a gap of few pixels within one surface, along which inverse range is linear. The first layer is range."""
    sides = []
    for way in 1, -1:
        found, away = layers, jnp.zeros_like(layers[0])
        for count in range(1, reach + 1):
            is_open = jnp.isinf(found[0])
            beside = (shifted(layer, way * count * step[0], way * count * step[1]) for layer in layers)
            found, away = [jnp.where(is_open, *pair) for pair in zip(beside, found, strict=True)], away + is_open
        sides.append((found, away))
    (a, a_away), (b, b_away) = sides
    joined = jnp.isinf(layers[0]) & (jnp.abs(a[0] - b[0]) < 0.025 * (a_away + b_away) * jnp.minimum(a[0], b[0]))
    between = [(a_away + b_away) / (b_away / a[0] + a_away / b[0]), *a[1:]]
    return [jnp.where(joined, *pair) for pair in zip(between, layers, strict=True)]


def _closed(reach: int, *layers: Image) -> list[Image]:
    """A surface that is seen from nearer than it was measured has gaps between its points."""
    found = list(layers)
    for step in (0, 1), (1, 0):  # behind a branch, or XLA computes the layers again for each shift of them
        bridge = functools.partial(_bridged, step=step, reach=reach)
        found = if_needed(jnp.isfinite(found[0]).any(), bridge, found)
    return found


@jax.jit
def verdict(depths: Depths, each: list[Testimony]) -> list[Image]:
    """Range and intensity at the median of where a ray stops, with each depth as opaque as the views agree on it."""
    said = jax.tree.map(lambda *words: sum(words), *each)
    stopped = 1 - jnp.cumprod(1 - said.surface / (said.surface + said.through + _SILENCE * said.silence + 1e-9), axis=0)
    layer = jnp.argmax(stopped >= stopped[-1] / 2, axis=0)[None]
    range_m, intensity = (jnp.take_along_axis(part, layer, axis=0)[0] for part in depths[:2])
    is_agreed = stopped[-1] > 0.3 + 0.006 * range_m  # a stray point is the worse the farther it lies
    return _closed(3, jnp.where(is_agreed, range_m, jnp.inf), intensity)


@functools.partial(jax.jit, static_argnums=(0, 1))
def actors(
    sensor: Sensor, source: Sensor, sweep: Sweep, view: View, moves: Float[Array, "actors 4 4"], drawn: Array
) -> list[Image]:
    """The range, intensity and number of a view's actors, each moved rigidly. A point covers what its own pixel did."""
    move = moves[view.actor]
    view = view._replace(point_m=transform(move, view.point_m), normal=rotate(move, view.normal))
    index = _landings(sensor, sweep, view.point_m, (view.range_m > 0) & drawn[view.actor])[1]
    range_m, _ = _meetings(sensor, sweep, view, index)
    origin_m, ray = ray_components(sensor, sweep)
    point_m = _minus(_at(view.point_m, index), origin_m)
    x, y, z = _minus(point_m, _scaled(ray, dot(point_m, ray)))
    tall_rad, reach_m = np.abs(np.gradient(source.elevation_rad))[:, None], 0.6 * view.range_m
    wide_m, tall_m = ((reach_m * rad).ravel()[index] for rad in (2 * np.pi / source.columns, tall_rad))
    covered = (
        (index >= 0) & (jnp.hypot(x, y) < wide_m + range_m * np.pi / sensor.columns) & (jnp.abs(z) < tall_m + 0.03)
    )
    return _closed(6, jnp.where(covered, range_m, jnp.inf), view.intensity.ravel()[index], view.actor.ravel()[index])
