import json

import numpy as np
import pytest

import lidarverse_jax as lv
from lidarverse_data.scene import overlapping
from lidarverse_jax.evaluation.edits import held
from lidarverse_jax.evaluation.scores import range_images
from lidarverse_jax.simulation.staging import stage

EXAMPLE = "a truck close ahead, two pedestrians on the left, rain"


@pytest.mark.parametrize(
    ("prompt", "objects", "edges", "rest"),
    [
        (
            EXAMPLE,
            "truck1, pedestrian1, pedestrian2",
            "truck1 close by ego, truck1 front ego, truck1 in line ego, pedestrian1 left ego, pedestrian2 left ego",
            {"caption": "rain"},
        ),
        (
            "A parked BUS on the right;\n a cyclist next to it. Foggy",
            "bus1 stop, cyclist1",
            "bus1 right ego, cyclist1 close by bus1",
            {"caption": "fog"},
        ),
        ("a car ahead and to the left", "car1", "car1 front ego, car1 left ego", {}),
        ("ahead of us is a person, we turn left", "pedestrian1", "pedestrian1 front ego", {"ego_motion": "turn left"}),
        ("a van turning right near a stopped lorry", "car1 turn right, truck1 stop", "car1 close by truck1", {}),
        ("a red car, a giraffe on the left", "car1", "", {"not_understood": ["red", "giraffe", "left"]}),
        ("2 cars, no rain", "car1, car2", "", {"not_understood": ["no rain"]}),
    ],
)
def test_sentences_become_graphs(prompt, objects, edges, rest):
    graph = lv.parse_prompt(prompt)
    assert ", ".join(f"{node.id} {node.motion}".removesuffix(" any") for node in graph.objects) == objects
    assert {" ".join(edge) for edge in graph.edges} == set(filter(None, edges.split(", ")))
    fields = json.loads(json.dumps(graph.to_json()))
    assert fields == lv.SceneGraph(graph.objects, graph.edges).to_json() | rest
    assert lv.SceneGraph.from_json(fields) == graph


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("hello", "Nothing in the prompt"),
        ("", "Nothing in the prompt"),
        ("999999999 cars", "at most 12"),
        ("a car on the left and on the right", "both"),
        ("a car " * 5000, "characters"),
    ],
)
def test_prompts_that_cannot_be_followed_are_refused(prompt, message):
    with pytest.raises(lv.InputError, match=message):
        lv.parse_prompt(prompt)


def test_any_string_of_the_grammars_words_parses_or_is_refused():
    words = (
        "a the two car cars truck it us we ahead behind left of and , not turning parked near rain xyzzy than bigger"
    )
    random, parsed = np.random.default_rng(0), 0
    for _ in range(2000):
        try:
            lv.parse_prompt(" ".join(random.choice(words.split(), random.integers(1, 12)))).slots()
            parsed += 1
        except lv.InputError:
            pass
    assert parsed > 500


def test_overlaps_agree_with_sampled_points():
    random = np.random.default_rng(0)
    centre, yaw, size = (
        random.uniform(-3, 3, (200, 2, 2)),
        random.uniform(0, 7, (200, 2)),
        random.uniform(1, 5, (200, 2, 2)),
    )
    grid = np.add.outer(np.linspace(-0.5, 0.5, 60), 1j * np.linspace(-0.5, 0.5, 60)).ravel()
    found = []
    for at, (a, b), (first, second) in zip(centre @ [1, 1j], yaw, size, strict=True):
        local = (at[0] - at[1] + (grid.real * first[0] + 1j * grid.imag * first[1]) * np.exp(1j * a)) * np.exp(-1j * b)
        found.append(((abs(local.real) < second[0] / 2) & (abs(local.imag) < second[1] / 2)).any())
    assert 50 < sum(found) < 150 and (overlapping(centre, yaw, size)[:, 0, 1] == found).mean() > 0.98


@pytest.mark.parametrize("seed", range(3))
def test_a_layout_obeys_its_sentence(mini, seed):
    scene = stage(mini, lv.parse_prompt(EXAMPLE), 30, mini.config.sensor, seed)
    (truck, *people), length_m = scene.boxes[0].world_from_box[:, :3, 3], scene.boxes[0].size_m[0, 0]
    assert 0 < truck[0] - length_m / 2 - 2.25 < 4 and abs(truck[1]) < 1.5 and 6 < length_m < 9
    assert all(person[1] > 0 for person in people) and not scene.notes
    assert scene.poses[-1, 0, 3] > 0.5 and all(boxes.has_shape.all() for boxes in scene.boxes)


@pytest.mark.slow
def test_a_graph_file_is_generated_with_its_objects_in_their_boxes(lidarverse, tmp_path):
    status, _, errors = lidarverse(
        "generate", "--prompt", "a purple truck close ahead", "--frames", 5, "--out", tmp_path / "a"
    )
    assert status == 0 and "Not understood, and left out: purple." in errors
    assert lidarverse("generate", "--graph", tmp_path / "a/graph.json", "--frames", 5, "--out", tmp_path / "b")[0] == 0
    assert (tmp_path / "a/scans/000004.bin").read_bytes() == (tmp_path / "b/scans/000004.bin").read_bytes()
    made = lv.read_drive(tmp_path / "b")
    assert made.boxes[0].label == ("truck",) and held(made.poses[0], made.boxes[0], made.scan(0).points_m) > 50


def test_the_motion_prompt():
    poses = lv.Actions([8.0] * 31, 0.03, sensor_ahead_m=0).poses(np.eye(4), 0.1, np.eye(4))
    assert (
        lv.motion_prompt(poses)
        == "Moderate speed, steady, going straight. Forward 23.7 m, left 3.1 m, yaw 15 deg, 8.0 m/s."
    )
    poses = lv.Actions(np.linspace(1, 4, 11), -0.3).poses(np.eye(4), 0.1, np.eye(4))
    assert lv.motion_prompt(poses).startswith("Low speed, changing, turning right.")


def test_rain_in_words_takes_returns_as_rain_does(mini, street, text_encoder):
    def dropped(drive):
        return (range_images(drive) == 0).mean()

    made = {text: dropped(lv.generate(mini, street, frames=5, text=text)) for text in ("clear", "rain")}
    true = dropped(lv.procedural_drive(3, 5, "mini32", weather="rain", natural=False)) - dropped(street[:5])
    assert true > 0.1 and made["rain"] - made["clear"] > true / 2
