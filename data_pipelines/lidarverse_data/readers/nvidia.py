"""What NVIDIA's PAI clips, RDS-HQ and the authors' samples share: map layers and boxes."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lidarverse_data.archives import Tar
from lidarverse_data.errors import reading
from lidarverse_data.scene import Boxes, Map
from lidarverse_data.tracks import boxes_from_rows
from lidarverse_data.trajectory import Times

LAYERS = {
    "lanes": "lane_boundary",
    "lanelines": "lane_line",
    "road_boundaries": "road_edge",
    "crosswalks": "crosswalk",
    "wait_lines": "wait_line",
    "road_markings": "road_marking",
    "poles": "pole",
    "traffic_signs": "traffic_sign",
    "traffic_lights": "traffic_light",
}
_CUBOID_EDGES = [0, 1, 2, 3, 0, 4, 5, 6, 7, 4, 5, 1, 2, 6, 7, 3]


def _elements(node: Any) -> Iterator[list[Any]]:
    """Whatever stands under a key `vertices`, at any depth."""
    for key, value in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield from [value] if key == "vertices" else _elements(value)


def _layer(file: Path, kind: str) -> Iterator[tuple[str, Any]]:
    with reading(file, "a tar with one JSON file of vertices"):
        (name,) = (archive := Tar(file)).names(".json")
        for vertices in _elements(json.loads(archive.read(name))):
            is_outline = kind in ("crosswalk", "road_marking") and len(vertices) > 1
            line_m = np.array(vertices + vertices[:1] * is_outline, np.float64)
            yield kind, line_m[_CUBOID_EDGES] if kind.startswith("traffic") and len(line_m) == 8 else line_m


def read_map(folder: Path, clip: str) -> Map | None:
    files = {kind: file for layer, kind in LAYERS.items() if (file := folder / f"3d_{layer}" / f"{clip}.tar").exists()}
    return Map.from_lines(line for kind, file in files.items() for line in _layer(file, kind)) if files else None


def by_frame(archive: Tar, suffix: str) -> dict[int, str]:
    """Members are named CLIP.FRAME.KIND.EXTENSION, and a clip's name may hold anything."""
    with reading(archive.path, f"members named CLIP.FRAME{suffix}"):
        return dict(sorted((int(name.removesuffix(suffix).rpartition(".")[2]), name) for name in archive.names(suffix)))


def read_boxes(root: Path, clip: str, ids: Sequence[int], times_s: Times) -> tuple[Boxes, ...] | None:
    if not (file := root / "all_object_info" / f"{clip}.tar").exists():
        return None
    names, keys = by_frame(archive := Tar(file), ".all_object_info.json"), ("type", "to_world", "lwh", "is_moving")
    with reading(file, "the objects of each frame"):
        frames = ((place, json.loads(archive.read(names[frame]))) for place, frame in enumerate(ids))
        rows = [(i, track, *(box[f"object_{k}"] for k in keys)) for i, boxes in frames for track, box in boxes.items()]
        return boxes_from_rows(times_s, rows)


def frame_numbers(ids: Sequence[int]) -> tuple[int, ...]:
    """Ids count a 30 Hz clock, of which the LiDAR has every third. Frames count sweeps."""
    step = int(np.diff(ids).min()) if len(ids) > 1 else 1
    return tuple(frame // max(step, 1) for frame in ids)
