"""Text files of numbers and of poses, as people really save them."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from lidarverse_data.actions import Actions
from lidarverse_data.archives import read_bytes
from lidarverse_data.errors import InputError, reading
from lidarverse_data.poses import from_euler
from lidarverse_data.trajectory import Poses, Times, checked_poses, from_quaternions

_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE | re.ASCII)
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")  # a spreadsheet's error, such as #DIV/0!, is none
_POSES = "12 or 16 numbers a line (KITTI), 8 (TUM: time, x, y, z, qx, qy, qz, qw), or columns with such names"
_COLUMNS = {  # what a header may call them, in lower case and without its marks
    "time": r"(frame)?(t|time|timestamp|stamp|sec|seconds)(s|sec|ms|us|ns)?",
    **{axis: rf"(|t|p|prsr|.*pos|.*position|.*translation){axis}m?" for axis in "xyz"},
    **{f"q{axis}": rf"(q|qrs|.*quat|.*quaternion|.*orientation|.*rotation|rot){axis}" for axis in "wxyz"},
    **{f"{angle}_{unit}": angle + unit for angle in ("yaw", "pitch", "roll") for unit in ("deg", "rad")},
}


class Line(NamedTuple):
    number: int
    text: str
    words: list[str]


def _words(text: str) -> list[str]:
    """Commas are decimal marks in a line that has no full stop, and whose numbers stand apart without them."""
    text = text.replace('"', "").replace("\N{MINUS SIGN}", "-")
    spaced = [word.replace(",", ".") for word in re.findall(r"[^\s;|]+", text)]
    stand_apart = len(spaced) > 1 and not re.search(r",\s", text) and all(map(_NUMBER.fullmatch, spaced))
    if "." not in text and (stand_apart or (";" in text.strip("; \t") and "[" not in text)):
        return spaced
    return re.findall(r"[^\s;,|]+", re.sub(r"\s*\[\w*\]", "", text))


def read_lines(path: Path, expected: str) -> list[Line]:
    """Words split by spaces, tabs, commas or semicolons. Empty rows are skipped."""
    with reading(path, f"UTF-8 text with {expected}"):
        texts = read_bytes(path).decode("utf-8-sig").splitlines()
    lines = (Line(n, text, _words(_COMMENT.sub("", text))) for n, text in enumerate(texts, 1))
    return [line for line in lines if line.words or "#" in line.text]


def _body(lines: list[Line]) -> list[Line]:
    """From the first line that is mostly numbers on. What stands above it is a title or a header."""

    def share(line: Line) -> float:
        return sum(map(bool, map(_NUMBER.fullmatch, line.words))) / len(line.words)

    lines = [line for line in lines if line.words]
    first = next((n for n, line in enumerate(lines) if share(line) > 0.5), len(lines))
    while (
        0 < first < len(lines)
        and share(above := lines[first - 1]) == 0.5
        and len(above.words) == len(lines[first].words)
    ):
        first -= 1  # as wide as a row, and half of it numbers: a damaged row
    return lines[first:]


def _numbers(
    path: Path, rows: list[Line], widths: tuple[int, ...], expected: str, columns: list[int] | None = None
) -> Float[np.ndarray, "rows width"]:
    table = []
    for number, text, words in rows:
        if widths == (1,):  # one number needs no separator, so a comma in it is a decimal mark
            words = [_COMMENT.sub("", text).strip(' \t;,"').replace(",", ".")]
        fits = len(words) in widths and (widths == (1,) or len(words) == len(rows[0].words))
        wanted = [words[column] for column in columns] if columns and fits else words
        if not fits or not all(map(_NUMBER.fullmatch, wanted)):
            raise InputError(
                f"Line {number} of {path} is {text[:60]!r} ({len(words)} values); expected {expected}. Fix it."
            )
        table.append([float(word) for word in wanted])
    if not table:
        raise InputError(f"{path} holds no numbers; expected {expected}.")
    return np.array(table)


def read_numbers(path: Path, widths: tuple[int, ...], expected: str) -> Float[np.ndarray, "rows width"]:
    return _numbers(path, _body(read_lines(path, expected)), widths, expected)


def seconds(stamps: np.ndarray) -> Times:
    """Times of scans or poses, which may be in ms, µs or ns: whichever unit makes their usual step under 5 seconds."""
    step = np.median(np.diff(stamps)) if len(stamps) > 1 else 0
    return stamps / next((unit for unit in (1, 1e3, 1e6) if step / unit < 5), 1e9)


def _named_columns(header: Line) -> tuple[int, dict[str, int]]:
    names = [re.sub(r"[^a-z]", "", word.lower()) for word in _words(header.text.replace("#", " "))]
    found = {key: [i for i, name in enumerate(names) if re.fullmatch(rule, name)] for key, rule in _COLUMNS.items()}
    return len(names), {key: places[0] for key, places in found.items() if places}


def _from_columns(path: Path, values: dict[str, np.ndarray]) -> Poses:
    position_m = np.stack([values[axis] for axis in "xyz"], axis=1)
    if {"qw", "qx", "qy", "qz"} <= values.keys():
        with reading(path, _POSES):
            return from_quaternions(np.stack([values[f"q{axis}"] for axis in "wxyz"], axis=1), position_m)
    if not {"yaw_deg", "yaw_rad"} & values.keys():
        raise InputError(f"{path} names no rotation; expected qx, qy, qz, qw, or angles with a unit, as yaw_deg.")
    angles = ("yaw", "pitch", "roll")
    return from_euler(position_m, *(values.get(f"{a}_rad", np.deg2rad(values.get(f"{a}_deg", 0))) for a in angles))


def read_timed_poses(path: Path) -> tuple[Poses, Times | None]:
    lines = read_lines(path, _POSES)
    rows = _body(lines)
    headers = [_named_columns(line) for line in lines if rows and line.number < rows[0].number]
    width, columns = next((header for header in reversed(headers) if {*"xyz"} <= header[1].keys()), (0, {}))
    if width in (12, 13, 16, 17) and not any(name[0] == "q" or "yaw" in name for name in columns):
        columns = {}  # a matrix, whose last column has such names too
    if columns:
        table = _numbers(path, rows, (width,), f"the {width} columns of its header", list(columns.values()))
    elif (table := _numbers(path, rows, (8, 12, 13, 16, 17), _POSES)).shape[1] == 8:
        columns = dict.fromkeys(("time", *"xyz", "qx", "qy", "qz", "qw"), 0)
    if columns:
        values = dict(zip(columns, table.T, strict=True))
        poses, stamps = _from_columns(path, values), values.get("time")
    else:
        timed = table.shape[1] % 4
        poses, stamps = table[:, timed:].reshape(len(table), -1, 4), table[:, 0] if timed else None
    if stamps is not None and not (finite := np.isfinite(stamps)).all():
        raise InputError(f"The time of pose {np.argmin(finite) + 1} of {path} is not a number. Fix it.")
    if stamps is not None and not (rising := np.diff(stamps) > 0).all():
        raise InputError(f"Pose {np.argmin(rising) + 2} of {path} is no later than the one before. Sort them by time.")
    return checked_poses(poses, path), None if stamps is None else seconds(stamps)


def read_poses(path: Path | str) -> Poses:
    """Sensor-to-world poses in KITTI's form, in TUM's, or as CSV with named columns."""
    return read_timed_poses(Path(path))[0]


def read_actions(path: Path | str) -> Actions:
    """Rows of speed in m/s and steering in degrees, or of the columns and units that a header names."""
    path, expected = Path(path), "a speed in m/s and a steering angle in degrees on each line"
    rows = _body(lines := read_lines(path, expected))
    above = [line.text.lower() for line in lines if rows and line.number < rows[0].number]
    header = next((text for text in reversed(above) if "speed" in text and "steer" in text), "speed steering")
    cells = re.split(r"[,;|\t]" if re.search(r"[,;|\t]", header) else r"\s+(?![\s(\[])", header.strip("# "))
    names = [cell for cell in cells if cell.strip()]
    columns = [next(i for i, name in enumerate(names) if word in name) for word in ("speed", "steer")]
    if columns[0] == columns[1] or not rows or len(names) != len(rows[0].words):  # it was a title
        names, columns = ["speed", "steering"], [0, 1]
    speed, steering = _numbers(path, rows, (len(names),), expected, columns).T
    speed_unit = re.sub("[^a-z]", "", names[columns[0]])
    per_mps = 3.6 if re.search("kmh|kph", speed_unit) else 3600 / 1609.344 if "mph" in speed_unit else 1
    with reading(path, expected):
        return Actions(speed / per_mps, steering if "rad" in names[columns[1]] else np.deg2rad(steering))
