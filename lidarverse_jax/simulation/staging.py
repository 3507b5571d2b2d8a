"""From a scene graph to a scene: boxes with trajectories and shapes, and the ego vehicle's path."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from lidarverse_data.drive import Drive, no_scans
from lidarverse_data.errors import InputError, require_seed
from lidarverse_data.poses import from_euler
from lidarverse_data.scene import CLASSES, Boxes, overlapping
from lidarverse_data.selection import Selection, frame_numbers
from lidarverse_data.sensor import Sensor
from lidarverse_jax.language.graphs import SceneGraph
from lidarverse_jax.language.relations import broken
from lidarverse_jax.models.codec import Variables
from lidarverse_jax.models.layout import (
    MOTIONS,
    NUMBERS,
    RELATIONS,
    SLOTS,
    STEP_S,
    STEPS,
    Graph,
    Layout,
    LayoutConfig,
    LayoutFlow,
)
from lidarverse_jax.weights.package import Model

_CANDIDATES, _ROUNDS = 16, 12
_SENSOR_HEIGHT_M = 1.85
_STILL_M = 0.1  # in a step; an object that moves less keeps its heading


@functools.partial(jax.jit, static_argnums=(0, 1))
def sample_layouts(config: LayoutConfig, count: int, variables: Variables, graph: Graph, key: Array) -> Layout:
    graphs = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), graph)

    def descend(step: Array, x: Array) -> Array:
        velocity: Any = LayoutFlow(config).apply(
            variables, x, jnp.full(count, 1 - step / config.sampling_steps), graphs
        )
        return x - velocity / config.sampling_steps

    made = Layout.from_numbers(
        jax.lax.fori_loop(0, config.sampling_steps, descend, jax.random.normal(key, (count, SLOTS, NUMBERS)))
    )
    stands = jnp.linalg.norm(made.steps_m.sum(axis=-2), axis=-1) < 0.5
    return made._replace(  # the ego vehicle's box is given
        foot_m=made.foot_m.at[..., 2].max(0).at[:, 0].set(0),
        size_m=made.size_m.at[:, 0].set(jnp.array(CLASSES["car"].size_m)),
        yaw_rad=made.yaw_rad.at[:, 0].set(0),
        steps_m=made.steps_m * ~stands[..., None, None],
    )


def _ways(
    layout: Layout, times_s: Float[np.ndarray, " t"]
) -> tuple[Float[np.ndarray, "t m 2"], Float[np.ndarray, "t m"]]:
    """Places and headings at times from 0 on. Velocity changes smoothly between steps, and stays after the last."""
    steps_m, middles_s = np.asarray(layout.steps_m, float) @ [1, 1j], (np.arange(STEPS) + 0.5) * STEP_S
    step_m = np.array([np.interp(times_s, middles_s, own) for own in steps_m]).T
    way_m = np.cumsum(np.diff(times_s, prepend=0)[:, None] * step_m / STEP_S, axis=0) * np.exp(1j * layout.yaw_rad)
    newest = np.maximum.accumulate((np.abs(step_m) >= _STILL_M) * np.arange(len(times_s))[:, None], axis=0)
    turn_rad = np.take_along_axis(np.angle(step_m) * (times_s > 0)[:, None], newest, axis=0)
    turn_rad *= np.minimum(times_s / middles_s[0], 1)[:, None]
    place_m = np.add(layout.foot_m[:, :2], np.stack([way_m.real, way_m.imag], axis=-1))
    return place_m, np.add(layout.yaw_rad, turn_rad)


def _chosen(model: Model, graph: Graph, times_s: np.ndarray, seed: int) -> Layout:
    """Of the samples in which no boxes ever overlap, the first that obeys the most."""
    if model.config is None or model.config.layout is None:
        raise InputError(f"{model.name} was not trained to make layouts. Take them from mini.")
    count, best, fewest = int(graph.valid.sum()), None, np.inf
    for number in range(_ROUNDS):
        key = jax.random.fold_in(jax.random.key(seed), number)
        layouts = sample_layouts(model.config.layout, _CANDIDATES, model.networks["layout"], graph, key)
        faults = sum(np.reshape(part, (_CANDIDATES, -1)).sum(axis=1) for part in _broken(graph, layouts))
        for index in np.argsort(faults, kind="stable"):
            layout = Layout._make(np.asarray(part)[index, :count] for part in layouts)
            if faults[index] < fewest and not overlapping(*_ways(layout, times_s), layout.size_m[:, :2]).any():  # type: ignore[index]
                best, fewest = layout, faults[index]  # type: ignore[index]
        if fewest == 0 or (best is not None and number >= 2):
            break
    if best is None:
        raise InputError(
            f"Boxes overlap within {times_s[-1]:.0f} s in each of {_ROUNDS * _CANDIDATES} layouts. "
            "Ask for fewer objects or frames, or for objects that stand still."
        )
    return best


_broken = jax.jit(broken)


def stage(model: Model, graph: SceneGraph, frames: Selection, sensor: Sensor, seed: int = 0) -> Drive:
    """A scene with no scans and no map, to generate along. The graph describes frame 0."""
    wanted, slots = frame_numbers(frames), graph.slots()
    require_seed(seed)
    times_s = np.arange(wanted[-1] + 1) / sensor.rate_hz
    layout, count = _chosen(model, slots, times_s, seed), len(graph.ids)
    place_m, yaw_rad = (part[wanted[0] :] for part in _ways(layout, times_s))
    height_m = np.broadcast_to([_SENSOR_HEIGHT_M, *(layout.foot_m[1:, 2] + layout.size_m[1:, 2] / 2)], yaw_rad.shape)
    yaw_rad[:, 0] -= np.deg2rad(sensor.forward_deg)
    poses = from_euler(np.concatenate([place_m, height_m[..., None]], axis=-1), yaw_rad)
    tracks, labels = tuple(graph.ids[1:]), tuple(node.kind for node in graph.objects)
    size_m, shape, moving = np.float64(layout.size_m[1:]), np.float64(layout.shape[1:]), layout.steps_m[1:].any((1, 2))
    boxes = tuple(Boxes(own[1:], size_m, tracks, labels, moving, shape) for own in poses)  # type: ignore[arg-type]

    used = slots._replace(motion=slots.motion[:count], edges=slots.edges[:count, :count])
    edges, motions = (np.argwhere(part) for part in _broken(used, layout))
    missed = [f"{graph.ids[a]} {RELATIONS[relation]} {graph.ids[b]}" for a, b, relation in edges]
    missed += [f"{graph.ids[a]} {MOTIONS[used.motion[a]]}" for (a,) in motions]
    notes = [f"Not understood, and left out: {', '.join(graph.not_understood)}."] * bool(graph.not_understood)
    notes += [f"No layout was found that also obeys: {'; '.join(missed)}."] * bool(missed)
    numbers, name = tuple(range(wanted[0], wanted[-1] + 1)), f"layout {seed} of {model.name}"
    scene = Drive(
        numbers,
        no_scans(name),
        poses[:, 0],
        times_s[wanted[0] :],
        sensor,
        boxes,
        None,
        0.0,
        source=name,
        has_scans=False,
        compensated=True,
    )
    return scene.noting(*notes)
