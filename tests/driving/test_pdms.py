"""The PDMS-style terms on hand-made drives, and the controller."""

import numpy as np
import pytest

import lidarverse_jax as lv
from lidarverse_data.poses import from_euler
from lidarverse_data.vehicle import Route, Vehicle
from lidarverse_jax.driving.tracking import follow
from lidarverse_jax.evaluation.metrics.driving import Driven, comfort, pdms_style

STRAIGHT = Route.through(np.arange(-20, 200) + 0j)


def path(speed_mps, pedals):
    vehicles = [Vehicle(0j, 0.0, speed_mps)]
    for own in np.broadcast_to(pedals, (40, 2)):
        vehicles.append(vehicles[-1].driven(*own, 0.1))
    return vehicles


def scored(speed_mps, car=(0, 50, 0, 0), *, on_road=True, expert_m=40.0, lane_m=0):
    """`car` is another's x, y and velocity."""
    places_m = [[[car[0] + car[2] * n / 10, car[1] + car[3] * n / 10, 0]] for n in range(51)]
    rest = np.array([[4, 2, 1.5]]), ("a",), ("car",), np.array([True])
    boxes = [lv.Boxes(from_euler(np.array(place_m, float), 0.0), *rest) for place_m in places_m]
    route = STRAIGHT._replace(place_m=STRAIGHT.place_m + 1j * lane_m)
    return pdms_style(Driven(path(speed_mps, (0, 0)), boxes, np.full(41, on_road), route, 0.1), expert_m)


def test_the_score_weighs_its_terms():
    assert set(scored(10).values()) == {100}
    assert scored(5)["pdms_style"] == pytest.approx(100 * (5 * 0.5 + 5 + 2) / 12)
    assert scored(0, expert_m=4)["progress"] == 100
    assert scored(10, on_road=False)["pdms_style"] == 0
    nearly = scored(10, (50, 0, 0, 0))
    assert (nearly["no_collision"], nearly["time_to_collision"]) == (100, 0)
    assert nearly["pdms_style"] == pytest.approx(100 * 7 / 12)


@pytest.mark.parametrize(
    ("speed_mps", "car", "lane_m", "at_fault"),
    [
        (10, (30, 0, 0, 0), 0, True),  # a standing car
        (10, (15, 0, 5, 0), 0, True),  # a slower one
        (5, (-10, 0, 12, 0), 0, False),  # hit from behind, by one that then drives on through it
        (0, (20, 0, -10, 0), 0, False),  # it stands
        (5, (1, 4, 5, -1), 0, False),  # touched from the side, in its lane
        (5, (1, 4, 5, -1), 2, True),  # and out of it
    ],
)
def test_only_its_own_faults_are_collisions(speed_mps, car, lane_m, at_fault):
    assert scored(speed_mps, car, lane_m=lane_m)["no_collision"] == 100 * (not at_fault)


@pytest.mark.parametrize(
    ("speed_mps", "gentle", "harsh"), [(5, (2.2, 0), (2.6, 0)), (20, (-3.8, 0), (-4.3, 0)), (10, (0, 0.12), (0, 0.15))]
)
def test_comfort_has_navsims_limits(speed_mps, gentle, harsh):
    eased = np.minimum(np.arange(1, 41) / 20, 1)[:, None]
    assert comfort(path(speed_mps, eased * gentle), 0.1)
    assert not comfort(path(speed_mps, eased * harsh), 0.1)


@pytest.mark.parametrize("seed", range(6))
def test_the_controller_retraces_what_a_vehicle_can_do(seed):
    speed_mps, gain, turn = np.random.default_rng(seed).uniform([2, -2.5, -0.1], [10, 1.5, 0.1])
    wanted = path(speed_mps, np.sin(np.arange(1, 41) / 15)[:, None] * [gain, turn])[5::5]
    plan = np.array([(own.place_m.real, own.place_m.imag, own.yaw_rad) for own in wanted])
    found = path(speed_mps, follow(Vehicle(3 + 4j, 1.0, speed_mps), plan))[5::5]
    assert max(abs(a.place_m - b.place_m) for a, b in zip(found, wanted, strict=True)) < 0.4


def test_a_plan_to_stay_keeps_it_still_and_a_bad_one_is_refused():
    assert abs(path(0, follow(Vehicle(0j, 0.0, 0.0), np.zeros((8, 3))))[-1].place_m) < 1e-6
    for plan in np.zeros((7, 3)), np.full((8, 3), np.nan):
        with pytest.raises(lv.InputError, match="8 finite rows"):
            follow(Vehicle(0j, 0.0, 1.0), plan)
