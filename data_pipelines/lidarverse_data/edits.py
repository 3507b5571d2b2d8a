"""Objects that are inserted, removed or moved, as changes to a frame's boxes."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float

from lidarverse_data.errors import InputError
from lidarverse_data.ground import on_ground
from lidarverse_data.poses import Pose, from_euler, invert, transform
from lidarverse_data.scene import CLASSES, NO_BOXES, Boxes, class_of

Insert = tuple[str, float, float, float]  # the class, x and y in metres, and the yaw in degrees
MAX_OFFSET_M, MAX_CHANGES = 1000.0, 64


class Changes(NamedTuple):
    """As a user asks for them: in the frame of one scan."""

    insert: Sequence[Insert] = ()
    remove: Sequence[str] = ()
    move: Mapping[str, tuple[float, float]] = {}  # by so many metres along x and y


@dataclasses.dataclass(frozen=True, eq=False)
class Edit:
    """In the world's frame, so that it holds for any frame."""

    inserted: Boxes = NO_BOXES
    removed: tuple[str, ...] = ()
    moved_m: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {"inserted": self.inserted.to_json(), "removed": list(self.removed), "moved_m": dict(self.moved_m)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(Boxes.from_json(fields["inserted"]), tuple(fields["removed"]), fields["moved_m"])


def edited(boxes: Boxes, edits: Sequence[Edit]) -> tuple[Boxes, Boxes]:
    """The boxes after the edits, and the places that objects have left. What is new somewhere has a shape."""
    voids = NO_BOXES
    for edit in edits:
        removed, moved = (np.array([t in own for t in boxes.track], bool) for own in (edit.removed, edit.moved_m))
        shifted = boxes[moved].shaped()
        shifts = from_euler(
            np.reshape([edit.moved_m[track] for track in shifted.track], (-1, 3)), np.zeros(len(shifted))
        )
        shifted = dataclasses.replace(shifted, world_from_box=shifts @ shifted.world_from_box)
        boxes, voids = boxes[~removed & ~moved] + shifted + edit.inserted, voids + boxes[removed | moved]
    return boxes, voids


def _require_near(what: str, numbers: Sequence[float], count: int) -> None:
    if len(numbers) != count or not (np.abs(np.asarray(numbers, float)) <= MAX_OFFSET_M).all():
        raise InputError(f"Got {tuple(numbers)} for {what}; expected {count} numbers within {MAX_OFFSET_M:g} of 0.")


def placed(changes: Changes, frames: Sequence[Boxes], pose: Pose, points_m: Float[np.ndarray, "n 3"]) -> Edit:
    """Changes in the frame of a scan with this pose and these points, on its ground. Tracks are those of `frames`."""
    removed = tuple(map(str, [changes.remove] if isinstance(changes.remove, str) else changes.remove))
    moves = {str(track): by_m for track, by_m in changes.move.items()}
    if not 0 < (count := len(changes.insert) + len(removed) + len(moves)) <= MAX_CHANGES:
        raise InputError(f"Got {count} changes; expected 1 to {MAX_CHANGES} objects to insert, remove or move.")
    first = {t: box for boxes in reversed(frames) for t, box in zip(boxes.track, boxes.world_from_box, strict=True)}
    for track in *removed, *moves:
        if track not in first:
            near = sorted(first, key=lambda own: np.linalg.norm(first[own][:3, 3] - pose[:3, 3]))[:8]
            found = (
                f"the nearest are {', '.join(near)}" if near else "there are no boxes, so objects can only be inserted"
            )
            raise InputError(f"There is no track {track!r} in these frames; {found}.")
        if track in removed and track in moves:
            raise InputError(f"Track {track!r} is both removed and moved; expected one of the two.")

    moved_m = {}
    for track, by_m in moves.items():
        _require_near(f"the move of {track!r}", by_m, 2)
        at_m = transform(invert(pose), first[track][:3, 3])[:2]
        before, after = (pose @ on_ground(points_m, *place_m) for place_m in (at_m, at_m + by_m))
        moved_m[track] = (after - before)[:3, 3].tolist()
    inserted, names = NO_BOXES, (name for n in itertools.count(1) if (name := f"inserted-{n}") not in first)
    for name, *place in changes.insert:
        _require_near(f"the x, y and yaw of a {name}", place, 3)
        if (label := class_of(name)) is None:
            raise InputError(f"There is no class {name!r} to insert; expected one of {', '.join(CLASSES)}.")
        size_m, foot = np.array(CLASSES[label].size_m), on_ground(points_m, place[0], place[1], np.deg2rad(place[2]))
        box = pose @ foot @ from_euler(size_m * [0, 0, 0.5], 0.0)
        inserted += Boxes(box[None], size_m[None], (next(names),), (label,), np.zeros(1, bool)).shaped()
    return Edit(inserted, removed, moved_m)
