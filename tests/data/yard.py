"""A walled yard that a sensor turns through, computed here with SciPy, and none of the product's geometry."""

import numpy as np
from scipy.spatial.transform import Rotation

ORIGIN_M = np.array([4000.0, -7000.0, 50.0])
LOW_M, HIGH_M = np.array([-25.0, -11.0, 0.0]), np.array([34.0, 16.0, 14.0])
SPEED_M_PER_S, TURN_RAD_PER_S = 9.0, 0.2
EPOCH_S = 1_600_000_000
BOX_M, BOX_SIZE_M, BOX_YAW = np.add(ORIGIN_M, [12, 3, 0.8]), (4.5, 1.9, 1.6), 0.7
LINE_M = np.add(ORIGIN_M, [[0, 2, 0], [10, 2, 0], [20, 4, 0]])


def pose(position_m, yaw=0.0, pitch=0.0, roll=0.0):
    matrix = np.eye(4)
    matrix[:3] = np.c_[Rotation.from_euler("ZYX", [yaw, pitch, roll]).as_matrix(), position_m]
    return matrix


def wxyz(matrix):
    return Rotation.from_matrix(matrix[:3, :3]).as_quat(scalar_first=True).tolist()


def vehicle_at(time_s):
    """x forward, on the ground."""
    yaw = TURN_RAD_PER_S * np.asarray(time_s, float)
    poses = np.tile(np.eye(4), (*yaw.shape, 1, 1))
    poses[..., :3, :3] = Rotation.from_rotvec(yaw.reshape(-1, 1) * [0, 0, 1]).as_matrix().reshape(*yaw.shape, 3, 3)
    along_m = np.stack([np.sin(yaw), 1 - np.cos(yaw), 0 * yaw], axis=-1) * SPEED_M_PER_S / TURN_RAD_PER_S
    poses[..., :3, 3] = ORIGIN_M + along_m
    return poses


def moved(matrix, points_m):
    return np.einsum("...ij,...j->...i", matrix[..., :3, :3], points_m) + matrix[..., :3, 3]


class Sweep:
    """One clockwise turn. Each array has a row for each beam and a column for each firing."""

    def __init__(self, start_s, mount, elevation_deg, columns, start_deg=180.0, turn_s=0.1, origin_z_m=0.0):
        up, around = np.deg2rad(elevation_deg)[:, None], np.deg2rad(start_deg - 360 * np.arange(columns) / columns)
        rays = np.stack(np.broadcast_arrays(np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)), -1)
        self.ring, self.column = np.indices(rays.shape[:2])
        self.time_s = self.column * turn_s / (columns - 1)
        self.vehicle = vehicle_at(start_s + self.time_s[0])
        origins_m = np.zeros_like(rays) + np.reshape(origin_z_m, (-1, 1, 1)) * [0, 0, 1]
        from_m = moved(self.vehicle @ mount, origins_m) - ORIGIN_M
        along = moved(self.vehicle @ mount, origins_m + rays) - ORIGIN_M - from_m
        with np.errstate(divide="ignore"):
            self.range_m = np.abs((np.where(along > 0, HIGH_M, LOW_M) - from_m) / along).min(axis=-1)
        self.raw_m = origins_m + rays * self.range_m[..., None]
        self.world_m = moved(self.vehicle @ mount, self.raw_m)

    def seen_from(self, matrix):
        """Compensated to a pose."""
        return moved(np.linalg.inv(matrix), self.world_m)


def fired(array):
    """In firing order."""
    return np.swapaxes(array, 0, 1).reshape(-1, *array.shape[2:])


def off_walls_m(world_m):
    local_m = world_m - ORIGIN_M
    return np.abs(np.minimum(local_m - LOW_M, HIGH_M - local_m).min(axis=-1))
