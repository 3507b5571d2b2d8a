"""Matching scan files, and rows of other files, to frame numbers."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lidarverse_data import clouds
from lidarverse_data.errors import InputError

_LARGEST_FRAME = 10**8  # larger numbers in names are time stamps


def child(folder: Path, name: str) -> Path:
    """The entry of that name in any letter case, or where it would be."""
    entries = [] if (folder / name).exists() or not folder.is_dir() else sorted(folder.iterdir())
    return next((entry for entry in entries if entry.name.lower() == name), folder / name)


def cloud_files(folder: Path) -> list[Path]:
    entries = folder.iterdir() if folder.is_dir() else ()
    return [path for path in entries if path.suffix.lower() in clouds.READERS and not path.name.startswith(".")]


def numbered_clouds(folder: Path) -> dict[int, Path]:
    """A file named by a number is that frame. Otherwise files count from 0, in natural order."""
    files = cloud_files(folder)
    if len(kinds := sorted({path.suffix.lower() for path in files})) != 1:
        raise InputError(f"{folder} holds {' and '.join(kinds) or 'no'} scans; expected files of one kind.")
    numbers = {int(path.stem): path for path in files if path.stem.isdecimal()}
    if len(numbers) == len(files) and max(numbers) < _LARGEST_FRAME:
        return dict(sorted(numbers.items()))

    def natural(path: Path) -> list[str | float]:
        if re.fullmatch(r"\d+\.\d+", path.stem):  # seconds
            return ["", float(path.stem), ""]
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path.stem.lower()))]

    return dict(enumerate(sorted(files, key=natural)))


def rows_for(frames: Sequence[int], rows: np.ndarray, source: Path) -> np.ndarray:
    """One row for each scan in order; or, where the rows outlast the scans, the row of each frame's number."""
    if len(rows) == len(frames):
        return rows
    if len(rows) <= frames[-1]:
        raise InputError(f"{source} has {len(rows)} rows for {len(frames)} scans; expected one for each. Fix it.")
    return rows[list(frames)]
