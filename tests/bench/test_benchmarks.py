import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lidarverse_jax as lv
from lidarverse_jax.bench import measure, numpy_cache
from lidarverse_jax.bench.cache import bench_cache
from lidarverse_jax.bench.dit_check import check_dit
from lidarverse_jax.models import streaming_dit

ROOT = Path(__file__).parents[2]
OPTIONAL = "grain", "tensorflow_datasets", "ml_collections", "tensorboardX", "pypcd4", "trimesh", "pyarrow", "pandas"


def test_the_report_runs_from_a_bare_checkout_without_the_optional_packages(tmp_path):
    checkout, blocked = tmp_path / "checkout", tmp_path / "blocked"
    for folder in "lidarverse_jax", "kernels", "data_pipelines", "configs", "experiments", "tests":
        shutil.copytree(ROOT / folder, checkout / folder, ignore=shutil.ignore_patterns("__pycache__", "results"))
    shutil.copy(ROOT / "pyproject.toml", checkout)
    blocked.mkdir()
    for name in (*OPTIONAL, "torch", "lidarverse_jax", "lidarverse_kernels", "lidarverse_data"):
        (blocked / f"{name}.py").write_text(f"raise ModuleNotFoundError('{name} is blocked', name='{name}')")
    out = tmp_path / "report.json"
    out.write_text(json.dumps({"device": "another", "commit": "old", "rows": {"stale": {}}}))
    command = [sys.executable, checkout / "experiments/h100_report.py", "--small", "--out", out, "--commit", "abc"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(blocked)}, cwd=tmp_path, check=True)

    report = json.loads(out.read_text())
    rows = report["rows"]
    assert (report["commit"], set(rows)) == ("abc", {"parity", "cache", "cache_numpy", "rollout_32_fp8"})
    assert rows["parity"]["passed"] > 0 == rows["parity"]["failed"]
    rollout = rows["rollout_32_fp8"]
    figures = "fps", "block_ms_median", "block_ms_p99", "peak_gb", "compile_s", "matmul_share", "commit_ms", "host_ms"
    assert all(rollout[name] > 0 for name in figures)
    assert rollout["voxels_in_reach"] > 20_000
    assert 1e-3 < rollout["dit_error"] < 0.15


def test_the_cache_equals_its_numpy_peer_on_a_real_drive(kitti, lidarverse):
    status, out, _ = lidarverse("bench", "cache", kitti, "--frames", 16, "--capacity", 2**18, "--json")
    rows = json.loads(out)["rows"]
    assert status == 0
    assert rows["cache"]["differing_pixels"] < 5e-4
    assert rows["cache"]["voxels"] == pytest.approx(rows["cache_numpy"]["voxels"], abs=20)


def test_a_wrong_cache_is_not_timed(street, monkeypatch):
    monkeypatch.setattr(numpy_cache, "_moved", lambda row, column, point_m: row[:3, 0] @ point_m)  # no rolling shutter
    with pytest.raises(measure.WrongResult, match="differ"):
        bench_cache(street, 2**17)


def test_a_wrong_dit_is_not_timed(mini, monkeypatch):
    monkeypatch.setattr(streaming_dit, "keep", lambda memory, *_: memory)
    with pytest.raises(measure.WrongResult, match="rollout's DiT"):
        check_dit(mini.config, mini.networks, peer=False)


def test_the_pytorch_peer_is_the_same_network(released):
    pytest.importorskip("torch")
    model = lv.load(released)
    assert check_dit(model.config, model.networks, peer=True) < 0.03


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--scans", "big"), "as 64x1024"),
        (("--scans", "30x256"), "multiples of 8"),
        (("--model", "raycast"), "causal model"),
        (("--blocks", "0"), "1 to 10,000"),
        (("--kv-frames", "1"), "2 to 256"),
    ],
)
def test_mistakes_get_a_message(lidarverse, arguments, message):
    status, _, errors = lidarverse("bench", "rollout", *arguments)
    assert status == 2
    assert message in errors
