import numpy as np
import pytest
from scipy.integrate import solve_ivp

import lidarverse_jax as lv
from helpers import scan_bytes
from lidarverse_data.ground import on_ground
from lidarverse_data.poses import from_euler, invert, transform
from lidarverse_jax.models.ego import ego_state


@pytest.mark.parametrize("seed", range(4))
def test_poses_solve_the_bicycle_model(seed):
    random = np.random.default_rng(seed)
    speeds, angles = random.uniform(-5, 20, 6), random.uniform(-0.6, 0.6, 6) * (np.arange(6) > 0)
    poses = lv.Actions(speeds, angles, wheelbase_m=3.1, sensor_ahead_m=1.4).poses(np.eye(4), 0.1, np.eye(4))
    axle = [-1.4, 0, 0]
    for pose, speed, angle in zip(poses, speeds, angles, strict=True):

        def rates(_, state, speed=speed, angle=angle):
            return speed * np.array([np.cos(state[2]), np.sin(state[2]), np.tan(angle) / 3.1])

        x, y, yaw = axle = solve_ivp(rates, (0, 0.1), axle, rtol=1e-10, atol=1e-12).y[:, -1]
        np.testing.assert_allclose(
            pose, from_euler(np.array([x + 1.4 * np.cos(yaw), y + 1.4 * np.sin(yaw), 0]), yaw), atol=1e-7
        )


def test_a_tilted_and_turned_sensor_keeps_its_height_and_drives_ahead():
    world_from_sensor = from_euler(np.array([0, 0, 1.8]), -np.pi / 2, 0.04, -0.03)  # the vehicle's front is its y
    x, y = np.random.default_rng(0).uniform(-20, 20, (2, 3000))
    points_m = transform(invert(world_from_sensor), np.c_[x, y, (y > 8) * (y - 8)])  # with a bank beside the road
    poses = lv.Actions([10.0] * 20).poses(world_from_sensor, 0.1, on_ground(points_m, yaw_rad=np.pi / 2))
    np.testing.assert_allclose(poses[-1, :3, 3], [20, 0, 1.8], atol=0.05)


def test_the_ego_state_knows_no_place_and_no_mounting():
    sensor, poses = lv.load_sensor("mini32"), lv.Actions([5, 6, 7], 0.1).poses(np.eye(4), 0.1, np.eye(4))
    elsewhere = from_euler(np.array([5e5, 4e6, 30]), 2.0) @ poses @ from_euler(np.zeros(3), -np.pi / 2)
    state = ego_state(sensor, poses)
    np.testing.assert_allclose(ego_state(sensor.mounted(90, 180), elsewhere), state, atol=1e-5)
    assert not state[0].any() and state[2, 1] == pytest.approx(0.7, abs=0.01)


@pytest.mark.parametrize("given", [(np.nan, 0), (5, 2.0), (500, 0), ([1, 2], [0, 0, 0]), ([], 0), ([[1]], 0)])
def test_bad_actions_are_refused(given):
    with pytest.raises(lv.InputError, match="expected"):
        lv.Actions(*given)


@pytest.mark.parametrize(
    "text",
    [
        "5 10\n7.5 -2\n",
        "\ufeffSpeed and steering\r\n\r\n5,10\r\n7.5,-2\r\n,\r\n",
        "Speed;Steering\n5;10\n7,5;-2\n",
        "steering_deg,speed_mps\n10,5\n-2,7.5",
        "time\tSTEERING (deg)\tSPEED (km/h)\n0\t10\t18\n0.1\t-2\t27\n",
        "# speed [m/s] steer [rad]\n5 0.17453292519943295\n7.5 -0.03490658503988659\n",
    ],
)
def test_actions_read_as_people_save_them(text, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    np.testing.assert_allclose(lv.read_actions(tmp_path / "a.csv").table, [[5, np.deg2rad(10)], [7.5, np.deg2rad(-2)]])


@pytest.mark.parametrize("cell", ["n/a", "#DIV/0!", "\uff15"])
def test_a_damaged_first_row_is_not_taken_for_a_header(cell, tmp_path):
    (tmp_path / "a.csv").write_text(f"speed,steering\n{cell},10\n7.5,-2\n")
    with pytest.raises(lv.InputError, match="Line 2"):
        lv.read_actions(tmp_path / "a.csv")


def test_actions_are_the_poses_that_they_lead_to(mini, street):
    sim = lv.Simulator(mini)
    state, actions = sim.reset(0, street[:1]), lv.Actions([6.0] * 4, 0.1)
    made = sim.step(state, lv.Controls(actions=actions))[1]
    assert scan_bytes(made) == scan_bytes(sim.step(state, lv.Controls(made.poses))[1])
    forecast = lv.forecast(mini, street, observed=[0], frames=[2, 4], actions=lv.Actions(6.0, 0.1), fuse=False)
    np.testing.assert_allclose(forecast.poses, made.poses[[1, 3]], atol=0.01)
    assert np.linalg.norm(made.poses[-1, :3, 3] - street.poses[0, :3, 3]) == pytest.approx(2.4, abs=0.02)
    with pytest.raises(lv.InputError, match="Got 4 actions; expected 6"):
        lv.forecast(mini, street, observed=[0], frames="1:7", actions=actions)
