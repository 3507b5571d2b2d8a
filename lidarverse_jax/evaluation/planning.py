"""The protocols that score policies: one plan a scene, or a closed loop on both sensors."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy import stats

from lidarverse_data.sensor import Sensor
from lidarverse_data.vehicle import PLAN_POSES, PLAN_STEP_S
from lidarverse_jax.driving import policies
from lidarverse_jax.driving.episode import Episode, Sensors
from lidarverse_jax.driving.policies import Planner, Policy
from lidarverse_jax.driving.scenes import ProceduralScene
from lidarverse_jax.driving.tracking import follow
from lidarverse_jax.evaluation.metrics import driving
from lidarverse_jax.evaluation.runs import FIRST_STREET
from lidarverse_jax.evaluation.scores import Scores
from lidarverse_jax.evaluation.tallies import mean_with_interval
from lidarverse_jax.models.visibility import BLOCK_FRAMES
from lidarverse_jax.simulation.simulator import Simulator, planner_grid
from lidarverse_jax.weights.package import Model

SCENES = {"planning": 200, "closed-loop": 50}
CLOSED_LOOP_S = 8.0
VARIANTS = {
    "pdms_style": "no_collision x drivable_area x (5 progress + 5 time_to_collision + 2 comfort) / 12, scene by scene",
    "no_collision": "none that is the vehicle's fault",
    "drivable_area": "its four corners stay between the kerbs",
    "time_to_collision": "going straight on is always safe for 0.9 s",
    "comfort": "within NAVSIM's limits on acceleration, jerk and turning",
    "progress": "along the route, against the expert's",
    "pdms_style@exact": "with the exact ray caster as the sensor; the figures before it are with the model",
    "gap": "the mean distance between a scene's two scores; 0 for a policy that reads no scans",
    "same_outcome": "the scenes in which it stays unhurt and on the road with both sensors, or with neither",
}


def _driven(episode: Episode) -> driving.Driven:
    scene, period_s = episode.scene, 1 / episode.sensor.rate_hz
    later = [scene.boxes(episode.frame + n, episode.vehicle) for n in range(1, round(1 / period_s) + 1)]
    on_road = np.array([scene.on_road(vehicle) for vehicle in episode.vehicles])
    return driving.Driven(episode.vehicles, [*episode.boxes, *later], on_road, scene.route, period_s)


def drive_once(scene: ProceduralScene, policy: Policy) -> driving.Driven:
    episode = Episode(scene)
    episode.drive(follow(episode.vehicle, policy(episode), 1 / episode.sensor.rate_hz))
    return _driven(episode)


def drive_loop(episode: Episode, policy: Policy, sensors: Sensors | None) -> Episode:
    """It plans again after each block of scans. A policy that reads none needs no sensors."""
    while episode.frame < CLOSED_LOOP_S * episode.sensor.rate_hz:
        episode.drive(follow(episode.vehicle, policy(episode), 1 / episode.sensor.rate_hz)[:BLOCK_FRAMES])
        if sensors:
            sensors.scan([BLOCK_FRAMES])
    return episode


def open_loop(scene: ProceduralScene, rows: Mapping[str, Policy]) -> dict[str, Scores]:
    driven = {name: drive_once(scene, policy) for name, policy in rows.items()}
    expert_m = driving.safe_progress_m(driven["expert"])
    return {name: driving.pdms_style(own, expert_m) for name, own in driven.items()}


def _closed_loop(
    scene: ProceduralScene, blind: Mapping[str, Policy], seeing: Mapping[str, Policy], simulator: Simulator, seed: int
) -> dict[str, Scores]:
    def through(sensor: Simulator | None, policy: Policy) -> driving.Driven:
        return _driven(drive_loop(episode := Episode(scene), policy, Sensors(sensor, [episode], [seed])))

    driven = {name: [_driven(drive_loop(Episode(scene), policy, None))] * 2 for name, policy in blind.items()}
    driven |= {name: [through(sensor, policy) for sensor in (simulator, None)] for name, policy in seeing.items()}
    rows, expert_m = {}, driving.safe_progress_m(driven["expert"][0])
    for name, both in driven.items():
        made, exact = (driving.pdms_style(own, expert_m) for own in both)
        scores = made["pdms_style"], exact["pdms_style"]
        same = 100.0 * (len({own["no_collision"] * own["drivable_area"] for own in (made, exact)}) == 1)
        rows[name] = made | {"pdms_style@exact": scores[1], "gap": abs(scores[0] - scores[1]), "same_outcome": same}
    return rows


def evaluate(
    protocol: str,
    model: Model,
    count: int,
    *,
    more: Mapping[str, Policy] = {},
    seed: int = 0,
    first: int = FIRST_STREET,
    report: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, Any]:
    """On held-out procedural trips, in the planner's own sensor. `more` are further policies, by name."""
    planner, sensor = Planner(model), planner_grid(model).sensor
    blind: dict[str, Policy] = {"expert": policies.expert, "ego_status": planner.ego_status}
    blind |= {"constant_velocity": policies.constant_velocity}
    seeing: dict[str, Policy] = {"planner": planner, "clearance_rule": policies.clearance_rule, **more}
    simulator, found, other = Simulator(model, sensor=sensor), [], ProceduralScene(first + count, sensor)
    for number in range(count):
        report(number, count)
        scene = ProceduralScene(first + number, sensor)
        if protocol == "planning":
            mixed_up = {"planner_other_scene": functools.partial(planner, scans=Episode(other).recent)}
            found.append(open_loop(other := scene, blind | seeing | mixed_up))
        else:
            found.append(_closed_loop(scene, blind, seeing, simulator, seed + number))
    return _tabled(found, protocol, model, sensor) | {"split": f"procedural trips {first} to {first + count - 1}"}


def _tabled(found: list[dict[str, Scores]], protocol: str, model: Model, sensor: Sensor) -> dict[str, Any]:
    cells = {
        row: {figure: mean_with_interval(np.array([[own[row][figure]] for own in found])) for figure in figures}
        for row, figures in sorted(found[0].items(), key=lambda item: item[0] not in ("expert", "planner"))
    }
    rows = {row: {figure: value for figure, (value, _) in own.items()} for row, own in cells.items()}
    seconds = PLAN_POSES * PLAN_STEP_S if protocol == "planning" else CLOSED_LOOP_S
    table = {
        "rows": rows,
        "intervals": {row: {figure: ends for figure, (_, ends) in own.items() if ends} for row, own in cells.items()},
        "variants": {figure: text for figure, text in VARIANTS.items() if figure in rows["expert"]},
        "protocol": {"name": protocol},
        "model": {"name": model.name, "fingerprint": model.fingerprint},
        "scenes": len(found),
        "extent": f"{seconds:g} s each, with {sensor.name} {sensor.rows}x{sensor.columns}",
    }
    if protocol == "closed-loop":
        both = [[own[figure] for own in rows.values()] for figure in ("pdms_style", "pdms_style@exact")]
        table["rank_agreement"] = tau = float(stats.kendalltau(*both).statistic)
        table["extent"] = f"{table['extent']}. The two sensors rank the policies with Kendall's tau {tau:.2f}"
    return table
