"""A drive: scans with their poses, boxes and map. What is read and what is simulated are both drives."""

import dataclasses
import itertools
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from lidarverse_data import trajectory
from lidarverse_data.errors import InputError
from lidarverse_data.poses import Sweep
from lidarverse_data.scan import Scan
from lidarverse_data.scene import Boxes, Map
from lidarverse_data.selection import Selection, describe, frame_numbers
from lidarverse_data.sensor import Sensor
from lidarverse_data.trajectory import Poses


def _briefly(frames: Sequence[int]) -> str:
    return textwrap.shorten(describe(frames).replace(",", ", "), 60)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Drive:
    """Scans are read only when asked for, by frame number. Slices count positions; `select` takes frame numbers."""

    frames: tuple[int, ...]
    scan: Callable[[int], Scan]
    poses: Poses | None = None  # sensor to world, float64
    times_s: Float[np.ndarray, " t"] | None = None
    sensor: Sensor | None = None
    boxes: tuple[Boxes, ...] | None = None
    map: Map | None = None
    # How far into its sweep each pose holds, from 0 to 1. None means that the points are motion-compensated.
    pose_phase: float | None = None
    # The sensor's motion in each sweep (`start_from_end`). It is taken from the poses if not given.
    motion: Poses | None = None
    format: str = "memory"
    source: str = "the drive"
    run: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # how a simulated drive was made

    def __post_init__(self) -> None:
        if any(later <= frame for frame, later in itertools.pairwise(self.frames)):
            raise InputError(f"{self.source} has frames {_briefly(self.frames)}; expected rising numbers.")
        for name in "poses", "times_s", "boxes":
            if (values := getattr(self, name)) is not None and len(values) != len(self):
                raise InputError(
                    f"{self.source} has {len(self)} scans and {len(values)} {name}; expected one for each."
                )
        if self.times_s is not None and not (np.diff(self.times_s) > 0).all():
            late = self.frames[int(np.argmin(np.diff(self.times_s) > 0)) + 1]
            raise InputError(f"In {self.source}, frame {late} is no later than the one before; expected rising times.")
        if self.motion is None and self.poses is not None:
            object.__setattr__(self, "poses", trajectory.checked_poses(self.poses, self.source))
            object.__setattr__(self, "motion", trajectory.sweep_motion(self.poses, self.times_s, self.period_s))

    def __repr__(self) -> str:
        return f"<Drive {self.source}: {self.format}, frames {_briefly(self.frames)}>"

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
            absent, held = _briefly(missing), _briefly(self.frames)
            raise InputError(f"{self.source} has no frames {absent}; it holds {held}. Select among those.")
        return self[np.searchsorted(self.frames, wanted).tolist()]

    def scans(self) -> Iterator[Scan]:
        return (self.scan(frame) for frame in self.frames)

    @property
    def period_s(self) -> float:
        return 1 / (self.sensor.rate_hz if self.sensor else Sensor.rate_hz)

    def path(self) -> tuple[Poses, Poses]:
        """The poses and the sweep motion, for work that cannot do without them."""
        if self.poses is None or self.motion is None:
            raise InputError(
                f"{self.source} has no poses; expected poses.txt beside the scans (12 numbers a line, one line a "
                "scan), or the oxts folder of a KITTI drive. Add them."
            )
        return self.poses, self.motion

    def sweeps(self) -> Sweep:
        return trajectory.sweeps(*self.path(), self.pose_phase)
