"""Every check and benchmark that needs an H100, from a bare checkout: nothing has to be installed but the dependencies.

python experiments/h100_report.py               # all parts
python experiments/h100_report.py PART...       # some of them; each is stopped after 8 minutes
python experiments/h100_report.py --small       # a rehearsal on any machine, written to standard output

Each part is a process of its own, so that its peak of memory is its own. Rows are saved as each part ends, beside the
other parts' rows for the same device and commit.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
LIMIT_S = 480
_DEVICE = "from lidarverse_jax.bench.measure import device_name; print(device_name())"


def _rollout(rows: int, *options: str) -> tuple[str, ...]:
    return "bench", "rollout", "--model", "random-2b", "--scans", f"{rows}x1024", *options


# A part is the arguments of pytest, or of the command line.
PARTS = {
    "parity": ("pytest", "tests/parity"),
    "kernels": ("pytest", "tests/kernels/test_dense.py", "tests/kernels/test_attention.py"),
    "attention": ("bench", "attention", "--no-sweep"),
    "rollout_64_bf16": _rollout(64),
    "rollout_64_fp8": _rollout(64, "--precision", "float8", "--no-stages"),
    "rollout_128_bf16": _rollout(128),
    "rollout_128_fp8": _rollout(128, "--precision", "float8", "--no-stages"),
    "teacher_train": ("bench", "train"),
    "cache": ("bench", "cache"),
    "attention_sweep": ("bench", "attention", "--beams", "64", "--no-peers"),
}
SMALL_PARTS = {
    "parity": ("pytest", "tests/parity/test_dit.py::test_released_angles_and_time_input"),
    "attention": ("bench", "attention", "--shape", "1x8x48x2x16", "--no-sweep"),
    "rollout": ("bench", "rollout", "--model", "mini", "--scans", "32x256", "--blocks", "2", "--precision", "float8"),
    "teacher_train": ("bench", "train", "--model", "mini", "--frames", "1", "--steps", "2"),
    "cache": ("bench", "cache", "--frames", "8", "--capacity", "131072"),
}


def python(*arguments: str) -> subprocess.CompletedProcess[str]:
    folders = [str(ROOT / name) for name in ("", "kernels", "data_pipelines", "configs")]
    settings = {
        "PYTHONPATH": os.pathsep.join([*folders, *filter(None, [os.environ.get("PYTHONPATH")])]),
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.92" if "train" in arguments else "0.6",  # the rest is for PyTorch's peers
    }
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=settings | dict(os.environ) | {"PYTHONPATH": settings["PYTHONPATH"]},
        stdout=subprocess.PIPE,
        text=True,
        timeout=LIMIT_S,
    )


def tests(name: str, paths: tuple[str, ...]) -> tuple[dict, bool]:
    with tempfile.TemporaryDirectory() as folder:
        done = python("-m", "pytest", "-q", "--tb=short", f"--junitxml={folder}/junit.xml", *paths)
        print(done.stdout, file=sys.stderr)
        counts = ElementTree.parse(f"{folder}/junit.xml").getroot()[0].attrib
    failed, skipped = int(counts["failures"]) + int(counts["errors"]), int(counts["skipped"])
    row = {"passed": int(counts["tests"]) - failed - skipped, "failed": failed, "skipped": skipped}
    return {name: row}, done.returncode == 0


def run(name: str, arguments: tuple[str, ...]) -> tuple[dict, bool]:
    """A part's rows, and whether it succeeded."""
    try:
        if arguments[0] == "pytest":
            return tests(name, arguments[1:])
        done = python("-m", "lidarverse_jax", *arguments, "--json")
        done.check_returncode()
        return json.loads(done.stdout)["rows"], True
    except (subprocess.SubprocessError, FileNotFoundError) as error:
        return {name: {"error": type(error).__name__}}, False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--small", action="store_true", help="tiny sizes, on any device")
    parser.add_argument("--out", type=Path, help="by default experiments/results/h100.json")
    parser.add_argument("--commit", help="what to record, where the checkout has no .git")
    given = parser.parse_args()
    parts = SMALL_PARTS if given.small else PARTS
    if unknown := set(given.parts) - set(parts):
        parser.error(f"no part {min(unknown)}; expected some of {', '.join(parts)}")
    device, out = python("-c", _DEVICE).stdout.strip(), given.out
    if not (given.small or out):
        if "H100" not in device:
            parser.error(
                f"JAX runs on {device!r}; expected an H100. Pass --out for another GPU, or --small to rehearse"
            )
        out = ROOT / "experiments/results/h100.json"
    describe = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
    commit = given.commit or subprocess.run(describe, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None

    report, failures = {"device": device, "commit": commit, "rows": {}}, []
    if out and out.exists() and (earlier := json.loads(out.read_text())) | {"rows": {}} == report:
        report = earlier
    for name in given.parts or parts:
        start = time.perf_counter()
        rows, succeeded = run(name, parts[name])
        print(f"{name}: {'done' if succeeded else 'FAILED'} in {time.perf_counter() - start:.0f} s", file=sys.stderr)
        failures += [] if succeeded else [name]
        report["rows"].pop(name, None)
        report["rows"] |= rows
        if out:
            out.parent.mkdir(parents=True, exist_ok=True)
            out.write_text(json.dumps(report, indent=1) + "\n")
    print(json.dumps(report, indent=1))
    sys.exit(f"Failed: {', '.join(failures)}" if failures else 0)


if __name__ == "__main__":
    main()
