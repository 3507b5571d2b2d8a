"""Each metric against what its authors' own code returns."""

import itertools

import numpy as np

import parity_files
from lidarverse_data import icp
from lidarverse_jax.evaluation.metrics import birds_eye, clouds, features, images, temporal


def returns(scans_m):
    return [points_m[points_m.any(axis=1)] for points_m in scans_m]


def set_metrics(given):
    sets = returns(given["set_real"]), returns(given["set_gen"])
    real, made = ([birds_eye.histogram(points_m) for points_m in own] for own in sets)
    yield from {
        "r2dm_hist_real": real,
        "r2dm_hist_gen": made,
        "lidargen_mmd": birds_eye.mmd(real, made, "spectral"),
    }.items()
    yield from dict.fromkeys(("r2dm_jsd", "lidargen_jsd"), birds_eye.jsd(real, made)).items()
    yield from dict.fromkeys(("r2dm_mmd", "r2dm_mmd_f64"), birds_eye.mmd(real, made)).items()
    ungated = ([[birds_eye.histogram(points_m, (0, np.inf))] for points_m in own] for own in sets)
    yield "opendwm_jsd_paired", list(map(birds_eye.jsd, *ungated))
    for beams, reach_m in (32, 30), (64, 50):
        yield f"lidm_jsd_{beams}", birds_eye.jsd(*([birds_eye.lidm_occupancy(p, reach_m) for p in own] for own in sets))
        yield f"lidm_minmatch_{beams}", birds_eye.lidm_minimum_matching(*sets, reach_m)
    yield "r2dm_frechet", features.frechet_distance(given["feat_real"], given["feat_gen"])
    yield "r2dm_poly_mmd", features.polynomial_mmd(given["feat_real"], given["feat_gen"])


def pair_metrics(given):
    gaps = clouds.Gaps.between(*(pair := (given["pair_pred"], given["pair_gt"])))
    yield from dict.fromkeys(("lidm_cd", "occ_pair_cd"), gaps.chamfer_m2()).items()
    yield "occ_pair_cd_inner", clouds.inner_chamfer_m2(*pair)
    yield from {"lidar4d_cd": gaps.chamfer_m2("sum"), "lidar4d_fscore": gaps.f_score()}.items()
    for name, channel, peak in ("depth", "range", images.PEAK_RANGE_M), ("intensity", "intensity", 1):
        names = f"lidar4d_{name}_rmse", f"lidarrt_{name}_mae", f"lidar4d_{name}_medae", f"lidar4d_{name}_psnr"
        yield from zip(
            names, images.pixel_errors(given[f"img_pred_{channel}"], given[f"img_gt_{channel}"], peak), strict=True
        )
    for name, variant in ("lidar4d", "lidar4d"), ("lidarrt", "lidar_rt"):
        errors = images.drop_errors(given["img_pred_return_prob"], given["img_gt_range"] > 0, variant)
        yield from zip((f"{name}_drop_{figure}" for figure in ("rmse", "acc", "f1")), errors, strict=True)
    for case in "same", "other", "outside":
        *pair, origin_m = (given[f"fc_{case}_{part}"] for part in ("pred", "gt", "origin"))
        yield f"occ_{case}_cd", clouds.Gaps.between(*pair).chamfer_m2()
        yield f"occ_{case}_cd_inner", clouds.inner_chamfer_m2(*pair)
        yield from zip((f"occ_{case}_l1", f"occ_{case}_absrel"), clouds.occ_ray_errors(*pair, origin_m), strict=True)


def sequence_metrics(given):
    scans, poses = returns(given["seq_points"]), given["seq_poses"].astype(np.float64)
    for gap in range(1, 5):
        pairs = [(scans[t], scans[t + gap], np.linalg.inv(poses[t + gap]) @ poses[t]) for t in range(len(scans) - gap)]
        yield f"crafter_ctc_{gap}", list(itertools.starmap(temporal.ctc_m2, pairs))
        if gap > 2:
            yield f"crafter_ttce_{gap}", list(itertools.starmap(temporal.ttce_m, pairs))
            yield f"crafter_icp_{gap}", [icp.point_to_point(*pair[:2], np.eye(4)) for pair in pairs]
    energy = temporal.icp_energy(given["p2p_source"], given["p2p_target"], given["p2p_target_normals"])
    yield from {"lidardm_energy": energy.total_m2, "lidardm_outlier": energy.outliers}.items()


def test_every_value_matches():
    stored = parity_files.vectors("metrics")
    given, expected = (
        {k.removeprefix(part): v for k, v in stored.items() if k.startswith(part)} for part in ("in_", "out_")
    )
    found = dict(itertools.chain(set_metrics(given), pair_metrics(given), sequence_metrics(given)))
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        # 4D-Occ leaves 2 cm of slack around its box, and R2DM's float32 cancels.
        rtol = 1e-3 if name.endswith(("_l1", "_absrel")) else 1e-4 if name == "r2dm_mmd" else 1e-5
        np.testing.assert_allclose(found[name], value, rtol, atol=1e-5 * ("icp" in name), err_msg=name)


def test_the_normals_are_lidardms():
    stored = parity_files.vectors("metrics")
    alike = np.abs(np.vecdot(temporal.lidardm_normals(stored["in_p2p_target"]), stored["in_p2p_target_normals"]))
    assert np.mean(alike > 0.999) > 0.99
