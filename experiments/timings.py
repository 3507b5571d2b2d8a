"""Times each command and public function on a small input and on one ten times its size.

python experiments/timings.py DRIVE > experiments/results/timings.json

The drive needs 108 scans. A command runs in a new process, with an empty compilation cache and then three
times more, for the median. A function runs twice, in this process.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lidarverse_jax as lv

SIZES = 10, 100  # scans


def once(arguments: list[str], cache: str) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as out:
        start, line = time.perf_counter(), [sys.executable, "-m", "lidarverse_jax", *arguments]
        process = subprocess.Popen(line, cwd=out, stdout=sys.stderr, env=os.environ | {"XDG_CACHE_HOME": cache})
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"lidarverse {' '.join(arguments)} failed")
    return round(time.perf_counter() - start, 1), round(usage.ru_maxrss / 1024)


def command(small: list[str], large: list[str]) -> dict[str, float]:
    """The large input finds the small one's programs compiled."""
    with tempfile.TemporaryDirectory() as cache:
        first_s, first_mb = once(small, cache)
        again_s, again_mb = sorted(once(small, cache) for _ in range(3))[1]
        row = {"first_s": first_s, "first_mb": first_mb, "again_s": again_s, "again_mb": again_mb}
        return row | (dict(zip(("large_s", "large_mb"), once(large, cache), strict=True)) if large != small else {})


def command_lines(drive: str, part: str, scans: int) -> dict[str, list[str]]:
    """`part` is a folder with the drive's first scans."""
    frames, out = ("--frames", str(scans)), ("--out", "out")
    forecast = ["forecast", drive, "--observed", "8", "--frames", f"8:{8 + scans}", *out]
    return {
        "--help": ["--help"],
        "demo": ["demo"],
        "inspect": ["inspect", part],
        "convert": ["convert", drive, *frames, *out],
        "view": ["view", part, "--out", "out.gif"],
        "generate": ["generate", *frames, *out],
        "forecast": forecast,
        "forecast --model raycast": [*forecast, "--model", "raycast"],
        "resimulate": ["resimulate", drive, "--observed", str(scans), *frames, "--shift-left", "3.5", *out],
        "edit": ["edit", drive, *frames, "--insert", "car:12,3,0", *out],
        "evaluate": ["evaluate", part, drive],
        "prepare": ["prepare", part, *out],
        "import": ["import", str(Path(__file__).resolve().parents[1] / "tests/weights/released"), *out],
        "train debug": ["train", "debug", "--set", f"steps={scans}", *out],
    }


def calls(model: "lv.Model", scans: int, out: Path) -> dict[str, Callable[[], Any]]:
    street, simulator = lv.procedural_drive(11, 1 + scans), lv.Simulator(model)
    lv.write_drive(street, out, overwrite=True)
    log, controls = lv.read_drive(out), lv.Controls(street.poses[1:], street.boxes[1:], street.map)
    return {
        "procedural_drive": lambda: list(lv.procedural_drive(11, scans).scans()),
        "read_drive": lambda: list(lv.read_drive(out).scans()),
        "write_drive": lambda: lv.write_drive(log, out / "copy", overwrite=True),
        "with_estimated_poses": lambda: lv.with_estimated_poses(lv.Drive(log.frames, log.scan)),
        "generate": lambda: lv.generate(model, log, frames=scans),
        "forecast": lambda: lv.forecast(model, log, observed=1, frames=log.frames[1:]),
        "resimulate": lambda: lv.resimulate(model, log, observed=log.frames[::5], frames=scans, shift_left_m=1),
        "edit": lambda: lv.edit(model, log, frames=scans, insert=[("car", 12, 3, 0)]),
        "Simulator.step": lambda: simulator.step(simulator.reset(0, log[:1]), controls),
    }


def main(path: str) -> None:
    drive, functions = str(Path(path).resolve()), {}
    with tempfile.TemporaryDirectory() as scratch:
        for scans in SIZES:
            once(["convert", drive, "--frames", str(scans), "--out", f"{scratch}/{scans}"], scratch)
        small, large = (command_lines(drive, f"{scratch}/{scans}", scans) for scans in SIZES)
        commands = {name: command(small[name], large[name]) for name in small}
        model = lv.load("mini")  # only now, since a child's peak of memory starts at its parent's
        for figure, scans in zip(("first_s", "again_s", "large_first_s", "large_s"), sorted(SIZES * 2), strict=True):
            for name, call in calls(model, scans, Path(scratch, figure)).items():
                start, _ = time.perf_counter(), call()
                functions.setdefault(name, {})[figure] = round(time.perf_counter() - start, 2)
    print(json.dumps({"cores": os.cpu_count(), "scans": SIZES, "commands": commands, "functions": functions}, indent=1))


if __name__ == "__main__":
    main(sys.argv[1])
