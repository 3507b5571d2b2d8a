"""2,000 frames from `mini`, over 2 km and standing still: memory, block time and compilations as the run goes on.

python experiments/long_drive.py > experiments/results/long_drive.json
"""

import functools
import json
import resource
import time
from pathlib import Path

import jax
import numpy as np

import lidarverse_jax as lv
from lidarverse_data.trajectory import path_length_m
from lidarverse_jax.bench import measure, workloads

FRAMES, PARTS = 2000, 5
compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: compilations.extend([event] * ("/compile/" in event))
)


def run(simulator: lv.Simulator, street: lv.Drive, poses: np.ndarray) -> dict:
    state, _ = simulator.step(simulator.reset(0), lv.Controls(poses[:1], street.boxes[:1], street.map), donate=True)
    compilations.clear()
    seconds, parts = [], []
    for first in range(1, FRAMES, 4):
        start, block = time.perf_counter(), slice(first, first + 4)
        state, _ = simulator.step(state, lv.Controls(poses[block], street.boxes[block], street.map), donate=True)
        seconds.append(time.perf_counter() - start)
        if len(seconds) == FRAMES // PARTS // 4:
            resident_mb = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6
            filled = np.array(state.device.world.voxels.store.filled)
            parts.append(measure.block_figures(seconds, 4) | {"resident_mb": resident_mb, "voxels": int(filled.sum())})
            seconds = []
    return {"path_m": path_length_m(poses), "compilations": len(compilations), "each_400_frames": parts}


def main() -> None:
    model, street = lv.load("mini"), workloads.street("mini32", FRAMES + 1)
    simulator = functools.partial(lv.Simulator, model, sensor=street.sensor)
    rows = {
        "driving": run(simulator(), street, street.poses),
        "driving, in a cache that fills": run(simulator(cache_voxels=2**18), street, street.poses),
        "standing": run(simulator(), street, np.repeat(street.poses[:1], len(street), axis=0)),
    }
    print(json.dumps({"device": measure.device_name(), "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
