"""How many car pixels a model places from a map alone, on procedural streets that it was not trained on.

python experiments/mini_scores.py [MODEL] > experiments/results/mini_scores.json
"""

import json
import sys

import lidarverse_jax as lv
from lidarverse_jax.evaluation.cars import cars_placed
from lidarverse_jax.evaluation.runs import FIRST_STREET

STREETS, FRAMES = 64, 21


def main(name: str = "mini") -> None:
    placed = cars_placed(lv.load(name), (lv.procedural_drive(FIRST_STREET + i, FRAMES) for i in range(STREETS)))
    print(json.dumps({"model": name, "streets": STREETS, "frames": FRAMES, "rows": {"cars": placed}}, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
