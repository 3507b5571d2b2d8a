import jax
import numpy as np
import pytest

import lidarverse_jax as lv
from helpers import scan_bytes
from lidarverse_data.geometry import inside_box, lift
from lidarverse_data.poses import invert, transform
from lidarverse_jax.streets import road, scanner
from lidarverse_jax.streets.scanner import Surface

SENSOR = lv.load_sensor("mini32")
scan = jax.jit(scanner.scan, static_argnums=1)
natural_street = jax.jit(lambda seed: road.natural(road.new_street(jax.random.key(seed))))


def test_a_frame_depends_only_on_its_seed_and_number(street):
    assert scan_bytes(lv.procedural_drive(3, [7, 12], "mini32", natural=False)) == scan_bytes(street.select([7, 12]))
    assert scan_bytes(lv.procedural_drive(4, [7], "mini32", natural=False)) != scan_bytes(street.select([7]))


@pytest.mark.parametrize("frame", [0, 3000])
def test_poses_and_boxes_match_the_scans(frame):
    seen = set()
    for seed in range(8):
        scans, surface = jax.device_get(scan(street := natural_street(seed), SENSOR, frame))
        world_m, hit, boxes = lift(SENSOR, scans.sweeps, scans.range_m), scans.range_m > 0, scans.boxes
        above_m = world_m[..., 2] - jax.jit(road.ground_m)(street, world_m[..., 0], world_m[..., 1])
        assert np.abs(above_m[hit & (surface == Surface.GROUND)]).max() < 0.04
        assert np.quantile(above_m[hit], 0.001) > -0.04
        on_objects_m = world_m[hit & (surface >= Surface.VEHICLE)][:, None]
        held = inside_box(on_objects_m, boxes.world_from_box[boxes.valid], boxes.size_m[boxes.valid]).any(axis=1)
        assert (~held).sum() <= 2
        assert not inside_box(scans.sweeps.world_from_start[:3, 3], boxes.world_from_box, boxes.size_m * 1.2)[
            boxes.valid
        ].any()
        assert 0.6 < hit.mean() < 1
        seen |= set(surface[hit].tolist())
    assert seen == set(Surface)


def test_vehicles_stand_on_the_hills_and_lean_with_them():
    street = natural_street(1)
    street = street._replace(nature=street.nature._replace(grade=np.float32(0.07)))
    boxes = jax.device_get(scan(street, SENSOR, 0)[0].boxes)
    vehicles = jax.tree.map(lambda x: x[boxes.valid & (boxes.size_m[:, 0] > 3)], boxes)
    wheels = np.float32([[x, y, -0.5] for x in (-0.4, 0.4) for y in (-0.4, 0.4)])
    x, y, z = transform(vehicles.world_from_box[:, None], wheels * vehicles.size_m[:, None]).T
    assert np.ptp(z) > 3
    assert np.abs(z - road.ground_m(street, x, y)).max() < 0.05


def test_tracks_last_and_only_moving_ones_move(street):
    before, after = (
        {t: (p[:3, 3], m) for t, p, m in zip(b.track, b.world_from_box, b.moving, strict=True)}
        for b in street.boxes[:2]
    )
    assert len(before) == len(street.boxes[0])
    steps = {moving: [] for moving in (False, True)}
    for track in before.keys() & after.keys():
        steps[before[track][1]].append(np.linalg.norm(after[track][0] - before[track][0]))
    assert max(steps[False]) < 1e-4
    assert min(steps[True]) > 0.01 and max(steps[True]) < 2.5


def test_a_sweep_ends_where_the_next_starts(street):
    np.testing.assert_allclose(street.motion[:-1], invert(street.poses[:-1]) @ street.poses[1:], atol=1e-4)


def test_the_map_follows_a_long_curved_drive_and_has_each_line_once():
    drive = lv.procedural_drive(5, 400, "mini32")
    assert set(drive.map.kinds) == {"lane_line", "road_edge", "crosswalk", "pole"}
    segments_m = drive.map.segments()
    assert len(np.unique(segments_m.round(2), axis=0)) == len(segments_m)
    edges_m = segments_m[np.array(drive.map.kinds) == "road_edge"].reshape(-1, 3)
    assert np.linalg.norm(drive.poses[:, None, :2, 3] - edges_m[:, :2], axis=-1).min(axis=1).max() < 10
    assert np.ptp(np.arctan2(drive.poses[:, 1, 0], drive.poses[:, 0, 0])) > 0.1


def test_any_sensor():
    sensor = lv.Sensor("own", (3.0, -4.0, -9.0), 100, rate_hz=20.0, max_range_m=40.0)
    drive = lv.procedural_drive(0, 2, sensor)
    assert drive.times_s.tolist() == [0, 0.05]
    assert 150 < len(drive.scan(1)) <= 300
    assert np.linalg.norm(drive.scan(1).points_m, axis=1).max() <= 40
