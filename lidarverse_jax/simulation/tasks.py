"""Generation, forecasting and resimulation: three ways to choose a path and the evidence for one rollout."""

import dataclasses
import functools
import itertools
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from lidarverse_data import trajectory
from lidarverse_data.actions import Actions
from lidarverse_data.calibration import sensor_of
from lidarverse_data.compensation import as_measured, as_recorded
from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError, require_seed
from lidarverse_data.poses import from_euler, invert
from lidarverse_data.scan import Scan
from lidarverse_data.scene import Map
from lidarverse_data.selection import Selection, describe, frame_numbers
from lidarverse_data.sensor import Sensor, load_sensor
from lidarverse_data.trajectory import Poses
from lidarverse_jax.language.captions import Text, embedded
from lidarverse_jax.language.graphs import SceneGraph
from lidarverse_jax.language.prompts import parse_prompt
from lidarverse_jax.memory.hash_table import power_of_two
from lidarverse_jax.models.visibility import BLOCK_FRAMES
from lidarverse_jax.raycasting.fusion import fused
from lidarverse_jax.raycasting.raycast import Raycaster
from lidarverse_jax.raycasting.sources import KEPT_SCANS
from lidarverse_jax.rendering.resample import out_of_reach, resample
from lidarverse_jax.rendering.shading import scan_of, shaded_image
from lidarverse_jax.simulation.course import Controls
from lidarverse_jax.simulation.routes import (
    MAX_SHIFT_M,
    last_run,
    route_of,
    spanned,
    steered,
    understood,
    with_moving_tracks,
)
from lidarverse_jax.simulation.simulator import MAX_CACHE_VOXELS, Simulator
from lidarverse_jax.simulation.staging import stage
from lidarverse_jax.streets.drives import procedural_drive
from lidarverse_jax.weights.loading import load
from lidarverse_jax.weights.package import Model


class Rollout(NamedTuple):
    """A simulation that has not run yet."""

    plan: Drive  # all of the result but its scans
    generated: Callable[[], Iterator[Scan]] | None  # by the model alone, as a sensor would measure them
    caster: Callable[[], Raycaster] | None  # of the observed scans, if they are to be fused

    def scans(self) -> Iterator[Scan]:
        made = self.generated() if self.generated else None
        made = fused(self.caster, len(self.plan), made) if self.caster else made
        return (as_recorded(self.plan, scan, position) for position, scan in enumerate(made or ()))

    def run(self) -> Drive:
        return dataclasses.replace(self.plan, scan=dict(zip(self.plan.frames, self.scans(), strict=True)).__getitem__)


class Options(NamedTuple):
    seed: int = 0
    sensor: Sensor | str | None = None  # of the output, if not the drive's own
    fuse: bool = True  # rays that the observed scans cover keep the measurement
    text: Text | None = None  # a caption, or its embeddings
    motion_prompt: bool = False


class _Evidence(NamedTuple):
    sources: Drive | None = None  # the only scans that are read
    prefix: Drive | None = None  # those of them that the path continues, or starts with
    frozen: bool = False


def not_made(frame: int) -> Scan:
    raise LookupError(f"frame {frame} has not been simulated")


def whole_blocks(simulator: Simulator, route: Drive, known: int, vector_map: Map | None, options: Options) -> Controls:
    """A route after so many known frames, continued to the end of its last block: models learn from whole ones."""
    spare = (1 - known - len(route)) % BLOCK_FRAMES if simulator.scheduler.causal else 0
    poses, motion = trajectory.continued(*route.path(), spare)
    boxes = route.boxes and route.boxes + route.boxes[-1:] * spare
    return Controls(poses, boxes, vector_map, motion, text=options.text, motion_prompt=options.motion_prompt)


def run_record(model: Model, route: Drive, output: Sensor, options: Options) -> dict[str, Any]:
    """What tells one simulation from another. Options that the model cannot follow are refused here, before it runs."""
    require_seed(options.seed)
    text = options.text
    if text is not None or options.motion_prompt:
        if model.config is None:
            raise InputError(f"{model.name} has no network, so it cannot follow text. Use a model such as mini.")
        tokens = embedded(model.config, text)
        text = (
            text if text is None or isinstance(text, str) else f"embeddings with CRC-32 {zlib.crc32(tokens.tobytes())}"
        )
    grid = model.config.grid_for(output).sensor.mounted_like(output) if model.config else output
    return {
        "model": model.name,
        "model_fingerprint": model.fingerprint,
        "seed": int(options.seed),
        "drive": route.source,
        "path_crc32": zlib.crc32(route.path()[0].tobytes()),
        "text": text,
        "motion_prompt": options.motion_prompt,
        "sensor": output.name,
        "resampled_from": None if grid == output else f"{grid.name} ({grid.rows}x{grid.columns})",
        "sampler": model.config and dataclasses.asdict(model.config.sampler),
        "precision": model.config and model.precision,
    }


def _model_scans(model: Model, route: Drive, evidence: _Evidence, sensor: Sensor, options: Options) -> Iterator[Scan]:
    simulator, prefix = Simulator(model, sensor=sensor), evidence.prefix
    grid, known = simulator.config.sensor, len(prefix or ())
    most_voxels = len(evidence.sources or ()) * evidence.frozen * grid.rows * grid.columns  # none may be forgotten
    simulator.cache_voxels = max(simulator.cache_voxels, min(power_of_two(most_voxels), MAX_CACHE_VOXELS // 4))
    state = simulator.reset(options.seed, prefix, sources=evidence.sources, frozen=evidence.frozen)

    replayed = [frame for frame in route.frames[:known] if prefix and frame in prefix.frames]
    for frame in replayed:
        assert prefix is not None and prefix.sensor is not None
        scan = prefix.scan(frame)
        if sensor == prefix.sensor:
            yield scan.on_grid(sensor)
        else:
            range_m = resample(shaded_image(scan, prefix.sensor), prefix.sensor, sensor, keep_shade=True)
            yield scan_of(sensor, range_m, measured=True, has_shade=True)
    if route := route[len(replayed) :]:
        controls = whole_blocks(simulator, route, known, None if evidence.sources else route.map, options)
        state = state._replace(course=state.course._replace(pose_phase=route.pose_phase))
        yield from itertools.islice(simulator.scans(state, controls), len(route))


def _usual_sensor(model: Model) -> Sensor:
    """Where neither a drive nor the options name one."""
    return model.config.sensor if model.config else load_sensor("mini64")


def _measured(evidence: _Evidence) -> _Evidence:
    """The model and the ray caster run side by side. They share the scans, and take turns at a reader's open file."""
    if not evidence.sources:
        return evidence
    sources, turns = as_measured(evidence.sources), threading.Lock()
    read = functools.lru_cache(KEPT_SCANS)(sources.scan)

    def scan(frame: int) -> Scan:
        with turns:
            return read(frame)

    shared = dataclasses.replace(sources, scan=scan)
    prefix = evidence.prefix and (  # a simulator that is given the very same drive twice resamples it once
        shared if len(evidence.prefix) == len(shared) else shared.select(evidence.prefix.frames)
    )
    return _Evidence(shared, prefix, evidence.frozen)


def _rollout(
    model: Model, route: Drive, wanted: tuple[int, ...], evidence: _Evidence, options: Options, record: dict[str, Any]
) -> Rollout:
    named = None if options.sensor is None else load_sensor(options.sensor)
    if model.config is None and not evidence.sources:
        raise InputError("raycast needs observed scans, so it cannot generate. Use a model such as mini.")
    own = route.sensor or _usual_sensor(model)
    output = named.mounted_like(own) if named else own
    evidence = _measured(evidence)
    sources = evidence.sources
    # Scans are made over the source's sweeps, so their times are those of its rate.
    output = dataclasses.replace(output, rate_hz=own.rate_hz) if route.compensated else output
    plan = dataclasses.replace(route.select(wanted), sensor=output, has_scans=True)
    plan = plan.noting(*out_of_reach(model.config.grid_for(output).sensor, output)) if model.config else plan

    def generated() -> Iterator[Scan]:
        made, kept = _model_scans(model, route, evidence, output, options), set(wanted)
        return (scan for frame, scan in zip(route.frames, made, strict=True) if frame in kept)

    caster = functools.partial(Raycaster, sources, plan) if sources and (options.fuse or not model.config) else None
    record = record | run_record(model, route, output, options) | {"fused": bool(model.config and caster)}
    record |= {"observed": describe(sources.frames) if sources else None, "frames": describe(wanted)}
    return Rollout(
        dataclasses.replace(plan, scan=not_made, format="lidarverse", run=record),
        generated if model.config else None,
        caster,
    )


def generation(model: Model, scene: Drive | None, frames: Selection, options: Options = Options()) -> Rollout:
    wanted = frame_numbers(frames)
    if scene is None:
        grid = _usual_sensor(model)
        paced = dataclasses.replace(grid, rate_hz=load_sensor(options.sensor or grid).rate_hz)
        scene = procedural_drive(options.seed, range(wanted[0], wanted[-1] + 1), paced)
    scene, _ = understood(scene, wanted, spanned(scene, wanted), None, options.sensor)
    route = with_moving_tracks(route_of(scene, wanted, None, wanted[0]))
    return _rollout(model, route, wanted, _Evidence(), options, {"task": "generate"})


def prompted(model: Model, prompt: str | SceneGraph, frames: Selection, options: Options = Options()) -> Rollout:
    """Generation along a layout for a sentence or a graph. Boxes suit any world model, so mini's layouts serve all."""
    graph = parse_prompt(prompt) if isinstance(prompt, str) else prompt
    if graph.caption and not (options.text is None or isinstance(options.text, str)):
        raise InputError(f"Got embeddings, and the prompt has the caption {graph.caption!r}; expected one of the two.")
    if graph.caption:
        options = options._replace(text=", ".join(filter(None, [graph.caption, options.text])))  # type: ignore[list-item]
    sensor = load_sensor(options.sensor or _usual_sensor(model))
    layouts = model if model.config and model.config.layout else load("mini")
    rollout = generation(model, stage(layouts, graph, frames, sensor, options.seed), frames, options)
    return rollout._replace(plan=dataclasses.replace(rollout.plan, run={**rollout.plan.run, "graph": graph.to_json()}))


def forecasting(
    model: Model,
    drive: Drive,
    observed: Selection,
    frames: Selection,
    poses: Poses | None = None,
    options: Options = Options(),
    actions: Actions | None = None,
) -> Rollout:
    if poses is not None and actions is not None:
        raise InputError("Got both poses and actions; expected at most one of the two.")
    observed, wanted = frame_numbers(observed), frame_numbers(frames)
    drive, poses = understood(drive, observed, observed, poses, options.sensor)
    sources = with_moving_tracks(drive.select(observed))
    start = sources.frames[-1] + 1
    if wanted[0] < start:
        raise InputError(
            f"Frame {wanted[0]} is not after the last observed frame, {start - 1}. "
            f"Forecast from {start} on, or resimulate."
        )
    driven = wanted if actions is None else frame_numbers(range(start, wanted[-1] + 1))
    poses = poses if actions is None else steered(sources, actions, len(driven))
    route = route_of(dataclasses.replace(drive, boxes=None), driven, poses, start)
    evidence = _Evidence(sources, sources.select(last_run(drive, sources, start)))
    return _rollout(model, route, wanted, evidence, options, {"task": "forecast"})


def resimulation(
    model: Model,
    drive: Drive,
    observed: Selection,
    frames: Selection,
    poses: Poses | None = None,
    shift_left_m: float = 0.0,
    options: Options = Options(),
) -> Rollout:
    if not abs(shift_left_m) <= MAX_SHIFT_M:
        raise InputError(f"Got a shift of {shift_left_m} m; expected at most {MAX_SHIFT_M:g} m to either side.")
    observed, wanted = frame_numbers(observed), frame_numbers(frames)
    drive, poses = understood(
        with_moving_tracks(drive), observed, spanned(drive, observed, wanted), poses, options.sensor
    )
    sources, route = drive.select(observed), route_of(drive, wanted, poses, wanted[0])
    forward_rad = np.deg2rad(sensor_of(drive).forward_deg)
    shift = from_euler(shift_left_m * np.array([-np.sin(forward_rad), np.cos(forward_rad), 0]), 0.0)
    route = dataclasses.replace(route, poses=route.path()[0] @ shift, motion=invert(shift) @ route.path()[1] @ shift)

    recorded, seen = dict(zip(drive.frames, drive.path()[0], strict=True)), set(sources.frames)
    unmoved = {
        f
        for f, pose in zip(route.frames, route.path()[0], strict=True)
        if f in recorded and np.abs(pose - recorded[f]).max() < 1e-4
    }
    prefix = last_run(drive, sources, wanted[0]) if wanted[0] in unmoved else []
    prefix += itertools.takewhile(lambda frame: frame in seen and frame in unmoved, route.frames)
    evidence = _Evidence(sources, sources.select(prefix) if prefix else None, frozen=True)
    return _rollout(
        model, route, wanted, evidence, options, {"task": "resimulate", "shift_left_m": float(shift_left_m)}
    )
