"""How drives come through their range images, and how fast they are read, projected and prepared.

python experiments/drives.py DRIVE... > experiments/results/drives.json
"""

import argparse
import json
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from lidarverse_data.calibration import calibrated, sensor_of
from lidarverse_data.compensation import as_measured
from lidarverse_data.converting import converted
from lidarverse_data.drive import Drive
from lidarverse_data.preparing import prepare
from lidarverse_data.readers import find_drives, read_drive


def round_trip(drive: Drive) -> dict[str, float]:
    """Over every scan."""
    medians_cm, empty_rows = [], []
    for original, made in zip(drive.scans(), converted(drive).scans(), strict=True):
        medians_cm.append(100 * np.median(KDTree(original.points_m, balanced_tree=False).query(made.points_m[::5])[0]))
        empty_rows.append(sensor_of(drive).rows - len(np.unique(made.row)))
    return {
        "round_trip_cm": float(np.median(medians_cm)),
        "worst_scan_cm": float(max(medians_cm)),
        "scans_with_an_empty_row": int(np.count_nonzero(empty_rows)),
    }


def speed(drive: Drive) -> dict[str, float]:
    """In one thread. Memory is traced over a tenth of the scans and over all, apart from the timing."""
    measured, sensor = as_measured(drive), sensor_of(drive)

    def project(count: int) -> None:
        for number in range(count):
            measured.scan(drive.frames[number % len(drive)]).range_image(sensor)

    start = time.perf_counter()
    project(100)
    figures = {"scans_per_s": 100 / (time.perf_counter() - start)}
    for count in 10, 100:
        tracemalloc.start()
        project(count)
        figures[f"peak_mb_over_{count}"] = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drives", nargs="+", type=Path)
    rows = {}
    for path in parser.parse_args().drives:
        drive = calibrated(read_drive(path))
        row = {"format": drive.format, "scans": len(drive), "sensor": sensor_of(drive).name} | speed(drive)
        with tempfile.TemporaryDirectory() as out:
            start = time.perf_counter()
            if len(drive) > 20:
                row["prepared_per_s"] = prepare({"train": find_drives(path)}, out).scans / (time.perf_counter() - start)
        rows[path.name] = row | round_trip(drive)
    print(json.dumps({"rows": rows}, indent=1))


if __name__ == "__main__":
    main()
