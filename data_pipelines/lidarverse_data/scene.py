"""What is known of a street besides its scans: tracked boxes and a vector map, in the world frame."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from lidarverse_data.errors import InputError
from lidarverse_data.poses import namespace

SHAPE_SLICES = 6


class ObjectClass(NamedTuple):
    size_m: tuple[float, float, float]
    height: tuple[float, ...]  # of each slice of its usual shape
    width: tuple[float, ...] = (1.0,) * SHAPE_SLICES
    names: str = ""  # other words for it


CLASSES = {
    "car": ObjectClass((4.5, 1.9, 1.6), (0.65, 0.95, 1, 1, 0.7, 0.55), names="vehicle sedan suv taxi van"),
    "truck": ObjectClass((7.5, 2.4, 3.0), (1, 1, 1, 1, 1, 0.8), names="lorry"),
    "bus": ObjectClass((11.5, 2.55, 3.2), (1,) * SHAPE_SLICES, names="coach"),
    "cyclist": ObjectClass((1.8, 0.7, 1.75), (0.5, 0.6, 1, 1, 0.7, 0.5), (0.3, 0.5, 1, 1, 0.8, 0.3), "bicycle bike"),
    "pedestrian": ObjectClass((0.7, 0.7, 1.75), (0.6, 0.85, 1, 1, 0.85, 0.6), (0.5, 0.9, 1, 1, 0.9, 0.5), "person"),
}


def class_of(word: str) -> str | None:
    return next((name for name, own in CLASSES.items() if word.strip().lower() in (name, *own.names.split())), None)


def usual_shape(label: str) -> Float[np.ndarray, "slices 2"]:
    """That of the most particular class that a dataset's label names, such as `vehicle.bus.rigid`, or a plain box."""
    named = [name for name in map(class_of, re.findall("[a-z]+", label.lower())) if name]
    own = CLASSES[max(named, key=list(CLASSES).index, default="bus")]
    return np.stack([own.height, own.width], axis=1)


def footprints(world_from_box: Float[Any, "m 4 4"], size_m: Float[Any, "m 3"]) -> tuple[Any, ...]:
    """As `rectangles_meet` takes them."""
    centre_m, forward = (world_from_box[:, 0, i] + 1j * world_from_box[:, 1, i] for i in (3, 0))
    return centre_m, namespace(forward).angle(forward), size_m[:, 0], size_m[:, 1]


def rectangles_meet(first: Sequence[Any], second: Sequence[Any]) -> Bool[Any, "*b"]:
    """Whether no side of either separates them. Each is a centre as x + iy, a yaw, a length and a width."""
    xp, turn_rad = namespace(*first[:2], *second[:2]), second[1] - first[1]
    cos, sin = abs(xp.cos(turn_rad)), abs(xp.sin(turn_rad))

    def within(own: Sequence[Any], other: Sequence[Any]) -> Any:
        offset_m = (other[0] - own[0]) * xp.exp(-1j * own[1])
        along = 2 * abs(offset_m.real) < own[2] + cos * other[2] + sin * other[3]
        return along & (2 * abs(offset_m.imag) < own[3] + sin * other[2] + cos * other[3])

    return within(first, second) & within(second, first)


def overlapping(
    centre_m: Float[Any, "*b m 2"], yaw_rad: Float[Any, "*b m"], size_m: Float[Any, "*#b m 2"]
) -> Bool[Any, "*b m m"]:
    """Which rectangles on the ground overlap which others."""
    parts = centre_m[..., 0] + 1j * centre_m[..., 1], yaw_rad, size_m[..., 0], size_m[..., 1]
    met = rectangles_meet([x[..., None] for x in parts], [x[..., None, :] for x in parts])
    return met & ~np.eye(yaw_rad.shape[-1], dtype=bool)


@dataclasses.dataclass(frozen=True, eq=False)
class Boxes:
    """The objects of one frame. A box is centred on its pose, with length, width and height along x, y and z."""

    world_from_box: Float[np.ndarray, "m 4 4"]
    size_m: Float[np.ndarray, "m 3"]
    track: tuple[str, ...]
    label: tuple[str, ...]
    moving: Bool[np.ndarray, " m"]
    # Coarse shapes, which a simulation then holds to. Each slice, from the rear to the front, has a share of the box's
    # height and of its width. Zeros are no shape.
    shape: Float[np.ndarray, "m slices 2"] = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        count = len(self.track)
        shapes = np.shape(self.world_from_box), np.shape(self.size_m), np.shape(self.moving), len(self.label)
        if shapes != ((count, 4, 4), (count, 3), (count,), count):
            raise InputError(f"Boxes of {count} tracks have shapes {shapes}; expected a 4x4 pose and 3 sizes for each.")
        if not (np.isfinite(self.world_from_box).all() and np.isfinite(self.size_m).all() and (self.size_m > 0).all()):
            raise InputError(f"Boxes {self.track[:9]} hold a bad number; expected finite poses and positive sizes.")
        if self.shape is None:
            object.__setattr__(self, "shape", np.broadcast_to(0.0, (count, SHAPE_SLICES, 2)))
        elif np.shape(self.shape) != (count, SHAPE_SLICES, 2) or not (np.abs(self.shape - 0.5) <= 0.5).all():
            raise InputError(
                f"Boxes {self.track[:9]} have bad shapes; expected {SHAPE_SLICES} pairs from 0 to 1 for each."
            )

    def __len__(self) -> int:
        return len(self.track)

    def __getitem__(self, which: Bool[np.ndarray, " m"] | list[int]) -> Self:
        index, fields = np.arange(len(self))[which], (getattr(self, field.name) for field in dataclasses.fields(self))
        return type(self)(*(x[index] if isinstance(x, np.ndarray) else tuple(x[i] for i in index) for x in fields))  # type: ignore[arg-type]

    def __add__(self, other: Self) -> Self:
        pairs = ((getattr(self, field.name), getattr(other, field.name)) for field in dataclasses.fields(self))
        return type(self)(*(np.concatenate([a, b]) if isinstance(a, np.ndarray) else (*a, *b) for a, b in pairs))  # type: ignore[arg-type]

    @property
    def has_shape(self) -> Bool[np.ndarray, " m"]:
        return np.asarray(self.shape.any(axis=(1, 2)))

    def shaped(self) -> Self:
        """Those that have no shape take their class's."""
        usual = np.reshape([usual_shape(label) for label in self.label], self.shape.shape)
        return dataclasses.replace(self, shape=np.where(self.has_shape[:, None, None], self.shape, usual))

    def to_json(self) -> list[dict[str, Any]]:
        columns = self.track, self.label, self.moving.tolist(), self.size_m.tolist(), self.world_from_box[:, :3]
        return [
            {"track": track, "label": label, "moving": moving, "size_m": size_m, "pose": pose.ravel().tolist()}
            | ({"shape": shape.tolist()} if shape.any() else {})
            for track, label, moving, size_m, pose, shape in zip(*columns, self.shape, strict=True)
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
            np.reshape([box.get("shape", np.zeros((SHAPE_SLICES, 2))) for box in boxes], (len(boxes), SHAPE_SLICES, 2)),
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
