import contextlib

import jax
import numpy as np


@contextlib.contextmanager
def compilations():
    """A list of what JAX traces or compiles meanwhile."""
    heard = []

    def listen(event, *_, **details):
        heard.extend([details] * ("/compile/" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield heard
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def stored_voxels(cache):
    voxels = jax.device_get(cache.store.voxels)
    return jax.tree.map(lambda field: field[voxels.observations > 0], voxels)


def scan_bytes(drive):
    return [scan.points_m.tobytes() for scan in drive.scans()]


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def poses_ahead(count, step_m=1.0):
    poses = np.tile(np.eye(4), (count, 1, 1))
    poses[:, 0, 3] = step_m * np.arange(count)
    return poses


def ground_and_wall(sensor, height_m=1.8, wall_x_m=20.0):
    """The exact range image of flat ground and a wall ahead."""
    x, _, z = np.moveaxis(sensor.rays.astype(np.float64), -1, 0)
    with np.errstate(divide="ignore"):
        range_m = np.minimum(
            np.where(z < 0, (height_m + sensor.origin_z_m[:, None]) / -z, np.inf), np.where(x > 0, wall_x_m / x, np.inf)
        )
    return np.where((range_m >= sensor.min_range_m) & (range_m <= sensor.max_range_m), range_m, 0).astype(np.float32)
