"""A drive: scans with their poses, boxes and map. What is read and what is simulated are both drives."""

import dataclasses
import itertools
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from lidarverse_data import trajectory
from lidarverse_data.errors import InputError
from lidarverse_data.poses import Sweep
from lidarverse_data.scan import Scan
from lidarverse_data.scene import Boxes, Map
from lidarverse_data.selection import Selection, describe, frame_numbers
from lidarverse_data.sensor import Sensor
from lidarverse_data.trajectory import Poses, Times

_GAP = 1.5  # in usual intervals between scans


def briefly(frames: Sequence[int]) -> str:
    return textwrap.shorten(describe(frames).replace(",", ", "), 60)


def _usual(steps: np.ndarray) -> float:
    return float(np.quantile(steps, 0.5, method="lower")) if len(steps) else 1.0


def no_scans(source: str) -> Callable[[int], Scan]:
    def scan(frame: int) -> Scan:
        raise InputError(f"{source} holds a path but no scans. Add them, or use it with generate --scene.")

    return scan


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Drive:
    """Scans are read only when asked for, by frame number. Slices count positions; `select` takes frame numbers."""

    frames: tuple[int, ...]
    scan: Callable[[int], Scan]
    poses: Poses | None = None  # sensor to world, float64
    times_s: Times | None = None
    sensor: Sensor | None = None
    boxes: tuple[Boxes, ...] | None = None
    map: Map | None = None
    # How far into its sweep each pose holds, from 0 to 1. None means that a scan is taken in an instant.
    pose_phase: float | None = None
    # The sensor's motion in each sweep (`start_from_end`). It is taken from the poses if not given.
    motion: Poses | None = None
    format: str = "memory"
    source: str = "the drive"
    run: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # how a simulated drive was made
    # Whether points were moved to their scan's pose from where they were measured. None until `calibrated` finds out.
    compensated: bool | None = False
    intensity_scale: float | None = None  # the intensity of a strong return, such as 255
    has_scans: bool = True  # false for a scene, which can only be generated
    notes: tuple[str, ...] = ()  # what was estimated or left out, for the user

    def __post_init__(self) -> None:
        if self.pose_phase is not None and not 0 <= self.pose_phase <= 1:
            raise InputError(f"{self.source} has a pose_phase of {self.pose_phase}; expected 0 to 1.")
        if self.intensity_scale is not None and not 0 < self.intensity_scale < np.inf:
            raise InputError(f"{self.source} has an intensity_scale of {self.intensity_scale}; expected more than 0.")
        if any(later <= frame for frame, later in itertools.pairwise(self.frames)):
            raise InputError(f"{self.source} has frames {briefly(self.frames)}; expected rising numbers.")
        for name in "poses", "times_s", "boxes":
            if (values := getattr(self, name)) is not None and len(values) != len(self):
                raise InputError(
                    f"{self.source} has {len(self)} scans and {len(values)} {name}; expected one for each."
                )
        if self.times_s is not None and not np.isfinite(self.times_s).all():
            raise InputError(f"{self.source} has a time that is not a number; expected seconds. Fix it.")
        if self.times_s is not None and not (np.diff(self.times_s) > 0).all():
            late = self.frames[int(np.argmin(np.diff(self.times_s) > 0)) + 1]
            raise InputError(f"In {self.source}, frame {late} is no later than the one before; expected rising times.")
        if self.motion is None and self.poses is not None:
            object.__setattr__(self, "poses", trajectory.checked_poses(self.poses, self.source))
            motion = trajectory.sweep_motion(self.poses, self.clock_s(), self.period_s, self.pose_phase or 0.0)
            object.__setattr__(self, "motion", motion)

    def __repr__(self) -> str:
        return f"<Drive {self.source}: {self.format}, frames {briefly(self.frames)}>"

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, positions: slice | Sequence[int] | int) -> Self:
        index = np.atleast_1d(np.arange(len(self))[positions])
        arrays = {
            name: values[index]
            for name in ("poses", "times_s", "motion")
            if (values := getattr(self, name)) is not None
        }
        boxes = None if self.boxes is None else tuple(self.boxes[i] for i in index)
        return dataclasses.replace(self, frames=tuple(self.frames[i] for i in index), boxes=boxes, **arrays)

    def select(self, frames: Selection) -> Self:
        wanted = frame_numbers(frames)
        if missing := sorted(set(wanted) - set(self.frames)):
            absent, held = briefly(missing), briefly(self.frames)
            raise InputError(f"{self.source} has no frames {absent}; it holds {held}. Select among those.")
        return self[np.searchsorted(self.frames, wanted).tolist()]

    def scans(self) -> Iterator[Scan]:
        return (self.scan(frame) for frame in self.frames)

    def evidence(self, frame: int) -> Scan:
        """A scan that others are to be made from, and so must have points."""
        if not len(scan := self.scan(frame)):
            raise InputError(
                f"Frame {frame} of {self.source} has no points; expected a scan. Copy it again, or leave it out."
            )
        return scan

    @property
    def period_s(self) -> float:
        return 1 / (self.sensor.rate_hz if self.sensor else Sensor.rate_hz)

    def clock_s(self) -> Times:
        """The times or, without them, a sweep for each usual step between the frames' numbers."""
        if self.times_s is not None:
            return self.times_s
        return np.array(self.frames) * self.period_s / _usual(np.diff(self.frames))

    def runs(self) -> list[range]:
        """The positions of each stretch with no missing frame and no gap in time."""
        steps = np.diff(self.frames), np.diff(self.clock_s())
        (gaps,) = np.nonzero((steps[0] > _GAP * _usual(steps[0])) | (steps[1] > _GAP * _usual(steps[1])))
        return [range(start, stop) for start, stop in itertools.pairwise([0, *(gaps + 1).tolist(), len(self)])]

    def with_scans(self, change: Callable[[Scan, int], Scan], **fields: Any) -> Self:
        """Each scan is changed as it is read. `change` is also told its position in this drive."""
        place = {frame: position for position, frame in enumerate(self.frames)}
        return dataclasses.replace(self, scan=lambda frame: change(self.scan(frame), place[frame]), **fields)

    def noting(self, *notes: str) -> Self:
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def path(self) -> tuple[Poses, Poses]:
        """The poses and the sweep motion, for work that cannot do without them."""
        if self.poses is None or self.motion is None:
            raise InputError(
                f"{self.source} has no poses; expected poses.txt beside the scans. Add it, or estimate them with "
                "lv.with_estimated_poses."
            )
        return self.poses, self.motion

    def sweeps(self) -> Sweep:
        return trajectory.sweeps(*self.path(), self.pose_phase)
