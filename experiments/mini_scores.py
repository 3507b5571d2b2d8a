"""Scores a model on procedural streets that it was not trained on, and on any real drives that are named.

python experiments/mini_scores.py [DRIVE...] > experiments/results/mini_scores.json
"""

import argparse
import json
from pathlib import Path

import lidarverse_jax as lv
from lidarverse_jax.evaluation.scores import cars_placed, forecast_errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drives", nargs="*", type=Path)
    parser.add_argument("--model", default="mini")
    parser.add_argument("--first-street", type=int, default=10_000, help="tune on other streets than you report")
    parser.add_argument("--streets", type=int, default=64)
    given = parser.parse_args()

    models = lv.load(given.model), lv.load("raycast")
    streets = [lv.procedural_drive(given.first_street + i, 21) for i in range(given.streets)]
    rows = {}
    for seen in 1, 10:
        windows = [(street, range(seen), range(seen, seen + 4)) for street in streets]
        rows[f"streets, 4 frames after {seen}"] = forecast_errors(models, windows)
    rows["streets, cars in 21 frames from a map"] = cars_placed(models[0], streets)
    for path in given.drives:
        drive = lv.read_drive(path)
        windows = [(drive, range(i, i + 10), range(i + 10, i + 20)) for i in drive.frames[:-19:20]]
        rows[f"{path.name}, 10 frames after 10"] = forecast_errors(models, windows) | {
            "windows": {"count": len(windows)}
        }
    print(json.dumps({"first_street": given.first_street, "streets": given.streets, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
