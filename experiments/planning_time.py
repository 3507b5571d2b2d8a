"""What a plan adds to a block of four scans, in a run that plans after each.

python experiments/planning_time.py > experiments/results/planning_time.json
"""

import json

import numpy as np

import lidarverse_jax as lv
from lidarverse_data.vehicle import Vehicle
from lidarverse_jax.bench import measure, workloads
from lidarverse_jax.simulation.simulator import planner_grid

BLOCKS = 50


def main() -> None:
    model = lv.load("mini")
    street = workloads.street(planner_grid(model).sensor, 5 + 4 * BLOCKS)
    simulator, seconds = lv.Simulator(model, sensor=street.sensor), []
    state, vehicle = simulator.reset(0, street[:5]), Vehicle(0j, 0.0, 8.0, 0.0, 0.0)
    for first in range(5, len(street), 4):
        block = street[first : first + 4]
        controls = lv.Controls(block.poses, block.boxes, street.map)
        (state, _), block_s = measure.timed(lambda s=state, c=controls: simulator.step(s, c, donate=True))
        seconds.append((block_s, measure.timed(simulator.plan, state, vehicle)[1]))
    block_ms, plan_ms = 1000 * np.median(seconds[1:], axis=0)
    row = {"block_ms": block_ms, "plan_ms": plan_ms, "share": plan_ms / block_ms}
    print(json.dumps({"device": measure.device_name(), "rows": {"planning": row}}, indent=1))


if __name__ == "__main__":
    main()
