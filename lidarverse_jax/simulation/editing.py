"""A recorded drive with objects inserted, removed or moved. Every point that the edit does not touch stays as it is."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from lidarverse_data.calibration import sensor_of
from lidarverse_data.compensation import as_measured, as_recorded
from lidarverse_data.drive import Drive, briefly
from lidarverse_data.edits import Changes, Edit, edited, placed
from lidarverse_data.errors import InputError
from lidarverse_data.geometry import in_range, lift_components, look_up, to_world
from lidarverse_data.poses import Components, Pose, Sweep, components, from_euler, invert
from lidarverse_data.scan import Scan
from lidarverse_data.scene import CLASSES, overlapping
from lidarverse_data.selection import Selection, describe
from lidarverse_data.sensor import Sensor
from lidarverse_jax.memory.hash_table import power_of_two
from lidarverse_jax.models import codec
from lidarverse_jax.raycasting.fusion import fuse
from lidarverse_jax.raycasting.raycast import Cast, Image, Mask, Raycaster
from lidarverse_jax.raycasting.sources import finest
from lidarverse_jax.rendering import shapes, solids
from lidarverse_jax.rendering.layout import BoxSlots
from lidarverse_jax.rendering.shading import shade_of, shaded, shaded_image, to_intensity, to_shade
from lidarverse_jax.simulation import tasks
from lidarverse_jax.simulation.frames import Frame, frames_of, stack_boxes, stack_shapes, stack_sweeps
from lidarverse_jax.simulation.routes import understood, with_moving_tracks
from lidarverse_jax.simulation.simulator import Simulator
from lidarverse_jax.simulation.step import Draft
from lidarverse_jax.weights.package import Model

_AROUND_FRAMES = 10  # before and after the selection, in which fusion looks for what an object hid
_MAX_BOXES = 512


class _Stage(NamedTuple):
    """One edited frame, about its own sensor."""

    sweeps: Sweep
    boxes: BoxSlots
    shapes: shapes.Shapes
    sensor_m: Float[np.ndarray, "1 3"]  # at the scan's pose
    true_sweeps: Sweep


def _stage(frame: Frame, true: Frame, pose: Pose, edit: Edit, reach_m: float) -> _Stage:
    """Boxes that had a shape before are not held to it again."""
    boxes, voids = edited(frame.boxes, [edit])
    origin_m, is_new = frame.sweep.world_from_start[:3, 3], np.isin(boxes.track, [*edit.inserted.track, *edit.moved_m])
    slots = stack_boxes([frame._replace(boxes=boxes[~is_new])], origin_m, reach_m, _MAX_BOXES)
    new = stack_shapes([frame._replace(boxes=boxes[is_new])], [voids], origin_m, reach_m)
    sensor_m = (pose[None, :3, 3] - origin_m).astype(np.float32)
    return _Stage(stack_sweeps([frame], origin_m), slots, new, sensor_m, stack_sweeps([true], origin_m))


def _first(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[0], tree)


@jax.jit
def _compiled_whose(stage: _Stage, point_m: Components) -> Bool[jax.Array, "3 n"]:
    _, others, (new, _, voids), sensor_m, _ = _first(stage)
    has_left = voids.grown(shapes.VOID_MARGIN_M, shapes.VOID_CLEARANCE_M).holding(point_m) >= 0
    is_new, sight = new.holding(point_m) >= 0, solids.Rays(sensor_m, jnp.stack(point_m, axis=-1) - sensor_m)
    return jnp.array([has_left & (others.holding(point_m) < 0), is_new, (shapes.to_cores(sight, new) < 1) & ~is_new])


@functools.partial(jax.jit, static_argnums=0)
def _distances(sensor: Sensor, stage: _Stage) -> Float[jax.Array, "3 h w"]:
    """How far each ray goes to a void, to a new box, and to either with its margin."""
    sweep, _, (new, _, voids), *_ = _first(stage)
    rays, both = solids.world_rays(sensor, sweep), jax.tree.map(lambda *x: jnp.concatenate(x), new, voids)
    each = voids, new, both.grown(shapes.VOID_MARGIN_M, 0.0)
    return jnp.array([solids.cast(rays, solids.unit_cube, b.world_from_box, b.size_m, b.valid) for b in each])


def _whose(stage: _Stage, point_m: Components) -> Bool[np.ndarray, "3 *n"]:
    """Which points are of an object that has left, which lie in a new one's box, and which behind it.

    The last is as the scan's user sees it, from its pose: the beams start elsewhere, and move during the sweep.
    """
    count = point_m[0].size  # padded, to share compilations
    padded = tuple(np.pad(np.float32(part).ravel(), (0, power_of_two(count) - count)) for part in point_m)
    return np.asarray(_compiled_whose(stage, padded))[:, :count].reshape(3, *point_m[0].shape)


class _Original(NamedTuple):
    """A frame's scan as it was measured, on the output's grid."""

    stage: _Stage
    scan: Scan
    row: np.ndarray
    column: np.ndarray
    range_m: np.ndarray  # of each point; infinite outside the sensor's fan
    has_left: np.ndarray
    is_behind: np.ndarray

    @classmethod
    def of(cls, sensor: Sensor, stage: _Stage, scan: Scan) -> "_Original":
        pixel = look_up(sensor, components(scan.points_m.astype(np.float32)))
        when = np.float32(sensor.sweep_fraction(pixel.column) if scan.time_s is None else scan.time_s * sensor.rate_hz)
        # A label may fit the points as they are stored, or where they truly were.
        each = (to_world(_first(own), when, components(scan.points_m)) for own in (stage.sweeps, stage.true_sweeps))
        stored, true = (_whose(stage, world_m) for world_m in each)
        range_m = np.where(pixel.in_fan, pixel.range_m, np.inf)
        return cls(stage, scan, pixel.row, pixel.column, range_m, stored[0] | true[0], stored[2])

    def extreme_m(self, sensor: Sensor, which: np.ndarray, pick: np.ufunc, otherwise: float) -> Image:
        """Several points may share a pixel."""
        image, which = np.full(sensor.shape, otherwise, np.float32), which & np.isfinite(self.range_m)
        pick.at(image, (self.row[which], self.column[which]), self.range_m[which])
        return image


def _changed(sensor: Sensor, original: _Original, cast: Cast | None, made_m: Image) -> tuple[Image, Mask, Image]:
    """The new returns, shaded; which of them were measured; and beyond what range old points are hidden."""
    stage, kept = original.stage, ~original.has_left
    nearest_m, farthest_m = (
        original.extreme_m(sensor, kept, np.minimum, np.inf),
        original.extreme_m(sensor, kept, np.maximum, 0),
    )
    void_m, box_m, _ = np.asarray(_distances(sensor, stage))
    # A dark or glassy object left no point on some of the rays that it stopped.
    uncovered = np.isinf(nearest_m) & (np.isfinite(void_m) | (original.extreme_m(sensor, ~kept, np.maximum, 0) > 0))

    def whose(range_m: Image) -> Bool[np.ndarray, "3 h w"]:
        return (range_m > 0) & _whose(stage, lift_components(sensor, _first(stage.sweeps), range_m))

    proposed_m, measured = made_m * (uncovered | whose(made_m)[1]), np.zeros(sensor.shape, bool)
    if cast is not None:
        cast_m = shaded(cast.range_m, 0 if cast.intensity is None else to_shade(cast.intensity))
        is_used = whose(cast_m)[1] | (uncovered & ~whose(proposed_m)[1])
        proposed_m, measured = np.where(is_used, cast_m, proposed_m), is_used & cast.measured
        uncovered &= ~cast.shut
    proposed_m = np.where(proposed_m < np.where(farthest_m > 0, farthest_m, np.inf), proposed_m, 0)
    # Objects are held to their shapes against what is there now, old or new.
    scene_m = np.where(proposed_m > 0, proposed_m, farthest_m)
    final_m = np.asarray(shapes.compiled_enforce(sensor, stage.sweeps, scene_m[None], stage.shapes, stage.boxes)[0])
    is_changed = (uncovered | np.isfinite(box_m)) & ((proposed_m > 0) | (final_m != scene_m))
    added_m = final_m * (is_changed & in_range(sensor, final_m) & (final_m < nearest_m) & ~whose(final_m)[2])
    return added_m, measured & (final_m == scene_m), np.where(is_changed, np.where(final_m > 0, final_m, box_m), np.inf)


def _composed(
    plan: Drive, position: int, recorded: Scan, original: _Original, cast: Cast | None, made_m: Image
) -> Scan:
    sensor = sensor_of(plan)
    added_m, measured, hidden_m = _changed(sensor, original, cast, made_m)
    added, seen = Scan.from_range_image(sensor, added_m, measured=False), added_m > 0
    intensity = to_intensity(shade_of(added_m[seen]))
    added = as_recorded(plan, dataclasses.replace(added, intensity=intensity, measured=measured[seen]), position)
    fired_s = (sensor.sweep_fraction(original.column) / sensor.rate_hz).astype(np.float32)
    old = dataclasses.replace(
        recorded,
        row=original.row.astype(np.int16),
        column=original.column.astype(np.int16),
        time_s=fired_s if original.scan.time_s is None else original.scan.time_s,
        measured=np.ones(len(recorded), bool) if recorded.measured is None else recorded.measured,
    )
    is_hidden = np.isfinite(original.range_m) & (original.range_m > hidden_m[original.row, original.column])
    kept = {
        name: x for name, x in vars(old[~original.has_left & ~original.is_behind & ~is_hidden]).items() if x is not None
    }
    return Scan(**{name: np.concatenate([x, vars(added)[name].astype(x.dtype)]) for name, x in kept.items()})


def _generated(
    model: Model, route: Drive, edit: Edit, originals: Iterator[_Original], options: tasks.Options
) -> Iterator[Scan]:
    sensor = sensor_of(route)
    simulator = Simulator(model, sensor=sensor)
    config = simulator.config.mounted_like(sensor)

    def draft(original: _Original) -> Draft:
        range_m = codec.image_of(config, original.scan[~original.has_left], sensor)
        return Draft._make((range_m, np.isfinite(_distances(config.sensor, original.stage)[2])))

    state, drafts = simulator.reset(options.seed), map(draft, originals)
    state = state._replace(course=state.course._replace(sensor=sensor, pose_phase=route.pose_phase, edits=(edit,)))
    controls = tasks.whole_blocks(simulator, route, 0, route.map, options)
    return simulator.scans(state, controls, drafts)


def _collisions(plan: Drive, new: list[str]) -> list[str]:
    """An edit is made as it was asked for, even where it puts an object into another."""
    met: dict[tuple[str, str], list[int]] = {}
    for frame, pose, boxes in zip(plan.frames, plan.path()[0], plan.boxes or (), strict=True):
        ego = from_euler(np.zeros(3), np.deg2rad(sensor_of(plan).forward_deg))
        local, names = np.array([ego, *invert(pose) @ boxes.world_from_box]), ["the ego vehicle", *boxes.track]
        sizes_m = np.array([CLASSES["car"].size_m, *boxes.size_m])[:, :2]
        meets = overlapping(local[:, :2, 3], np.arctan2(local[:, 1, 0], local[:, 0, 0]), sizes_m)
        for i, j in np.argwhere(meets & np.isin(names, new)[:, None]):
            met.setdefault((names[i], names[j]), []).append(frame)
    return [f"Track {a} overlaps {b} in frames {briefly(frames)}." for (a, b), frames in met.items()]


def editing(
    model: Model, drive: Drive, frames: Selection, changes: Changes, options: tasks.Options = tasks.Options()
) -> tuple[Drive, Iterator[Scan]]:
    """All of the result but its scans, and then those."""
    if options.sensor is not None:
        raise InputError("An edit keeps the drive's own points, so it takes no other sensor. Resimulate its output.")
    wanted = drive.select(frames).frames
    first, stop = drive.frames.index(wanted[0]), drive.frames.index(wanted[-1]) + 1
    fusing = options.fuse or model.config is None
    around = _AROUND_FRAMES * (fusing and bool(changes.remove or changes.move))
    span, read = drive.frames[first:stop], drive.frames[max(first - around, 0) : stop + around]
    drive, _ = understood(drive, read, read, None, None)
    recorded = drive.select(span)
    opening = recorded.evidence(span[0])
    edit = placed(changes, recorded.select(wanted).boxes or (), recorded.path()[0][0], opening.points_m)
    sensor = finest(sensor_of(drive), opening)
    # A detector takes points as they are stored. So unless they are compensated, new objects are drawn in an instant.
    phase = recorded.pose_phase if recorded.compensated else None
    route = dataclasses.replace(as_measured(recorded), sensor=sensor, pose_phase=phase)
    given = frames_of(route.sweeps(), route.boxes)
    whole = dataclasses.replace(recorded, sensor=sensor, boxes=tuple(edited(own.boxes, [edit])[0] for own in given))
    record = tasks.run_record(model, route, sensor, options) | {"task": "edit", "edit": edit.to_json()}
    record |= {"frames": describe(wanted), "fused": bool(model.config and fusing), "resampled_from": None}
    plan = dataclasses.replace(whole.select(wanted), scan=tasks.not_made, format="lidarverse", run=record)

    def scans() -> Iterator[Scan]:
        each = zip(given, frames_of(recorded.sweeps(), None), route.path()[0], strict=True)
        stages = (_stage(*own, edit, sensor.max_range_m + 10) for own in each)
        originals: Iterator[_Original] = map(_Original.of, itertools.repeat(sensor), stages, map(route.evidence, span))
        made: Iterator[Scan | None] = itertools.repeat(None)
        if model.config:
            originals, again = itertools.tee(originals)
            made = _generated(model, route, edit, again, options)
        caster = None
        if around:
            sources = with_moving_tracks(as_measured(drive.select(read)), [*edit.removed, *edit.moved_m])
            caster = Raycaster(sources, whole, edit.removed)
        for position, (frame, original, generated) in enumerate(zip(route.frames, originals, made, strict=False)):
            if frame in plan.frames:
                cast = caster.cast(position) if caster else None
                cast = fuse(caster, position, cast, generated) if caster and cast and generated else cast
                made_m = shaded_image(generated, sensor) if generated else np.zeros(sensor.shape, np.float32)
                yield _composed(whole, position, recorded.scan(frame), original, cast, made_m)

    return plan.noting(*_collisions(plan, [*edit.inserted.track, *edit.moved_m])), scans()
