"""What `lidarverse train adapt` gains: it trains on one drive, and `mini` is scored on another before and after.

python experiments/fine_tuning.py TRAINED_ON SCORED_ON [--set KEY=VALUE...] > experiments/results/fine_tuning.json
"""

import json
import subprocess
import sys
import tempfile
import time

import lidarverse_jax as lv
from lidarverse_data.readers import find_drives
from lidarverse_jax.evaluation import runs
from lidarverse_jax.evaluation.protocols import Protocol

FIGURES = "l1_m", "chamfer_m2", "returned", "uncovered_l1_m", "drop_f1", "intensity_rmse"


def scores(model: str, drive: str) -> dict[str, dict[str, float]]:
    """Over forecasts of ten frames after ten."""
    report = runs.evaluate(Protocol("forecasting", 10, 10), lv.load(model), runs.recorded(find_drives(drive)))
    return {row: {figure: report["rows"][row][figure] for figure in FIGURES} for row in ("model", "fused")}


def main(trained_on: str, scored_on: str, *options: str) -> None:
    lv.use_compilation_cache()
    with tempfile.TemporaryDirectory() as out:
        start, line = time.perf_counter(), ["train", "adapt", trained_on, "--out", out, *options]
        subprocess.run([sys.executable, "-m", "lidarverse_jax", *line], check=True, stdout=sys.stderr)
        minutes, after = (time.perf_counter() - start) / 60, scores(f"{out}/models/adapted", scored_on)
    print(json.dumps({"minutes": minutes, "before": scores("mini", scored_on), "after": after}, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
