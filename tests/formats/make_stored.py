"""Writes a small example of each format into a new folder. A released version's folder is never written again.

PYTHONPATH=tests/training python tests/formats/make_stored.py tests/formats/v1
"""

import dataclasses
import os
import shutil
import sys
from pathlib import Path

import toy

import lidarverse_jax as lv
from lidarverse_data import preparing
from lidarverse_data.readers import find_drives
from lidarverse_jax.evaluation import runs
from lidarverse_jax.evaluation.protocols import Protocol
from lidarverse_jax.training import recipes, run

SETTINGS = "order=one", "steps=2", "stored_examples=4", "model.dit.width=16", "model.dit.depth=1", "model.dit.heads=1"
FORECAST = Protocol("forecasting", frames=1, observed=2)
PROMPT = "a truck close ahead, rain"


def street():
    return lv.procedural_drive(3, 3, toy.CONFIG.sensor)


def recipe(*settings):
    named = "stages.one.objective.name=toy:pull", "stages.one.examples.name=toy:Stripes"
    return dataclasses.replace(recipes.load_recipe(toy.__file__, SETTINGS + named + settings), folder=".")


def evaluate(folder):
    subject = runs.Subject("output", lambda: lv.read_drive(folder / "output"))
    return runs.evaluate(FORECAST, lv.load("raycast"), [subject], out=folder / "scores")


def main():
    lv.write_drive(dataclasses.replace(street(), run={"graph": lv.parse_prompt(PROMPT).to_json()}), "output")
    preparing.prepare({"train": find_drives("output")}, "set")
    Path("set/preparing.json").unlink()  # it names this machine's folders
    run.train(recipe(), "run")
    shutil.rmtree("run/tensorboard")
    for note in Path("run/checkpoints").rglob("commit_success.txt"):
        note.write_text(note.read_text().replace(f"{Path.cwd()}/", ""))
    simulator = lv.Simulator(lv.load("run/models/one"), cache_voxels=8192)
    simulator.save(simulator.reset(0, street()), "state.safetensors")
    evaluate(Path())


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    main()
