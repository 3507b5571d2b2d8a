import contextlib
import importlib.util
import os
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest

from lidarverse_kernels import devices

needs_compiler = pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs jax[cuda13]")


@contextlib.contextmanager
def somewhere_to_run(implementation):
    """The Hopper kernel runs on a Hopper if there is one, and else in Pallas's interpreter, which looks for races."""
    if implementation != "mosaic_gpu" or devices.compute_capability() == 9:
        yield
        return
    from jax.experimental.pallas import mosaic_gpu as plgpu

    if not hasattr(plgpu, "InterpretGPUParams") or jax.default_backend() != "cpu":
        pytest.skip("the interpreter needs jax 0.11.2 or newer, on a CPU")
    wgmma, fence = plgpu.wgmma, plgpu.commit_smem

    def watched(accumulator, left, right):
        # The race detector does not see what the tensor cores read. It sees plain loads, which a fence orders alike.
        left[...], right[...]
        fence()
        wgmma(accumulator, left, right)

    # Copies take these threads in turn, and waiting for one hides a race on any earlier copy of its thread.
    settings = plgpu.InterpretGPUParams(detect_races=True, num_tma_threads_per_device=128)
    with plgpu.force_gpu_interpret_mode(settings), mock.patch.object(plgpu, "wgmma", watched):
        yield


def on_cpu_devices(count, file, function):
    """Calls a function of a test file in a process that has several devices."""
    settings = {"JAX_NUM_CPU_DEVICES": str(count), "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    code = f"import runpy; runpy.run_path({file!r})[{function!r}]()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | settings, check=True)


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
