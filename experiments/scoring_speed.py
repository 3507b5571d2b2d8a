"""The time to score two full scans, and the time and memory to compare two large sets.

python experiments/scoring_speed.py DRIVE > experiments/results/scoring_speed.json
"""

import json
import resource
import statistics
import sys
import time

import numpy as np

from lidarverse_data.calibration import calibrated
from lidarverse_data.compensation import as_measured
from lidarverse_data.readers import read_drive
from lidarverse_jax.evaluation import scores, tallies

WINDOWS, FRAMES = 100, 100


def main(path: str) -> None:
    drive, seconds, histograms = as_measured(calibrated(read_drive(path)))[:21], [], []
    scans = list(drive.scans())
    for position in range(1, len(drive)):
        start = time.perf_counter()
        rows = {
            "model": scores.Scored(scans[position - 1], drive, position),
            "real": scores.Scored(scans[position], drive, position),
        }
        (found,) = scores.frame_scores([rows], reference=drive.poses[0])
        seconds.append(time.perf_counter() - start)
        histograms.append(found["real"]["histogram"])
    rng = np.random.default_rng(0)
    frames = (
        {row: {"histogram": rng.poisson(histograms[n % 20]).astype(np.int32)} for row in rows} for n in range(FRAMES)
    )
    window, start = tallies.packed(frames), time.perf_counter()
    tallies.tabled([tallies.unpacked(window) for _ in range(WINDOWS)], {}, paired=False)
    sets = {"scans_a_side": WINDOWS * FRAMES, "seconds": time.perf_counter() - start}
    sets["peak_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(json.dumps({"rows": {"pair": {"seconds": statistics.median(seconds)}, "sets": sets}}, indent=1))


if __name__ == "__main__":
    main(sys.argv[1])
