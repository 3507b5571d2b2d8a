"""Policies. Each maps an episode, as it stands, to a plan."""

from collections.abc import Callable

import jax
import numpy as np

from lidarverse_data.drive import Drive
from lidarverse_data.poses import transform
from lidarverse_data.vehicle import CENTRE_AHEAD_M, PLAN_STEP_S, PLAN_TIMES_S, SIZE_M, Plan, flat
from lidarverse_jax.driving.episode import Episode
from lidarverse_jax.driving.scenes import ProceduralScene
from lidarverse_jax.simulation import planning
from lidarverse_jax.simulation.simulator import Simulator, planner_grid
from lidarverse_jax.streets.trips import safe_speed_mps
from lidarverse_jax.weights.package import Model

Policy = Callable[[Episode], Plan]

_safe_speed_mps = jax.jit(safe_speed_mps)


def expert(episode: Episode) -> Plan:
    assert isinstance(episode.scene, ProceduralScene)
    return episode.scene.expert_plan(episode.frame, episode.vehicle)


def constant_velocity(episode: Episode) -> Plan:
    return np.outer(episode.vehicle.speed_mps * PLAN_TIMES_S, [1, 0, 0])


def clearance_rule(episode: Episode) -> Plan:
    """It is given the route, and stops short of the first place on it where the newest scan has returns."""
    vehicle, route, newest = episode.vehicle, episode.scene.route, episode.recent[-1]
    points_m = newest.scan(newest.frames[0]).points_m
    points_m = transform(newest.path()[0][0], points_m[np.linalg.norm(points_m, axis=1) < 35])
    place_m, way_m = flat(points_m), route.find(vehicle.place_m)[0]
    along_m, left_m = route.find(place_m)
    floor_m = [episode.scene.pose(vehicle._replace(place_m=route.at(way_m + x)[0]))[2, 3] - 1.9 for x in (0, 30)]
    up_m = points_m[:, 2] - np.interp(along_m - way_m, (0, 30), floor_m)
    front_m = along_m - way_m - CENTRE_AHEAD_M - SIZE_M[0] / 2
    in_the_way = (np.abs(left_m) < SIZE_M[1] / 2 + 0.2) & (front_m > 0) & (up_m > 0.8) & (up_m < 2)
    room_m = np.sort(np.pad(front_m[in_the_way], (0, 3), constant_values=100))[2] - 3

    driven_m, speed_mps = [0.0], vehicle.speed_mps
    for _ in PLAN_TIMES_S:
        soon_m = driven_m[-1] + speed_mps
        wanted_mps = min(
            float(_safe_speed_mps(route, np.float32(way_m + soon_m))), (4 * max(room_m - soon_m, 0)) ** 0.5
        )
        gain_mps = PLAN_STEP_S * np.clip(wanted_mps - speed_mps, -3.5, 1.5)
        driven_m.append(driven_m[-1] + PLAN_STEP_S * (speed_mps + gain_mps / 2))
        speed_mps += gain_mps
    ahead_m, heading_rad = route.at(way_m + np.array(driven_m[1:]))
    seen_m = vehicle.seen(ahead_m)
    return np.c_[seen_m.real, seen_m.imag, np.angle(np.exp(1j * (heading_rad - vehicle.yaw_rad)))]


class Planner:
    """A model's Action DiT as a policy. It sees the newest five scans, the ego status and the command."""

    def __init__(self, model: Model) -> None:
        self._grid = planner_grid(model)
        pixels = self._grid.sensor.rows * self._grid.sensor.columns
        self._simulator = Simulator(model, sensor=self._grid.sensor, cache_voxels=2 * planning.PAST_FRAMES * pixels)
        self._blind = jax.device_put(model.networks["ego_status"])

    def __call__(self, episode: Episode, scans: Drive | None = None) -> Plan:
        """`scans` takes the place of the episode's."""
        return self._simulator.plan(self._simulator.reset(0, scans or episode.recent), episode.vehicle, episode.command)

    def ego_status(self, episode: Episode) -> Plan:
        """The baseline that was trained beside it, and sees no scans."""
        return planning.plan(self._grid, self._blind, episode.vehicle, episode.command, None)
