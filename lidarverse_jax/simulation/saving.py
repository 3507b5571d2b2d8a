"""A simulator's state as one safetensors file: the device's arrays by name, and the rest as JSON in its metadata."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from lidarverse_data import folders
from lidarverse_data.edits import Edit
from lidarverse_data.errors import InputError, reading, require_version
from lidarverse_data.poses import Sweep
from lidarverse_data.scene import Boxes
from lidarverse_data.sensor import Sensor
from lidarverse_jax.simulation.course import Course
from lidarverse_jax.simulation.frames import Frame
from lidarverse_jax.simulation.step import State
from lidarverse_jax.weights.package import Model

FORMAT_VERSION = 1
_KEY = "lidarverse_state"
_EXPECTED = "a state that Simulator.save wrote"


def _named(state: State) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def _course_to_json(course: Course) -> dict[str, Any]:
    def frames(own: tuple[Frame, ...]) -> list[dict[str, Any]]:
        return [{"sweep": np.array(frame.sweep).tolist(), "boxes": frame.boxes.to_json()} for frame in own]

    fields = {name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in course._asdict().items()}
    fields |= {"waiting": frames(course.waiting), "recent": frames(course.recent)}
    return fields | {"sensor": course.sensor.to_json(), "edits": [edit.to_json() for edit in course.edits]}


def _course_from_json(fields: dict[str, Any], latents: Callable[[str], np.ndarray]) -> Course:
    def frames(name: str) -> tuple[Frame, ...]:
        return tuple(Frame(Sweep(*np.array(own["sweep"])), Boxes.from_json(own["boxes"])) for own in fields[name])

    names = "origin_m", "last_pose", "sensor_from_ground"
    arrays: dict[str, Any] = {name: np.array(fields[name]) for name in names if fields[name] is not None}
    return Course(**fields | arrays)._replace(
        sensor=Sensor.from_json(fields["sensor"]),
        waiting=tuple(own._replace(latents=latents(f"waiting/{n}")) for n, own in enumerate(frames("waiting"))),
        recent=frames("recent"),
        edits=tuple(map(Edit.from_json, fields["edits"])),
    )


def _open(path: Path) -> tuple[Any, dict[str, Any]]:
    file = safetensors.safe_open(path, "numpy")
    return file, json.loads((file.metadata() or {})[_KEY])


def write_state(path: str | os.PathLike[str], model: Model, state: State, course: Course) -> None:
    path = Path(path)
    if path.exists():
        try:
            _open(path)
        except (safetensors.SafetensorError, KeyError, OSError) as error:
            raise InputError(f"{path} exists and is not {_EXPECTED}. Choose another path.") from error
    arrays = _named(state._replace(key=jax.random.key_data(state.key)))
    arrays |= {f"waiting/{number}": frame.latents for number, frame in enumerate(course.waiting)}
    description = {
        "format_version": FORMAT_VERSION,
        "model": model.name,
        "model_fingerprint": model.fingerprint,
        "key_implementation": str(jax.random.key_impl(state.key)),
        "course": _course_to_json(course),
    }
    with folders.replacing(path.parent, ()) as scratch:
        contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        safetensors.numpy.save_file(contiguous, scratch / path.name, {_KEY: json.dumps(description)})


def read_state(path: str | os.PathLike[str], model: Model, shapes: Callable[[int, int], State]) -> tuple[State, Course]:
    """`shapes(voxels, actors)` gives the state that the simulator has for those capacities."""
    with reading(path, _EXPECTED):
        file, description = _open(Path(path))
        require_version(path, description["format_version"], FORMAT_VERSION)
        if description["model_fingerprint"] != model.fingerprint:
            raise InputError(
                f"{path} was saved with {description['model']} ({description['model_fingerprint']}), and this "
                f"simulator has {model.name} ({model.fingerprint}). Restore it with the same model."
            )
        sized = "world/voxels/store/voxels/misses", "world/actors/track"
        expected = shapes(*(int(np.prod(file.get_slice(name).get_shape())) for name in sized))
        leaves = []
        for name, like in _named(expected).items():
            array = file.get_tensor(name)
            if name == "key":
                leaves.append(jax.random.wrap_key_data(array, impl=description["key_implementation"]))
            elif array.shape == like.shape:  # the type may differ, from one precision or kind of device to another
                leaves.append(jnp.asarray(array.astype(like.dtype, copy=False)))
            else:
                raise InputError(
                    f"{path} holds {name} of shape {array.shape}; this simulator expects {like.shape}. "
                    "Restore it with the sensor and the kv_frames that it was saved with."
                )
        course = _course_from_json(description["course"], file.get_tensor)
    return jax.tree.unflatten(jax.tree.structure(expected), leaves), course
