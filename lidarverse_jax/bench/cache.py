"""The voxel cache alone: four renders and an update for each block of a drive, beside sort-based NumPy."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from lidarverse_data.calibration import calibrated, sensor_of
from lidarverse_data.compensation import as_measured
from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError
from lidarverse_data.poses import Sweep
from lidarverse_data.sensor import Sensor
from lidarverse_jax import compiling
from lidarverse_jax.bench import measure
from lidarverse_jax.bench.numpy_cache import NumpyCache
from lidarverse_jax.memory import voxel_cache
from lidarverse_jax.memory.voxel_cache import CacheConfig, VoxelCache
from lidarverse_jax.models.visibility import BLOCK_FRAMES
from lidarverse_jax.rendering.points import RangeImages, finish
from lidarverse_jax.simulation.frames import frames_of, stack_sweeps

_WRONG_PIXELS = 0.005  # rounding puts a point across the border of a voxel or a pixel now and then


_update = compiling.jit(voxel_cache.update, static_argnums=(1, 2), donate_argnums=0)


@functools.partial(compiling.jit, static_argnums=(1, 2))
def _render(cache: VoxelCache, config: CacheConfig, sensor: Sensor, sweeps: Sweep) -> RangeImages:
    return finish(voxel_cache.render(cache, config, sensor, sweeps, clip_to_fan=False))


def _blocks(drive: Drive, sensor: Sensor) -> Iterator[tuple[Sweep, np.ndarray]]:
    frames, origin_m = frames_of(drive.sweeps(), None), drive.path()[0][0, :3, 3]
    for stop in range(BLOCK_FRAMES, len(drive) + 1, BLOCK_FRAMES):
        part = slice(stop - BLOCK_FRAMES, stop)
        yield stack_sweeps(frames[part], origin_m), np.array([s.range_image(sensor) for s in drive[part].scans()])


def bench_cache(drive: Drive, capacity: int) -> measure.Rows:
    """With the released model's settings, on the drive's own sensor. The first block compiles, and is not counted."""
    drive = as_measured(calibrated(drive))
    config, sensor = CacheConfig(), dataclasses.replace(sensor_of(drive), sweep_start_deg=None)  # as the peer has it
    if len(drive) < 2 * BLOCK_FRAMES or sensor.row_azimuth_offset_deg or sensor.irregular_rays:
        raise InputError(
            f"{drive.source} has {len(drive)} scans of {sensor.name}; expected at least {2 * BLOCK_FRAMES}, from a "
            "sensor whose rows share their azimuths, as the NumPy peer needs. Use another drive."
        )
    cache, peer = VoxelCache.empty(config, sensor, capacity), NumpyCache(config, sensor)

    def advance_peer(sweeps: Sweep, range_m: np.ndarray) -> np.ndarray:
        poses, motions = np.array(sweeps)
        image = peer.render(poses, motions)
        peer.update(poses, motions, range_m)
        return image

    def advance(sweeps: Sweep, range_m: np.ndarray) -> RangeImages:
        nonlocal cache
        image = _render(cache, config, sensor, sweeps)
        cache = jax.block_until_ready(_update(cache, config, sensor, sweeps, range_m, np.ones(BLOCK_FRAMES, bool)))
        return image

    # One after the other: in turns, each would find the CPU's caches cold and the other's threads still spinning.
    blocks = list(_blocks(drive, sensor))
    found_m, ours_s = zip(*(measure.timed(advance, *block) for block in blocks), strict=True)
    if cache.overflow:
        raise InputError(f"{capacity} voxels do not hold what is in reach on {drive.source}. Raise the capacity.")
    expected_m, theirs_s = zip(*(measure.timed(advance_peer, *block) for block in blocks), strict=True)
    wrong = max(float((np.abs(np.asarray(a) - b) > 0.01).mean()) for a, b in zip(found_m, expected_m, strict=True))
    measure.require(wrong <= _WRONG_PIXELS, f"The cache and its peer differ in {wrong:.1%} of a block's pixels.")

    def figures(block_s: Sequence[float], voxels: int) -> measure.Figures:
        return {**measure.block_figures(block_s[1:], BLOCK_FRAMES), "voxels": voxels}

    return {
        "cache": figures(ours_s, int(cache.store.filled.sum()))
        | {
            "speedup": sum(theirs_s[1:]) / sum(ours_s[1:]),
            "scans": f"{sensor.rows}x{sensor.columns}",
            "capacity": cache.store.capacity,
            "differing_pixels": wrong,
            "compile_s": ours_s[0],
            "peak_gb": measure.peak_gb(),
        },
        "cache_numpy": figures(theirs_s, peer.confirmed),
    }
