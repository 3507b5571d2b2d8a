"""Times whole commands, each in a new process: with an empty compilation cache, then again. And a warm simulator.

python experiments/timings.py KITTI_DRIVE > experiments/results/timings.json
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import lidarverse_jax as lv


def once(arguments: tuple[str, ...], cache: str) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as out:
        start, line = time.perf_counter(), [sys.executable, "-m", "lidarverse_jax", *arguments, "--out", out]
        process = subprocess.Popen(line, stdout=sys.stderr, env=os.environ | {"XDG_CACHE_HOME": cache})
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"lidarverse {' '.join(arguments)} failed")
    return round(time.perf_counter() - start, 1), round(usage.ru_maxrss / 1024)


def command(*arguments: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        (first_s, peak_mb), (again_s, _) = once(arguments, cache), once(arguments, cache)
    return {"first_seconds": first_s, "again_seconds": again_s, "peak_mb": peak_mb}


def warm_simulator(blocks: int = 50) -> dict[str, float]:
    street, simulator, seconds = lv.procedural_drive(11, 1 + 4 * blocks), lv.Simulator(lv.load("mini")), []
    state = simulator.reset(0, observed=street[:1])
    for first in range(1, len(street), 4):
        block, start = street[first : first + 4], time.perf_counter()
        state, _ = simulator.step(state, lv.Controls(block.poses, block.boxes, street.map))
        seconds.append(time.perf_counter() - start)
    return {"frames_per_second": round(4 / statistics.median(seconds), 1)}


def main(drive: str) -> None:
    rows = {"demo": command("demo")}
    for frames in 40, 400:
        rows[f"generate, {frames} frames"] = command("generate", "--frames", str(frames))
    for model in "mini", "raycast":
        log = drive, "--model", model
        for frames in "10:20", "10:108":
            rows[f"forecast {frames}, {model}"] = command("forecast", *log, "--observed", "10", "--frames", frames)
        shifted = "--observed", "0,4,9,14", "--frames", "20", "--shift-left", "3.5"
        rows[f"resimulate 0:20, {model}"] = command("resimulate", *log, *shifted)
    rows["Simulator.step, warm"] = warm_simulator()
    print(json.dumps({"cores": os.cpu_count(), "rows": rows}, indent=1))


if __name__ == "__main__":
    main(sys.argv[1])
