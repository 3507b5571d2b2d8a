"""Each control, on trained weights: the model alone, on plain procedural streets that it was not trained on.

python experiments/controls.py [PART...] [--model MODEL] [--kitti DRIVE] > experiments/results/controls.json

Intervals are Student's, at 95%, over streets. A switch's is that of its difference, street by street.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import sys
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import jax
import numpy as np
from scipy import stats

import lidarverse_jax as lv
from lidarverse_data import icp
from lidarverse_data.compensation import compensated
from lidarverse_data.geometry import inside_box, lift
from lidarverse_data.odometry import FIRST_STEPS
from lidarverse_data.poses import invert
from lidarverse_data.scene import CLASSES, overlapping
from lidarverse_jax.evaluation import edits, runs
from lidarverse_jax.evaluation.cars import cars_placed
from lidarverse_jax.evaluation.protocols import Protocol
from lidarverse_jax.evaluation.scores import range_error, range_images
from lidarverse_jax.language import relations
from lidarverse_jax.language.graphs import Node
from lidarverse_jax.models import layout as layouts
from lidarverse_jax.rendering import shapes
from lidarverse_jax.simulation import staging

Rows = dict[str, dict[str, Any]]
street = functools.lru_cache(64)(functools.partial(lv.procedural_drive, natural=False))  # heights count from z = 0


def mean(values: Iterable[float]) -> list[float]:
    """With the half-width of its interval."""
    found = np.array([value for value in values if np.isfinite(value)])
    return [float(found.mean()), float(stats.t.ppf(0.975, len(found) - 1) * stats.sem(found))]


def means(rows: list[dict[str, float]]) -> dict[str, list[float]]:
    return {name: mean(row[name] for row in rows) for name in rows[0]}


def yaw_deg(pose: np.ndarray) -> float:
    return float(np.rad2deg(np.arctan2(pose[1, 0], pose[0, 0])))


def motion_errors(scans: list[lv.Scan], poses: np.ndarray) -> dict[str, float]:
    """Of point-to-plane ICP from every second scan to the next. It sees the scans alone."""
    seen, guesses = [np.eye(4)], FIRST_STEPS
    for before, scan in itertools.pairwise(scans[::2]):
        guesses = [icp.registered(scan.points_m, before.points_m, guesses)]
        seen.append(seen[-1] @ guesses[0])
    own = {}
    for when, frame in ("0.4s", 4), ("2s", 20):
        found, told = seen[frame // 2], invert(poses[0]) @ poses[frame]
        own[f"distance_ratio@{when}"] = ratio = np.linalg.norm(found[:3, 3]) / np.linalg.norm(told[:3, 3])
        own[f"distance_error@{when}"] = abs(ratio - 1)
        own[f"heading_error_deg@{when}"] = abs(yaw_deg(found) - yaw_deg(told))
    return own


def actions(model: lv.Model, seeds: range) -> Rows:
    """From one scan with no boxes, at 6 m/s. The true scans, at each street's own speed, show ICP's own error."""
    found = {"true scans": [motion_errors(list(street(seed, 21).scans()), street(seed, 21).poses) for seed in seeds]}
    for (name, steering_deg), seed in itertools.product({"left": 5, "straight": 0, "right": -5}.items(), seeds):
        log, given = dataclasses.replace(street(seed, 21)[:1], boxes=None), lv.Actions(6.0, np.deg2rad(steering_deg))
        made = lv.forecast(model, log, observed=[0], frames="1:21", actions=given, seed=seed, fuse=False)
        found.setdefault(name, []).append(motion_errors([log.scan(0), *made.scans()], np.r_[log.poses, made.poses]))

    def within(rows: list[dict[str, float]]) -> int:
        return int(sum(own["distance_error@2s"] <= 0.2 and own["heading_error_deg@2s"] <= 5 for own in rows))

    return {name: means(rows) | {"within_limits": within(rows), "of": len(rows)} for name, rows in found.items()}


def still_points_m(drive: lv.Drive, position: int) -> np.ndarray:
    scan = drive.scan(drive.frames[position])
    if drive.compensated or drive.pose_phase is None or scan.time_s is None:
        return scan.points_m
    return compensated(scan, drive.sensor, drive.motion[position], drive.pose_phase).points_m


def box_of(boxes: lv.Boxes, track: str) -> lv.Boxes:
    return boxes[[boxes.track.index(track)]]


def free_place(drive: lv.Drive, azimuths_deg: Iterable[float]) -> tuple[float, float, float] | None:
    """10 m away, where a car would be in plain view in the first scan."""
    points_m = still_points_m(drive, 0)
    for azimuth_rad in np.deg2rad(azimuths_deg):
        along_m, across_m = (points_m[:, :2] @ [1, 1j] * np.exp(-1j * azimuth_rad)).view(float).reshape(-1, 2).T
        blocked = (along_m > 2.5) & (along_m < 13) & (np.abs(across_m) < 1.5) & (points_m[:, 2] > -1.1)
        if not blocked.any():
            return 10 * np.cos(azimuth_rad), 10 * np.sin(azimuth_rad), np.rad2deg(azimuth_rad)
    return None


def most_seen(drive: lv.Drive) -> str | None:
    """Of the tracks that are in every frame and at least 6 m away."""
    boxes, pose, points_m = drive.boxes[0], drive.poses[0], still_points_m(drive, 0)
    lasting = [t for t in boxes.track if all(t in own.track for own in drive.boxes)]
    far = [t for t in lasting if np.linalg.norm(box_of(boxes, t).world_from_box[0, :3, 3] - pose[:3, 3]) > 6]
    counts = {track: edits.held(pose, box_of(boxes, track), points_m) for track in far}
    return max(counts, key=counts.get) if counts and max(counts.values()) >= 20 else None


def edit_counts(before: lv.Drive, after: lv.Drive, *, recorded: bool = True) -> dict[str, float]:
    """The worst frame's, until the vehicle runs into an inserted car. That is counted in the first, 10 m away."""
    counts: dict[str, list[int]] = {}
    margin_m = 0.6 + np.linalg.norm(before.motion[:, :3, 3], axis=1).max()  # a sweep smears an object by its travel
    for position, (pose, old, new) in enumerate(zip(after.poses, before.boxes, after.boxes, strict=True)):
        points_m, old_m = still_points_m(after, position), still_points_m(before, position)
        if recorded:  # as they are stored
            points_m, old_m = (own.scan(own.frames[position]).points_m for own in (after, before))
        gone, come = old[~np.isin(old.track, new.track)], new[new.has_shape]
        if come and np.linalg.norm((invert(pose) @ come.world_from_box[0])[:2, 3]) < CLASSES["car"].size_m[0]:
            break
        own = (
            {"altered_elsewhere": edits.altered_elsewhere(pose, gone + come, old_m, points_m, margin_m)}
            if recorded
            else {}
        )
        if gone:
            rays = (edits.rays_meeting(pose, gone, x, 0)[0].sum() for x in (points_m, old_m))
            own |= {
                "left_in_removed": edits.held(pose, gone, points_m),
                "filled_share": next(rays) / max(next(rays), 1),
            }
        if come:
            own |= {"seen_through": edits.seen_through(pose, come, points_m)}
            own |= {"in_inserted": edits.held(pose, come, points_m)} if position == 0 else {}
        for name, count in own.items():
            counts.setdefault(name, []).append(count)
    return {name: float(np.mean(own) if name == "filled_share" else max(own)) for name, own in counts.items()}


def worst(found: list[dict[str, float]]) -> dict[str, float]:
    pick = {"in_inserted": min, "filled_share": np.mean}
    return {name: float(pick.get(name, max)([own[name] for own in found])) for name in found[0]} | {"of": len(found)}


def changes_for(drive: lv.Drive) -> dict[str, dict[str, Any]]:
    ahead, behind = free_place(drive, [0, 20, -20, 40, -40]), free_place(drive, [180, 176, -176])
    wanted = {
        "insert": ahead and {"insert": [("car", *ahead)]},
        "insert at the seam": behind and {"insert": [("car", *behind)]},
    }
    wanted["remove"] = (track := drive.boxes and most_seen(drive)) and {"remove": [track]}
    return {name: own for name, own in wanted.items() if own}


def recorded_edits(model: lv.Model, drives: Iterable[lv.Drive], fuse: bool) -> Rows:
    found: dict[str, list] = {}
    for drive in drives:
        for name, changes in changes_for(drive).items():
            made = lv.edit(model, drive, frames=drive.frames, fuse=fuse, **changes)
            boxed = dataclasses.replace(drive, boxes=drive.boxes or (made.boxes[0][[]],) * len(drive))
            found.setdefault(name, []).append(edit_counts(boxed, made))
    return {name: worst(own) for name, own in found.items()}


def live_edits(model: lv.Model, seeds: range) -> Rows:
    """After five observed scans, for the next eight."""
    sim, found = lv.Simulator(model), {}
    for seed in seeds:
        drive = street(seed, 13)
        state, ahead = sim.reset(seed, drive[:5]), drive[5:]
        for name, changes in changes_for(drive[4:]).items():
            controls = lv.Controls(ahead.poses, ahead.boxes, ahead.map, ahead.motion)
            made = sim.step(sim.edit(state, **changes), controls)[1]
            found.setdefault(name, []).append(edit_counts(ahead, made, recorded=False))
    return {name: worst(own) for name, own in found.items()}


def edited(model: lv.Model, seeds: range) -> Rows:
    """`unenforced` leaves out the step that holds scans to their boxes, and so shows what the network does."""
    parts = {"recorded": recorded_edits(model, (street(seed, 5) for seed in seeds), fuse=False)}
    parts["in a rollout"] = live_edits(model, seeds)
    with (
        mock.patch.object(shapes, "_emptied", lambda _, x, *rest: x),
        mock.patch.object(shapes, "_blocked", lambda _, x, *rest: x),
    ):
        jax.clear_caches()
        parts["recorded, unenforced"] = recorded_edits(model, (street(seed, 5) for seed in seeds), fuse=False)
    jax.clear_caches()
    return {f"{part}: {name}": row for part, rows in parts.items() for name, row in rows.items()}


def weather(model: lv.Model, seeds: range) -> Rows:
    """The share of rays with no return, over nine frames from a map."""

    def dropped(drives: Iterable[lv.Drive]) -> np.ndarray:
        return np.array([(range_images(drive) == 0).mean() for drive in drives])

    def made(text: str | None) -> np.ndarray:
        return dropped(lv.generate(model, street(seed, 9), frames=9, seed=seed, text=text) for seed in seeds)

    true = {kind: dropped(street(seed, 9, weather=kind) for seed in seeds) for kind in ("clear", "rain", "fog")}
    clear, rows = made("clear"), {}
    # The last two are in no training caption.
    for text, kind in {
        "rain": "rain",
        "fog": "fog",
        None: "clear",
        "a stormy shower": "rain",
        "thick haze": "fog",
    }.items():
        rows[text or "no text"] = {
            "more_dropped": mean(made(text) - clear),
            "in_truth": mean(true[kind] - true["clear"]),
        }
    return rows | {"clear": {"dropped": mean(clear), "in_truth": mean(true["clear"])}}


def street_graph(seed: int) -> lv.SceneGraph:
    """Of a street's nearest objects, with every edge that holds. The layout model was not trained on streets."""
    drive = street(seed, 1)
    boxes, ground = drive.boxes[0], drive.poses[0].copy()
    ground[2, 3] = 0
    local = invert(ground) @ boxes.world_from_box
    near = np.argsort(np.linalg.norm(local[:, :2, 3], axis=1))[: 3 + seed % 10]
    size_m, local = np.array([CLASSES["car"].size_m, *boxes.size_m[near]]), np.array([np.eye(4), *local[near]])
    foot_m = np.c_[local[:, :2, 3], np.zeros(len(local))]
    held = relations.relations(layouts.Layout(foot_m, size_m, np.arctan2(local[:, 1, 0], local[:, 0, 0]), None, None))
    ids = ["ego", *(boxes.track[i] for i in near)]
    edges = tuple((ids[a], layouts.RELATIONS[r], ids[b]) for a, b, r in np.argwhere(held) if a > b)
    return lv.SceneGraph(tuple(Node(boxes.track[i], boxes.label[i]) for i in near), edges)


PROMPTS = (
    "a truck close ahead, two pedestrians on the left",
    "a parked bus on the right, a cyclist behind it",
    "an oncoming car, a car far ahead",
    "three cars behind and a pedestrian close on the right",
    "a car turning left ahead, a truck next to it",
    "we stop, a pedestrian walking close in front",
)


def layout(model: lv.Model, seeds: range) -> Rows:
    rows, many = {}, range(seeds.start, seeds.start + 4 * len(seeds))
    sets = {
        "streets": [street_graph(seed) for seed in many],
        "prompts": [lv.parse_prompt(PROMPTS[n % 6]) for n in many],
    }
    for name, graphs in sets.items():
        found = []
        for seed, graph in zip(many, graphs, strict=True):
            slots, key = graph.slots(), jax.random.key(seed)
            first = staging.sample_layouts(model.config.layout, 1, model.networks["layout"], slots, key)
            scene = staging.stage(model, graph, 31, model.config.sensor, seed)
            poses = np.array(
                [[ego, *boxes.world_from_box] for ego, boxes in zip(scene.poses, scene.boxes, strict=True)]
            )
            size_m = np.array([CLASSES["car"].size_m, *scene.boxes[0].size_m])[:, :2]
            overlaps = overlapping(poses[..., :2, 3], np.arctan2(poses[..., 1, 0], poses[..., 0, 0]), size_m).any()
            obeyed = 1 - int(relations.broken(slots, first)[0].sum()) / len(graph.edges)
            found.append({"first_obeys": obeyed, "edges": len(graph.edges), "chosen_overlaps": float(overlaps)})
        rows[name] = means(found) | {"of": len(found)}
    return rows


def on_movers(drive: lv.Drive, range_m: np.ndarray, boxes: Iterable[lv.Boxes]) -> np.ndarray:
    world_m, found = lift(drive.sensor, drive.sweeps(), range_m), np.zeros(range_m.shape, bool)
    for frame, own in enumerate(boxes):
        for i in np.flatnonzero(own.moving):
            found[frame] |= inside_box(world_m[frame], own.world_from_box[i], own.size_m[i])
    return found & (range_m > 0) & (world_m[..., 2] > 0.3)


def forecast_figures(model: lv.Model, seed: int, frames: int) -> dict[str, float]:
    """A ghost is a return where a moving object last was, on a ray that now goes past."""
    drive = street(seed, 5 + frames, "mini32")
    made = lv.forecast(model, drive, observed=5, frames=drive.frames[5:], seed=seed, fuse=False)
    made_m, true_m = range_images(made), range_images(drive[5:])
    movers, close = on_movers(drive[5:], true_m, drive.boxes[5:]), np.abs(made_m - true_m) <= 1
    ghosts = on_movers(made, made_m, [drive.boxes[4]] * frames) & ~close
    on_traffic = close[movers].mean() if movers.any() else np.nan
    error = {
        "l1_m": np.abs(made_m - true_m)[(made_m > 0) & (true_m > 0)].mean(),
        "returned": (made_m > 0)[true_m > 0].mean(),
    }
    return error | {"traffic_within_1_m": on_traffic, "ghost_points": ghosts.sum() / frames}


def generation_figures(model: lv.Model, seed: int, frames: int) -> dict[str, float]:
    protocol = Protocol("generation", frames, condition="map", temporal_every=0, seed=seed, fuse=False)
    row = runs.evaluate(protocol, model, runs.streets(1, frames, "mini32", seed))["rows"]["model"]
    return {"generated_jsd": row["jsd"]}


def switches(model: lv.Model, seeds: range) -> Rows:
    """A forecast of 2 s after five scans, and a generation of 4 s, on the coarsest grid."""
    plain = model.with_options(context_noise=0.0, reinjection=0.0)

    def with_actors(on: bool) -> lv.Model:
        conventions = dataclasses.replace(plain.config.conventions, actor_layer=on)
        return dataclasses.replace(plain, config=dataclasses.replace(plain.config, conventions=conventions))

    def figures(variant: lv.Model) -> list[dict[str, float]]:
        return [forecast_figures(variant, seed, 20) | generation_figures(variant, seed, 41) for seed in seeds]

    base, rows = figures(with_actors(True)), {}
    pairs = {
        "actor layer": (figures(with_actors(False)), base),
        "noise modulation": (base, figures(with_actors(True).with_options(context_noise=0.1))),
        "noise reinjection": (base, figures(with_actors(True).with_options(reinjection=0.1))),
    }
    for name, (off, on) in pairs.items():
        change = [{key: b[key] - a[key] for key in a} for a, b in zip(off, on, strict=True)]
        rows |= {f"{name}: off": means(off), f"{name}: on": means(on), f"{name}: change": means(change)}
    return rows


def intensities(drive: lv.Drive) -> np.ndarray:
    return np.array(
        [np.pad(s.intensity, (0, 1), constant_values=np.nan)[s.winners(drive.sensor)[1]] for s in drive.scans()]
    )


def sensors(model: lv.Model, seeds: range) -> Rows:
    """The same streets through each sensor: four frames after five, and nine from a map."""
    rows = {}
    for sensor in (grid.sensor for grid in model.config.grids):
        found, drives = [], [street(seed, 9, sensor) for seed in seeds]
        for seed, drive in zip(seeds, drives, strict=True):
            made = lv.forecast(model, drive, observed=5, frames="5:9", seed=seed, fuse=False)
            true_m, true, last = range_images(drive[5:]), intensities(drive[5:]), intensities(drive[4])
            own = {"l1_m": range_error(range_images(made), true_m)["l1_m"]}
            own["repeat_l1_m"] = range_error(range_images(drive[4]).repeat(4, axis=0), true_m)["l1_m"]
            own["intensity_error"] = np.nanmean(np.abs(intensities(made) - true))
            found.append(own | {"median_intensity_error": np.nanmean(np.abs(np.nanmedian(last) - true))})
        rows[sensor.name] = means(found) | {"cars_within_1_m": cars_placed(model, drives)["within_1_m"]}
    return rows


PARTS: dict[str, Callable[[lv.Model, range], Rows]] = {
    "actions": actions,
    "edits": edited,
    "weather": weather,
    "layout": layout,
    "switches": switches,
    "sensors": sensors,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--model", default="mini")
    parser.add_argument("--kitti", nargs="*", default=[], help="drives to edit too, with the default settings")
    parser.add_argument("--first", type=int, default=runs.FIRST_STREET)
    parser.add_argument("--streets", type=int, default=16)
    given = parser.parse_args()
    lv.use_compilation_cache()
    model, seeds, found = lv.load(given.model), range(given.first, given.first + given.streets), {}
    for name in given.parts or PARTS:
        found[name] = PARTS[name](model, seeds)
        if name == "edits" and given.kitti:
            logs = [lv.calibrated(lv.read_drive(path)) for path in given.kitti]
            windows = (log[first : first + 3] for log in logs for first in range(0, len(log) - 3, 20))
            found[name] |= {f"KITTI: {key}": row for key, row in recorded_edits(model, windows, fuse=True).items()}
        print(name, json.dumps(found[name]), file=sys.stderr)
    print(json.dumps({"model": model.name, "fingerprint": model.fingerprint, "streets": len(seeds), **found}, indent=1))


if __name__ == "__main__":
    main()
