import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lidarverse_jax as lv
from lidarverse_jax.bench import attention, measure, numpy_cache
from lidarverse_jax.bench.cache import bench_cache
from lidarverse_jax.bench.dit_check import check_dit
from lidarverse_jax.models import streaming_dit
from lidarverse_kernels import xla

ROOT = Path(__file__).parents[2]
OPTIONAL = "grain", "tensorflow_datasets", "ml_collections", "tensorboardX", "pypcd4", "trimesh", "pyarrow", "pandas"


@pytest.mark.slow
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
    assert report["commit"] == "abc"
    assert {"cache", "cache_numpy"} < set(rows) and "stale" not in rows
    for name in "attention_forward", "attention_train":
        assert rows[name]["peer"] == "gather"
        assert rows[name]["speedup"] == pytest.approx(rows[name]["peer_ms"] / rows[name]["ms"])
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


def test_a_wrong_kernel_is_not_timed_and_a_wrong_peer_is_left_out(monkeypatch):
    def run():
        return attention.bench_attention({(1, 6, 40, 1, 8): 2}, (5, 35), None, None, peers=True, sweep=True)

    monkeypatch.setattr(measure, "has_torch", lambda: False)
    monkeypatch.setattr(attention, "_gather", lambda q, k, v, window: q + k + v)
    rows = run()
    assert (rows["forward_1x6x40x1x8"]["gather_ms"][:5], rows["attention_forward"]["peer"]) == ("wrong", None)
    assert rows["attention_train"]["ms"] == 2 * rows["train_1x6x40x1x8"]["ms"]
    assert len(rows["sweep_train_1x6x40x1x8"]) == len(xla.TILINGS)
    monkeypatch.setattr(xla, "tile_columns", lambda window, tile, halo: np.ones((tile, tile + 2 * halo), bool))
    with pytest.raises(measure.WrongResult, match="reference"):
        run()


def test_the_pytorch_peer_is_the_same_network(released, mini):
    pytest.importorskip("torch")
    model = lv.load(released)
    assert check_dit(model.config, model.networks, peer=True) < 0.03
    assert check_dit(mini.config, mini.networks, peer=True) < 0.005


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rollout --scans big", "as 64x1024"),
        ("rollout --scans 30x256", "multiples of 8"),
        ("rollout --model raycast", "causal model"),
        ("rollout --blocks 0", "1 to 10,000"),
        ("rollout --kv-frames 1", "2 to 256"),
        ("attention --shape 8x32x512", "as 8x32x512x4x32"),
        ("attention --shape 1x4x64x1x16", "4 rows"),
        ("attention --shape 999x999x999x99x99", "at most"),
        ("attention --window 4x35", "odd"),
        ("attention --beams 30", "multiple of 8"),
        ("attention --implementation mosaic_gpu", "Hopper"),
    ],
)
def test_mistakes_get_a_message(lidarverse, arguments, message):
    status, _, errors = lidarverse("bench", *arguments.split())
    assert status == 2
    assert message in errors
