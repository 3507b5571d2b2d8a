"""What is known of a street besides its scans: tracked boxes and a vector map, in the world frame."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from lidarverse_data.errors import InputError


@dataclasses.dataclass(frozen=True, eq=False)
class Boxes:
    """The objects of one frame. A box is centred on its pose, with length, width and height along x, y and z."""

    world_from_box: Float[np.ndarray, "m 4 4"]
    size_m: Float[np.ndarray, "m 3"]
    track: tuple[str, ...]
    label: tuple[str, ...]
    moving: Bool[np.ndarray, " m"]

    def __post_init__(self) -> None:
        count = len(self.track)
        shapes = np.shape(self.world_from_box), np.shape(self.size_m), np.shape(self.moving), len(self.label)
        if shapes != ((count, 4, 4), (count, 3), (count,), count):
            raise InputError(f"Boxes of {count} tracks have shapes {shapes}; expected a 4x4 pose and 3 sizes for each.")
        if not (np.isfinite(self.world_from_box).all() and np.isfinite(self.size_m).all() and (self.size_m > 0).all()):
            raise InputError(f"Boxes {self.track[:9]} hold a bad number; expected finite poses and positive sizes.")

    def __len__(self) -> int:
        return len(self.track)

    def to_json(self) -> list[dict[str, Any]]:
        columns = self.track, self.label, self.moving.tolist(), self.size_m.tolist(), self.world_from_box[:, :3]
        return [
            {"track": track, "label": label, "moving": moving, "size_m": size_m, "pose": pose.ravel().tolist()}
            for track, label, moving, size_m, pose in zip(*columns, strict=True)
        ]

    @classmethod
    def from_json(cls, boxes: list[dict[str, Any]]) -> Self:
        """As `to_json` gives them."""
        return cls(
            np.array([[*box["pose"], 0, 0, 0, 1] for box in boxes], np.float64).reshape(len(boxes), 4, 4),
            np.array([box["size_m"] for box in boxes], np.float64).reshape(len(boxes), 3),
            tuple(str(box["track"]) for box in boxes),
            tuple(str(box["label"]) for box in boxes),
            np.array([box["moving"] for box in boxes], bool),
        )


NO_BOXES = Boxes.from_json([])


@dataclasses.dataclass(frozen=True, eq=False)
class Map:
    """Polylines, each of a kind such as `lane_line`, `road_edge`, `crosswalk` or `pole`."""

    lines_m: tuple[Float[np.ndarray, "_ 3"], ...]
    kinds: tuple[str, ...]

    def __post_init__(self) -> None:
        if len(self.lines_m) != len(self.kinds):
            raise InputError(f"A map has {len(self.lines_m)} lines and {len(self.kinds)} kinds; expected one for each.")
        for number, line_m in enumerate(self.lines_m):
            if np.shape(line_m)[1:] != (3,) or not np.isfinite(line_m).all():
                raise InputError(f"Map line {number} has shape {np.shape(line_m)}; expected rows of finite x, y, z.")

    @functools.cached_property
    def _segments_m(self) -> Float[np.ndarray, "s 2 3"]:
        pairs = [np.stack([line_m[:-1], line_m[1:]], axis=1) for line_m in self.lines_m]
        return np.concatenate([np.zeros((0, 2, 3)), *pairs])

    @functools.cached_property
    def _bounds_m(self) -> Float[np.ndarray, "2 3 s"]:
        return np.array([self._segments_m.min(axis=1).T, self._segments_m.max(axis=1).T], order="C")

    @classmethod
    def from_segments(cls, segments_m: Float[np.ndarray, "s 2 3"]) -> Self:
        """Straight pieces that were taken from a map. They have no kinds, and are not checked again."""
        made = cls((), ())
        vars(made).update(lines_m=tuple(segments_m), kinds=("line",) * len(segments_m), _segments_m=segments_m)
        return made

    def segments(self) -> Float[np.ndarray, "s 2 3"]:
        return self._segments_m

    def segments_near(self, places_m: Float[np.ndarray, "n 3"], reach_m: float) -> Float[np.ndarray, "s 2 3"]:
        """The straight pieces that may lie within reach of the box around some places."""
        (low_m, high_m), least_m, most_m = self._bounds_m, places_m.min(axis=0)[:, None], places_m.max(axis=0)[:, None]
        (some,) = np.nonzero((low_m[0] <= most_m[0] + reach_m) & (high_m[0] >= least_m[0] - reach_m))
        gap_m = np.maximum(np.maximum(low_m[:, some] - most_m, least_m - high_m[:, some]), 0)
        return self._segments_m[some[np.linalg.norm(gap_m, axis=0) <= reach_m]]

    def to_json(self) -> list[dict[str, Any]]:
        return [{"kind": kind, "points_m": line.tolist()} for kind, line in zip(self.kinds, self.lines_m, strict=True)]

    @classmethod
    def from_json(cls, lines: list[dict[str, Any]]) -> Self:
        return cls(
            tuple(np.array(line["points_m"], np.float64) for line in lines), tuple(str(line["kind"]) for line in lines)
        )

    @classmethod
    def from_lines(cls, lines: Iterable[tuple[str, ArrayLike]]) -> Self:
        """From kinds and vertices. What has under two vertices is left out."""
        arrays = ((kind, np.asarray(line_m, np.float64)) for kind, line_m in lines)
        kept = [(kind, line_m) for kind, line_m in arrays if len(line_m) > 1]
        return cls(tuple(line_m for _, line_m in kept), tuple(kind for kind, _ in kept))
