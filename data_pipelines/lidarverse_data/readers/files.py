"""Finding a drive's files, and matching them, and the rows of other files, to frame numbers."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lidarverse_data.errors import InputError

_LARGEST_FRAME = 10**8  # larger numbers in names are time stamps


class Source(NamedTuple):
    """Where a drive is. It can be sent to another process."""

    reader: str
    path: Path
    name: str
    topic: str | None = None

    def __str__(self) -> str:
        return str(self.path) if [self.name] == itself(self.path) else f"{self.path}:{self.name}"

    @property
    def label(self) -> str:
        """The same on any machine."""
        return f"{self.reader}/{self.name}"

    def choice(self, sensors: Sequence[str]) -> str:
        """The sensor that was asked for, or the first."""
        if self.topic is not None and self.topic not in sensors:
            raise InputError(
                f"{self} has no sensor {self.topic!r}; expected --topic to be one of {', '.join(sensors)}."
            )
        return self.topic or sensors[0]


def itself(path: Path, holds_one: object = True) -> list[str]:
    """The answer of `find` for a path that is one drive."""
    return [Path(os.path.abspath(path)).name] if holds_one else []  # noqa: PTH100 (a link keeps its own name)


def entries(folder: Path, *suffixes: str) -> list[Path]:
    """Without hidden ones, and none for what is no folder."""
    names = sorted(entry.name for entry in os.scandir(folder)) if folder.is_dir() else ()
    return [folder / name for name in names if name[0] != "." and name.lower().endswith(suffixes or "")]


def child(folder: Path, name: str) -> Path:
    """The entry of that name in any letter case, or where it would be."""
    found = [] if (folder / name).exists() else entries(folder, name)
    return next((entry for entry in found if entry.name.lower() == name), folder / name)


def _stem(path: Path) -> str:
    return re.sub(r"(\.[a-z]+)+$", "", path.name.lower())


def stamps_in_names(files: Iterable[Path]) -> np.ndarray | None:
    """The numbers that names end in, if they are times: very large, or with a fraction."""
    found = [re.search(r"(\d{1,20}\.\d+|\d{10,20})$", _stem(path)) for path in files]
    stamps = [match[0] for match in found if match]
    if len(stamps) < len(found) or not all("." in stamp or int(stamp) >= _LARGEST_FRAME for stamp in stamps):
        return None
    return values if (np.diff(values := np.array(stamps, np.float64)) > 0).all() else None


def numbered(files: Sequence[Path], folder: Path) -> dict[int, Path]:
    """A file named by a number is that frame. Otherwise files count from 0 in natural order, with a counter's gaps."""
    if len(kinds := sorted({path.suffix.lower() for path in files})) != 1:
        raise InputError(f"{folder} holds {' and '.join(kinds) or 'no'} scans; expected files of one kind.")
    counted = [re.fullmatch(r"(\D*)(\d+)(\D*)", _stem(path)) for path in files]
    if all(counted) and len({(match[1], match[3]) for match in counted if match}) == 1:
        numbers = {int(match[2]): path for match, path in zip(counted, files, strict=True) if match}
        if len(numbers) < len(files):
            twin = next(path for path in files if path not in numbers.values())
            raise InputError(f"{twin} has the number of another scan; expected each once. Remove one.")
        if max(numbers) < _LARGEST_FRAME:
            first = 0 if _stem(files[0]).isdecimal() else min(numbers)
            return {number - first: numbers[number] for number in sorted(numbers)}

    def natural(path: Path) -> list[str | float]:
        number = r"(\d+(?:\.\d+)?)" if _stem(path).count(".") == 1 else r"(\d+)"
        parts = enumerate(re.split(number, _stem(path)))
        return [(float(part) if "." in part else int(part)) if i % 2 else part for i, part in parts]

    return dict(enumerate(sorted(files, key=natural)))


def rows_for(frames: Sequence[int], rows: np.ndarray, source: Path, *, by_number: bool = False) -> np.ndarray:
    """One row for each scan or, where scans are missing, for each frame. With `by_number`, row n is frame n's."""
    if not by_number and len(rows) == len(frames):
        return rows
    if not by_number and len(rows) == frames[-1] - frames[0] + 1:
        return rows[np.subtract(frames, frames[0])]
    # One row more than scans that count from 1 may as well be a stray last row as a row for frame 0.
    if len(rows) > frames[-1] if by_number else len(rows) == frames[-1] + 1 and frames[0] != 1:
        return rows[list(frames)]
    raise InputError(
        f"{source} has {len(rows)} rows for {len(frames)} scans (frames {frames[0]} to {frames[-1]}); expected one "
        "for each. Fix it."
    )
