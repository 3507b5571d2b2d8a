"""What the K/V length, the spatial cache, its confirmation threshold and the steps do to a model's own forecasts.

python experiments/ablations.py [DRIVE...] [--model MODEL] > experiments/results/ablations.json

Without drives it runs on held-out procedural streets.
"""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

import lidarverse_jax as lv
from lidarverse_data.readers import find_drives
from lidarverse_jax.evaluation import runs
from lidarverse_jax.evaluation.protocols import Protocol

FIGURES = "l1_m", "chamfer_m2", "returned"


def with_cache(model: lv.Model, **changes: Any) -> lv.Model:
    cache = dataclasses.replace(model.config.cache, **changes)
    return dataclasses.replace(model, config=dataclasses.replace(model.config, cache=cache))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drives", nargs="*", type=Path)
    parser.add_argument("--model", default="mini")
    parser.add_argument("--frames", type=int, default=10, help="observed, and then forecast")
    parser.add_argument("--streets", type=int, default=8)
    given = parser.parse_args()
    lv.use_compilation_cache()
    model, protocol = lv.load(given.model), Protocol("forecasting", given.frames, given.frames, fuse=False)
    subjects = runs.recorded([source for path in given.drives for source in find_drives(path)])
    subjects = subjects or runs.streets(given.streets, protocol.length, model.config.sensor)
    kept, confirmed = model.config.sampler.frames, model.config.cache.min_observations
    variants = {"as it is": model, "no spatial cache": with_cache(model, enabled=False)}
    variants |= {f"{count} K/V frames": model.with_options(kv_frames=count) for count in (2, 2 * kept - 1)}
    variants |= {f"confirmed by {n} scans": with_cache(model, min_observations=n) for n in (1, 2, 3) if n != confirmed}
    variants |= {f"{steps} steps": model.with_options(steps=steps) for steps in (1, 2, 8)}
    rows, intervals = {}, {}
    for name, variant in variants.items():
        report = runs.evaluate(protocol, variant, subjects)
        rows[name], intervals[name] = (
            {f: report[part]["model"].get(f) for f in FIGURES} for part in ("rows", "intervals")
        )
    print(
        json.dumps(
            {
                "model": model.name,
                "split": report["split"],
                "scans": report["scans"],
                "rows": rows,
                "intervals": intervals,
            },
            indent=1,
        )
    )


if __name__ == "__main__":
    main()
