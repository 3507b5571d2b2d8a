import dataclasses
import json

import numpy as np
import pytest
from PIL import Image
from scipy import linalg

import lidarverse_jax as lv
from helpers import files_in
from lidarverse_jax.evaluation import reports, runs, tallies
from lidarverse_jax.evaluation.metrics import birds_eye, features, support
from lidarverse_jax.evaluation.protocols import Protocol
from lidarverse_jax.evaluation.scores import VARIANTS


def mean_height(points_m, intensity):
    return [points_m[:, 2].mean(), points_m[:, 2].std()] if len(points_m) else [0, 0]


def test_the_truth_scores_perfectly_and_nothing_scores_worst(street):
    drive = street[:6]
    same, longer, empty = (
        runs.compare(drive.with_scans(change), drive, extractor=mean_height)["rows"]["predicted"]
        for change in (lambda s, _: s, lambda s, _: lv.Scan(1.01 * s.points_m), lambda s, _: s[:0])
    )
    assert same.keys() <= VARIANTS.keys()
    assert [same[name] for name in ("l1_m", "chamfer_m2", "jsd", "mmd", "frechet")] == pytest.approx([0] * 5, abs=1e-6)
    assert [same[name] for name in ("returned", "f_score", "ctc1_ratio", "support_recall")] == [1] * 4
    assert longer["absrel"] == pytest.approx(0.01, rel=0.1)
    worst = "l1_m", "chamfer_m2", "jsd", "mmd", "ctc1_m2", "ttce4_m", "icp_energy_m2"
    assert [empty[name] for name in worst] == [np.inf] * len(worst)
    assert [empty[name] for name in ("returned", "f_score", "support_recall", "empty_scans")] == [0, 0, 0, 6]


def test_two_folders_are_scored_from_the_command_line(lidarverse, street, tmp_path):
    lv.write_drive(street[:4], tmp_path / "true <b>|")
    lv.write_drive(street[2:4].with_scans(lambda scan, n: scan[: n * len(scan) // 2]), tmp_path / "made")
    status, out, _ = lidarverse(
        "evaluate", tmp_path / "made", tmp_path / "true <b>|", "--json", "--out", tmp_path / "out"
    )
    report = json.loads(out, parse_constant=pytest.fail)
    row = report["rows"]["predicted"]
    assert (status, report["scans"], row["l1_m"], row["returned"]) == (0, 2, None, pytest.approx(0.25, abs=0.03))
    assert row.keys() == report["variants"].keys()
    assert r"true \<b\>\|" in (tmp_path / "out/scores.md").read_text()
    status, _, errors = lidarverse("evaluate", tmp_path / "true <b>|", tmp_path / "made")
    assert (status, "no frames 0:2" in errors) == (2, True)


@pytest.mark.parametrize(
    ("options", "figures"),
    [
        (["forecasting", "--observed", 2, "--frames", 10], {"occ_l1_m@1s", "inner_chamfer_m2", "uncovered_l1_m"}),
        pytest.param(
            ["resimulation"], {"l1_m@interpolated", "chamfer_sum_m2", "l1_m@extrapolated"}, marks=pytest.mark.slow
        ),
        (["generation", "--frames", 9], {"jsd@7-8", "ctc4_ratio", "ttce4_m", "support_recall"}),
        (["reconstruction", "--frames", 3], {"pixel_l1_m", "drop_f1"}),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_protocol_gives_the_four_rows(lidarverse, tmp_path, options, figures):
    streets = "--streets", 2, "--sensor", "mini32"
    status, out, _ = lidarverse("evaluate", "--protocol", *options, *streets, "--json", "--out", tmp_path)
    report = json.loads(out)
    rows = report["rows"]
    assert (status, list(rows)[:4], report["windows"]) == (0, ["repeat", "raycast", "model", "fused"], 2)
    assert figures <= rows["model"].keys()
    low, high = report["intervals"]["model"]["jsd"]
    assert low < rows["model"]["jsd"] < high
    if options[0] != "generation":
        assert max(rows["model"]["l1_m"], rows["raycast"]["l1_m"]) < rows["repeat"]["l1_m"]
        assert rows["fused"]["returned"] > rows["raycast"]["returned"]
    assert Image.open(tmp_path / "scores.png").width >= 500
    assert json.loads((tmp_path / "scores.json").read_text()) == report


def test_shards_give_the_table_of_one_host_and_another_evaluation_is_refused(tmp_path):
    model, protocol = lv.load("raycast"), Protocol("forecasting", frames=1, observed=2)
    subjects, choice = runs.streets(2, 7, "mini32"), runs.Choice()
    whole = runs.evaluate(protocol, model, subjects)
    first, second = (runs.evaluate(protocol, model, subjects, choice, out=tmp_path, shard=(i, 2)) for i in (1, 0))
    assert (first, whole["windows"], reports.as_json(second)) == (None, 4, reports.as_json(whole))
    before = files_in(tmp_path)
    with pytest.raises(lv.InputError, match="another evaluation"):
        runs.evaluate(protocol, model, subjects[:1], out=tmp_path)
    assert files_in(tmp_path) == before

    seen = dataclasses.replace(model, trained_on=("procedural/10001",))
    assert "trained on procedural/10001" in reports.heading(runs.evaluate(protocol, seen, subjects, out=tmp_path))


def test_windows_are_disjoint_span_no_gap_and_fit_short_drives(street):
    assert Protocol("forecasting", 3, 3).starts(street[[*range(13), *range(14, 20)]]) == [0, 6, 13]
    lengths = [Protocol("forecasting").fitted(count, has_maps=False).length for count in (199, 56, 22, 6)]
    assert lengths == [60, 40, 20, 6]
    assert Protocol("resimulation", 20).cuts(10)["interpolated"].sum() == 11


def test_intervals_cover_the_mean_95_times_in_100():
    draws = np.random.default_rng(0).normal(3, 1, (1000, 4, 1)) + np.zeros(5)  # a window's scans are alike
    assert np.mean([low < 3 < high for _, (low, high) in map(tallies.mean_with_interval, draws)]) == pytest.approx(
        0.95, abs=0.02
    )


def test_set_distances_equal_their_definitions_at_any_size(monkeypatch):
    rng = np.random.default_rng(0)
    first, second = rng.poisson(1, (7, 100, 100)), rng.poisson(2, (5, 100, 100))
    whole = birds_eye.mmd(first, second)
    monkeypatch.setattr(birds_eye, "_BLOCK", 2)
    assert birds_eye.mmd(first, second) == pytest.approx(whole, rel=1e-9)

    a, b = rng.normal(size=(40, 6)), rng.normal(1, 2, (30, 6))
    root = linalg.sqrtm(np.cov(a.T) @ np.cov(b.T)).real
    expected = np.sum((a.mean(0) - b.mean(0)) ** 2) + np.trace(np.cov(a.T) + np.cov(b.T) - 2 * root)
    assert features.frechet_distance(a, b) == pytest.approx(expected)


def test_support_needs_30_true_points_and_10_predicted():
    poses = np.tile(np.eye(4), (3, 1, 1))
    poses[:, 1, 3] = 0, 5, 10
    true_m, made_m = (poses[:, :3, 3].repeat(counts, axis=0) for counts in ((30, 30, 29), (10, 9, 0)))
    assert support.supported(made_m, true_m, poses, np.ones((3, 3))).tolist() == [True, False]
