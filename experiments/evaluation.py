"""The tables of docs/evaluation.md. It writes them in Markdown, and in full to experiments/results/evaluation.json.

python experiments/evaluation.py KITTI_0001 KITTI_0048 KITTI_0052 PANDASET_002 [--model MODEL]
"""

import argparse
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import lidarverse_jax as lv
from lidarverse_data.calibration import sensor_of
from lidarverse_data.compensation import as_measured
from lidarverse_data.geometry import in_range, look_up, project, to_world
from lidarverse_data.poses import Sweep
from lidarverse_data.readers import find_drives
from lidarverse_jax.evaluation import reports, runs, scores
from lidarverse_jax.evaluation.protocols import SOURCES, Protocol

RESULTS = Path(__file__).parent / "results/evaluation.json"
FORECAST, RESIMULATION = Protocol("forecasting", frames=10, observed=10), Protocol("resimulation")
HELD_OUT = 2, 7, 12, 17
SHOWN = "l1_m", "chamfer_m2", "returned", "uncovered_l1_m"


def plain(observed: lv.Drive, target: lv.Drive) -> lv.Scan:
    """All the observed points, with the sensor's motion within each sweep. The nearest wins each ray."""
    sensor, image = sensor_of(target), np.full(sensor_of(target).shape, np.inf)
    for scan, *sweep in zip(observed.scans(), *observed.sweeps(), strict=True):
        own = look_up(sensor, scan.points_m)
        world_m = to_world(Sweep(*sweep), sensor.sweep_fraction(own.column), scan.points_m)
        pixel = project(
            sensor, Sweep(*(part[0] for part in target.sweeps())), world_m[own.range_m > sensor.min_range_m]
        )
        seen = pixel.in_fan & in_range(sensor, pixel.range_m)
        np.minimum.at(image, (pixel.row[seen], pixel.column[seen]), pixel.range_m[seen])
    return lv.Scan.from_range_image(sensor, np.nan_to_num(image, posinf=0), measured=True)


def against_plain(model: lv.Model, drive: lv.Drive, starts: Sequence[int]) -> dict[str, Any]:
    """The default output, as `lv.forecast` and `lv.resimulate` give it, beside plain re-projection."""
    drive, found = as_measured(lv.calibrated(drive)), {}
    for name, task, sources, targets in (
        ("forecast", lv.forecast, range(10), [19]),
        ("resimulate", lv.resimulate, SOURCES, HELD_OUT),
    ):
        for start in starts:
            observed = [start + own for own in sources]
            made = task(
                model,
                drive,
                observed=observed,
                frames=range(observed[-1] + 1 if task is lv.forecast else start, start + 20),
            )
            for frame in (start + own for own in targets):
                target, nearest = drive.select([frame]), [min(observed, key=lambda own: abs(own - frame))]
                rows = {
                    "plain, all": plain(drive.select(observed), target),
                    "plain, nearest": plain(drive.select(nearest), target),
                }
                for row, scan in (rows | {"default": made.scan(frame)}).items():
                    figures = scores.paired(*(scores.Scored(own, target, 0) for own in (scan, drive.scan(frame))))
                    found.setdefault(name, {}).setdefault(row, []).append([figures[figure] for figure in SHOWN[:3]])
    return {
        name: {row: dict(zip(SHOWN, np.mean(x, 0).tolist(), strict=False)) for row, x in rows.items()}
        for name, rows in found.items()
    }


def line(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |")


def table(tables: dict[str, Any], figures: Sequence[str]) -> None:
    line("Drives", "Row", *(f"`{figure}`" for figure in figures))
    print("|" + "---|" * (2 + len(figures)))
    for name, report in tables.items():
        label = (
            f"{name}, {report['windows']} window"
            + "s" * (report["windows"] > 1)
            + " (trained on)" * bool(report["trained_on"])
        )
        for number, (row, own) in enumerate(reports.cells(report).items()):
            if row != "real":
                line("" if number else label, f"`{row}`", *(own.get(figure, "") for figure in figures))
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drives", nargs=4, type=Path)
    parser.add_argument("--model", default="mini")
    given = parser.parse_args()
    lv.use_compilation_cache()
    model = lv.load(given.model)
    first, second, third, pandaset = (runs.recorded(find_drives(path)) for path in given.drives)
    # The settings of raycast and fusion were tuned on other frames of KITTI 0001, and on the first 20 of PandaSet.
    kitti = {"0001": (first, (10, 60)), "0048": (second, (0,)), "0052": (third, (0, 20))}
    sets = {f"KITTI {name}": (subjects, runs.Choice(starts)) for name, (subjects, starts) in kitti.items()}
    sets["PandaSet 002"] = pandaset, runs.Choice((20, 36))
    sets["Streets"] = runs.streets(16, 20, model.config.sensor), runs.Choice()
    results = {
        "against_plain": {name: against_plain(model, own[0].open(), starts) for name, (own, starts) in kitti.items()}
    }
    for protocol in FORECAST, RESIMULATION, Protocol("reconstruction", temporal_every=0):
        each = (
            sets
            if protocol.name != "reconstruction"
            else {name: (own, choice._replace(windows=1)) for name, (own, choice) in sets.items()}
        )
        results[protocol.name] = {name: runs.evaluate(protocol, model, *own) for name, own in each.items()}
    generation, long = Protocol("generation", temporal_every=60), runs.streets(8, 128, model.config.sensor)
    results["generation"] = {
        f"Streets, from a {condition}": runs.evaluate(dataclasses.replace(generation, condition=condition), model, long)
        for condition in ("map", "scan")
    }
    for tables in list(results.values())[1:]:
        for report in tables.values():
            del report["curves"], report["variants"], report["frames"]
    RESULTS.write_text(
        json.dumps(json.loads(reports.as_json(results), parse_float=lambda x: float(f"{float(x):.5g}"))) + "\n"
    )

    for name, tasks in results["against_plain"].items():
        for task, rows in tasks.items():
            line(
                name,
                task,
                *(f"{own['l1_m']:.3f} / {own['chamfer_m2']:.3f} / {own['returned']:.0%}" for own in rows.values()),
            )
    print()
    table(results["forecasting"], [*(f"{figure}@1s" for figure in SHOWN[:3]), SHOWN[3]])
    table(results["resimulation"], SHOWN)
    table(results["reconstruction"], [*SHOWN[:3], "pixel_l1_m", "stray"])
    table(results["generation"], ["jsd", "jsd@1-20", "jsd@108-127", "ctc1_ratio", "support_recall"])


if __name__ == "__main__":
    main()
