"""`scene.json`: boxes and map lines, as an output folder holds them or as a person writes them."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from lidarverse_data.errors import InputError, reading
from lidarverse_data.poses import from_euler
from lidarverse_data.scene import SHAPE_SLICES, Boxes, Map
from lidarverse_data.tracks import tracked_boxes
from lidarverse_data.trajectory import checked_poses

_NO_SHAPE = np.zeros((SHAPE_SLICES, 2))
_SCENE_KEYS = {"format_version", "boxes", "map"}
_BOX_KEYS = {"track", "label", "moving", "size_m", "pose", "centre_m", "yaw_deg", "shape"}


def _require_known(file: Path, given: dict[str, Any], known: set[str]) -> None:
    if odd := sorted(given.keys() - known):
        raise InputError(f"{file} has the key {odd[0]!r}; expected only {', '.join(sorted(known))}. Correct it.")


def _pose(file: Path, box: dict[str, Any]) -> np.ndarray:
    _require_known(file, box, _BOX_KEYS)
    if "pose" in box:
        return np.array([*box["pose"], 0, 0, 0, 1], np.float64).reshape(4, 4)
    return from_euler(np.array(box["centre_m"], np.float64).reshape(3), np.deg2rad(float(box.get("yaw_deg", 0))))


def _boxes(file: Path, by_frame: dict[str, list[dict[str, Any]]], frames: tuple[int, ...]) -> tuple[Boxes, ...]:
    standing = by_frame.get("all", [])
    own = {int(frame): boxes for frame, boxes in by_frame.items() if frame != "all"}
    each = [(place, box) for place, frame in enumerate(frames) for box in (*standing, *own.get(frame, ()))]
    poses = np.array([_pose(file, box) for _, box in each])
    if each:
        checked_poses(poses, f"the boxes in {file}")
    found = tracked_boxes(
        np.array(frames) / 10,
        [place for place, _ in each],
        [box["track"] for _, box in each],
        [box.get("label", "car") for _, box in each],
        poses,
        np.array([box["size_m"] for _, box in each], np.float64).reshape(len(each), 3),
        [box.get("moving", False) for _, box in each] if any("moving" in box for _, box in each) else None,
    )
    if shapes := {(place, str(box["track"])): box["shape"] for place, box in each if "shape" in box}:
        each_frame = ([shapes.get((n, track), _NO_SHAPE) for track in own.track] for n, own in enumerate(found))
        found = tuple(
            dataclasses.replace(own, shape=np.array(given, float)) if given else own
            for own, given in zip(found, each_frame, strict=True)
        )
    for frame, boxes in zip(frames, found, strict=True):
        if len(set(boxes.track)) < len(boxes):
            raise InputError(f"{file} gives a track twice in frame {frame}; expected one box for each. Rename one.")
    return found


def boxes_and_map(
    file: Path, scene: dict[str, Any], frames: tuple[int, ...]
) -> tuple[tuple[Boxes, ...] | None, Map | None]:
    _require_known(file, scene, _SCENE_KEYS)
    with reading(file, "boxes by frame, each with a track, size_m and centre_m; and map lines with kind and points_m"):
        by_frame, lines = scene.get("boxes"), scene.get("map")
        boxes = None if by_frame is None else _boxes(file, by_frame, frames)
        return boxes, None if lines is None else Map.from_json(lines)
