"""DriveLaW's motion prompt (arXiv 2512.23421): the ego motion as a sentence. The poses remain the exact control."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from lidarverse_data.poses import Array, compose, from_euler, invert, namespace
from lidarverse_data.trajectory import Poses, checked_poses

_TURNING_DEG_PER_S = 5.0

# For each of `motion_figures`: its words, and the values that ordinary driving gives it.
PHRASINGS: tuple[tuple[Callable[[int], str], range], ...] = (
    (("Low speed", "Moderate speed", "Highway speed").__getitem__, range(3)),
    (("steady", "changing").__getitem__, range(2)),
    (("going straight", "turning left", "turning right").__getitem__, range(3)),
    (lambda dm: f"{'Back' if dm < 0 else 'Forward'} {abs(dm) / 10:.1f} m", range(-10, 400)),
    (lambda dm: f"{'right' if dm < 0 else 'left'} {abs(dm) / 10:.1f} m", range(-60, 61)),
    (lambda deg: f"yaw {deg} deg", range(-60, 61)),
    (lambda dm_per_s: f"{dm_per_s / 10:.1f} m/s", range(250)),
)


def motion_figures(world_from_vehicle: Float[Array, "t 4 4"], period_s: float) -> Int[Array, " phrases"]:
    """For two poses or more, of NumPy or JAX."""
    xp, path = namespace(world_from_vehicle), compose(invert(world_from_vehicle[0]), world_from_vehicle)
    speeds = xp.linalg.norm(xp.diff(path[:, :3, 3], axis=0), axis=1) / period_s
    yaw_deg, speed = xp.rad2deg(xp.unwrap(xp.arctan2(path[:, 1, 0], path[:, 0, 0]))[-1]), speeds.mean()
    pace, changing = 1 * (speed >= 5) + (speed >= 15), abs(speeds[-1] - speeds[0]) > 0.5 * (len(speeds) - 1) * period_s
    turn = (abs(yaw_deg) > _TURNING_DEG_PER_S * len(speeds) * period_s) * (1 + (yaw_deg < 0))
    return xp.round(xp.array([pace, changing, turn, *10 * path[-1, :2, 3], yaw_deg, 10 * speed])).astype(int)


def motion_prompt(poses: Poses, period_s: float = 0.1, forward_deg: float = 0.0) -> str:
    """For sensor poses at that interval. A single pose tells no motion, and gives an empty prompt."""
    world_from_vehicle = checked_poses(poses, "the poses") @ from_euler(np.zeros(3), np.deg2rad(forward_deg))
    if len(world_from_vehicle) < 2:
        return ""
    figures = motion_figures(world_from_vehicle, period_s).tolist()
    words = [phrase(figure) for (phrase, _), figure in zip(PHRASINGS, figures, strict=True)]
    return f"{', '.join(words[:3])}. {', '.join(words[3:])}."
