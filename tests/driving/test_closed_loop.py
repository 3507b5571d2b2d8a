"""Trips, the environments and the planner, with a tiny untrained model."""

import dataclasses
import json

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from toy import CONFIG, logged, random_networks

import lidarverse_jax as lv
from lidarverse_data.poses import invert
from lidarverse_data.vehicle import PLAN_TIMES_S, Vehicle
from lidarverse_jax.driving import policies
from lidarverse_jax.driving.environment import DriveEnv
from lidarverse_jax.driving.episode import Episode
from lidarverse_jax.driving.scenes import ProceduralScene, RecordedScene
from lidarverse_jax.evaluation import planning, reports
from lidarverse_jax.memory.spatial import Scans
from lidarverse_jax.models import codec
from lidarverse_jax.models.action_dit import ActionDiT, PlannerConfig, careful_plan, status_of
from lidarverse_jax.models.config import Sampler
from lidarverse_jax.objectives.planning import features_of
from lidarverse_jax.simulation.course import Scheduler
from lidarverse_jax.simulation.frames import frames_of, stack_sweeps
from lidarverse_jax.training import recipes, run
from lidarverse_jax.training.sources import Clip
from lidarverse_jax.training.trip_examples import Trips
from lidarverse_jax.weights import package

SENSOR = CONFIG.sensor
DIT = dataclasses.replace(CONFIG.dit, ego_state=True)
TINY = dataclasses.replace(CONFIG, dit=DIT, sampler=Sampler(2, frames=5), planner=PlannerConfig(8, 2))


@pytest.fixture(scope="module")
def model():
    return lv.Model("tiny", TINY, random_networks(TINY))


@pytest.mark.slow
def test_the_expert_turns_and_brakes_where_going_straight_on_fails():
    found = [ProceduralScene(seed, SENSOR) for seed in range(500, 530)]
    assert {Episode(scene).command for scene in found} == {"left", "straight", "right"}
    rows = {"expert": policies.expert, "coasting": policies.constant_velocity}
    expert, coasting = zip(*(planning.open_loop(scene, rows).values() for scene in found), strict=True)
    for term in "no_collision", "drivable_area":
        assert min(own[term] for own in expert) == 100 > min(own[term] for own in coasting)


@pytest.mark.filterwarnings("error")
def test_gymnasiums_checker_passes_with_each_sensor(model):
    for sensor in "exact", model:
        check_env(gymnasium.make("LidarVerse-v0", model=sensor, sensor=SENSOR).unwrapped)


def test_the_vehicle_moves_as_told_and_a_bad_action_changes_nothing():
    env, clean = (DriveEnv("exact", sensor=SENSOR, scans_per_step=4) for _ in range(2))
    with pytest.raises(lv.InputError, match="reset"):
        env.step(np.zeros((4, 2)))
    (before, _), _ = env.reset(seed=3), clean.reset(seed=3)
    for action in np.full((4, 2), np.nan), np.full((4, 2), 1.01), np.zeros(2), np.full((4, 2), "0"), None:
        with pytest.raises(lv.InputError, match="from -1 to 1"):
            env.step(action)
    (after, reward, *_), expected = (own.step(np.tile([0.5, 0], (4, 1))) for own in (env, clean))
    np.testing.assert_equal(after, expected[0])
    assert after["ego"][0] == pytest.approx(before["ego"][0] + 0.8, abs=1e-4)
    poses = env.episode.seen().poses
    assert (invert(poses[4]) @ poses[8])[0, 3] == pytest.approx(0.4 * (before["ego"][0] + 0.4), rel=0.01)
    assert reward == pytest.approx(0.4 * (before["ego"][0] + 0.4), rel=0.05)


def test_leaving_the_road_or_hitting_something_ends_an_episode():
    env, endings = DriveEnv("exact", sensor=SENSOR, scans_per_step=4), set()
    for scene in range(500, 508):
        env.reset(options={"scene": scene})
        while not any((result := env.step(np.tile([0.5, -0.1], (4, 1))))[2:4]):
            pass
        assert result[2]
        endings.add("collision" if result[4]["collision"] else "off_road" * result[4]["off_road"])
    assert endings == {"collision", "off_road"}


@pytest.mark.parametrize("sensor", ["exact", pytest.param("model", marks=pytest.mark.slow)])
def test_each_of_a_vector_is_the_single_environment_and_starts_again(model, sensor):
    settings = {"model": sensor if sensor == "exact" else model, "sensor": SENSOR, "max_scans": 2}
    many, one = gymnasium.make_vec("LidarVerse-v0", 2, **settings), DriveEnv(**settings)
    found, expected = [many.reset(seed=5)[0]], [one.reset(seed=6)[0]]
    found += [many.step(np.full((2, 2), 0.1))[0] for _ in range(4)]
    expected += [one.step([0.1, 0.1])[0], one.step([0.1, 0.1])[0], one.reset()[0], one.step([0.1, 0.1])[0]]
    for batch, own in zip(found, expected, strict=True):
        assert batch in many.observation_space
        np.testing.assert_array_equal(batch["ego"][1], own["ego"])
        assert np.mean(np.abs(batch["range_m"][1] - own["range_m"]) > 0.05) < 0.02


def test_a_log_with_no_boxes_is_retraced_safely_and_its_scans_stop_the_vehicle(street):
    scene = RecordedScene(dataclasses.replace(street, boxes=None, map=None))
    np.testing.assert_allclose(scene.pose(scene.start), street.poses[4], atol=0.01)
    assert scene.start.speed_mps == pytest.approx(10 * street.motion[3, 0, 3], rel=0.03)
    assert Episode(scene).drive(np.zeros((10, 2)))[:2] == (False, False)
    boxes = street.boxes[4][np.array(street.boxes[4].label) == "car"]
    places_m = boxes.world_from_box[:, 0, 3] + 1j * boxes.world_from_box[:, 1, 3]
    assert scene.blocked(0, scene.start._replace(place_m=min(places_m, key=lambda m: abs(m - scene.start.place_m)) - 1))
    assert not scene.on_road(scene.start._replace(place_m=scene.start.ahead_m(5j)))


def test_the_true_future_does_not_change_the_plan_and_the_past_does(model, street):
    def planned(log):
        return policies.Planner(model)(Episode(RecordedScene(log)))

    def scan(frame, changed):
        return street.scan(19 - frame if frame in changed else frame)

    poses = street.poses.copy()
    poses[5:, 1, 3] += 0.05 * np.arange(1, 16)
    boxes = street.boxes[:5] + street.boxes[:15]
    future = dataclasses.replace(street, scan=lambda n: scan(n, range(5, 20)), poses=poses, motion=None, boxes=boxes)
    np.testing.assert_array_equal(planned(future), planned(street))
    assert np.abs(planned(dataclasses.replace(street, scan=lambda n: scan(n, [4]))) - planned(street)).max() > 1e-3


def test_training_shows_the_planner_what_a_simulator_does(model):
    episode, scheduler = Episode(ProceduralScene(500, SENSOR)), Scheduler(TINY, 4, 4)
    past, networks = episode.recent, model.networks
    frames, range_m = frames_of(past.sweeps(), None), np.array([codec.image_of(TINY, s, SENSOR) for s in past.scans()])
    origin_m, _ = scheduler.follow(None, frames[0])
    scans = Scans(range_m, stack_sweeps(frames, origin_m), scheduler.boxes(frames, origin_m), np.ones(5, bool))

    @jax.jit
    def as_trained(clip):
        told = Trips().past(TINY, networks["tokenizer"], clip, jax.random.key(0))
        features = features_of(TINY, networks["dit"], jax.tree.map(lambda x: x[None], told))
        status = status_of(episode.vehicle, episode.scene.route.command(episode.vehicle.place_m))[None]
        return careful_plan(ActionDiT(TINY.planner, 2), networks["planner"], status, features, jax.random.key(0))

    expected = as_trained(Clip(scans, scheduler.segments(None, frames, origin_m)))
    np.testing.assert_allclose(policies.Planner(model)(episode), expected, atol=2e-3)


def test_a_careful_plan_is_slower_than_the_mean_and_leans_to_neither_side():
    network, status = ActionDiT(PlannerConfig(8, 2), 1), status_of(Vehicle(0j, 0.0, 8.0, 0.0, 0.0), 1)[None]
    untrained = network.init(jax.random.key(0), np.zeros((1, 1, 8, 3)), np.zeros((1, 1)), status, None)  # gives noise
    plan = careful_plan(network, untrained, status, None, jax.random.key(0))
    np.testing.assert_allclose(plan[:, 1:], 0, atol=1e-5)
    assert (plan[:, 0] <= 8 * PLAN_TIMES_S + 1e-4).all() and 16 < plan[-1, 0] < 31


@pytest.mark.slow
def test_minis_planner_stops_for_what_it_sees(lidarverse):
    status, printed, _ = lidarverse("evaluate", "--protocol", "planning", "--streets", 12, "--json")
    scores = {name: row["pdms_style"] for name, row in json.loads(printed)["rows"].items()}
    assert status == 0
    assert scores["planner"] > 5 + max(scores[name] for name in ("constant_velocity", "planner_other_scene"))


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["planning", "closed-loop"])
def test_the_protocols_score_every_policy(model, protocol):
    report = planning.evaluate(protocol, model, 2, first=500, more={"mine": policies.constant_velocity})
    rows = report["rows"]
    assert rows["expert"]["pdms_style"] > 80 > rows["planner"]["pdms_style"]
    assert rows["mine"] == rows["constant_velocity"]
    assert f"{protocol}, by tiny: procedural trips 500 to 501" in reports.as_markdown(report)


def test_a_model_with_no_planner_says_so():
    with pytest.raises(lv.InputError, match="has no planner"):
        policies.Planner(lv.load("raycast"))


@pytest.mark.slow
@pytest.mark.parametrize("joint", [False, True])
def test_the_planner_trains_in_the_one_loop_and_the_world_model_only_if_asked(model, tmp_path, joint):
    package.write_package(tmp_path / "start", TINY, package.tensors_of(model.networks))
    settings = [f"start={tmp_path / 'start'}", "order=planner", "steps=40", "batch=4", "sensor_turns=(0,)"]
    settings += ["stages.planner.model={'planner': {'sensor_id': 0}}", "optimizer.warmup_steps=0"]
    settings += ["optimizer.learning_rate=1e-2", "optimizer.ema=none", "reuse.passes=40"]  # one batch, learnt by heart
    clips = {"frames": 5, "known_frames": (1,), "geometry_shares": (1.0, 0.0, 0.0)}
    settings += [f"examples.settings.world_clips={clips}", "objective.settings.world_loss={}"] * joint
    trained = lv.load(run.train(recipes.load_recipe("drivelaw", settings), tmp_path / "run"))
    first, *_, last = logged(tmp_path / "run")
    assert all(last[name] < 0.8 * first[name] for name in ("loss", "ego_status/loss"))
    assert jax.tree.all(jax.tree.map(np.array_equal, trained.networks["dit"], model.networks["dit"])) != joint
