"""The animations of the README and of docs/driving.md, made by `mini`.

python experiments/animations.py
"""

from pathlib import Path

import lidarverse_jax as lv
from lidarverse_jax.driving.episode import Episode, Sensors
from lidarverse_jax.driving.policies import Planner
from lidarverse_jax.driving.scenes import ProceduralScene
from lidarverse_jax.evaluation.planning import drive_loop
from lidarverse_jax.simulation.simulator import planner_grid

IMAGES = Path(__file__).parents[1] / "docs/images"
STREET, TRIP = 7, 503


def main() -> None:
    lv.use_compilation_cache()
    model = lv.load("mini")
    made = lv.generate(model, lv.procedural_drive(STREET, 29, model.config.sensor), frames=29)
    lv.view(made, IMAGES / "generate.gif", overwrite=True)
    episode = Episode(ProceduralScene(TRIP, planner_grid(model).sensor))
    drive_loop(episode, Planner(model), Sensors(lv.Simulator(model, sensor=episode.sensor), [episode], [0]))
    lv.view(episode.seen()[::3], IMAGES / "drive.gif", overwrite=True)


if __name__ == "__main__":
    main()
