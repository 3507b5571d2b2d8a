"""nuScenes' map expansion. It is flat, at the height 0 that the ego poses have too."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from lidarverse_data.archives import read_json
from lidarverse_data.errors import reading
from lidarverse_data.scene import Map

_REACH_M, _STEP_M = 250.0, 1.0
_LINES = {"lane_divider": "lane_line", "road_divider": "lane_line"}
_OUTLINES = {"road_segment": "road_edge", "ped_crossing": "crosswalk", "stop_line": "wait_line"}


def _centre_line(arcs: list[dict[str, Any]]) -> Float[np.ndarray, "n 2"]:
    """Each arc is a Dubins path: three pieces that turn left or right at one radius, or run straight."""
    places = []
    for arc in arcs:
        x, y, heading = arc["start_pose"]
        places.append(complex(x, y))
        for letter, length_m in zip(arc["shape"], arc["segment_length"], strict=True):
            bend = {"L": 1, "S": 0, "R": -1}[letter] / arc["radius"]
            along_m = np.linspace(0, length_m, min(int(np.ceil(length_m / _STEP_M)) if bend else 1, 1000) + 1)[1:]
            chord_m = along_m * np.sinc(bend * along_m / (2 * np.pi))
            places += (places[-1] + chord_m * np.exp(1j * (heading + bend * along_m / 2))).tolist()
            heading += bend * length_m
    return np.array([np.real(places), np.imag(places)]).T


def _lines(city: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    node = {row["token"]: (row["x"], row["y"]) for row in city["node"]}
    line = {row["token"]: row["node_tokens"] for row in city["line"]}
    polygon = {row["token"]: row["exterior_node_tokens"] + row["exterior_node_tokens"][:1] for row in city["polygon"]}
    for layers, shapes, key in (_LINES, line, "line_token"), (_OUTLINES, polygon, "polygon_token"):
        for layer, kind in layers.items():
            yield from ((kind, [node[token] for token in shapes[row[key]]]) for row in city.get(layer, ()))
    yield from (("lane_centre", _centre_line(arcs)) for arcs in city.get("arcline_path_3", {}).values())


@functools.lru_cache(maxsize=4)
def _city(file: Path, modified: int) -> Map:
    with reading(file, "a map of nuScenes' expansion"):
        flat = ((kind, np.reshape(line_m, (-1, 2))) for kind, line_m in _lines(read_json(file)))
        return Map.from_lines((kind, np.pad(line_m, ((0, 0), (0, 1)))) for kind, line_m in flat)


def map_around(file: Path, places_m: Float[np.ndarray, "n 3"]) -> Map:
    city, low_m, high_m = _city(file, file.stat().st_mtime_ns), places_m.min(0) - _REACH_M, places_m.max(0) + _REACH_M
    lines = zip(city.kinds, city.lines_m, strict=True)
    return Map.from_lines((kind, m) for kind, m in lines if (m.max(0) >= low_m).all() and (m.min(0) <= high_m).all())
