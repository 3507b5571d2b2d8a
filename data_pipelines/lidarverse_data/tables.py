"""Text files of numbers, as people really save them."""

import re
from pathlib import Path

import numpy as np
from jaxtyping import Float

from lidarverse_data.errors import InputError, reading
from lidarverse_data.trajectory import Poses, checked_poses


def _is_number(word: str) -> bool:
    return re.fullmatch(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)", word, re.IGNORECASE) is not None


def read_numbers(path: Path, widths: tuple[int, ...], expected: str) -> Float[np.ndarray, "rows width"]:
    """Rows split by spaces, tabs, commas or semicolons. Empty rows, `#` comments and lines of title are skipped."""
    with reading(path, f"UTF-8 text with {expected}"):
        lines = path.read_text("utf-8-sig").splitlines()
    rows: list[list[float]] = []
    for number, line in enumerate(lines, 1):
        text = line.partition("#")[0].replace('"', "")
        words = re.findall(r"[^\s;,]+", text)
        spaced = [word.replace(",", ".") for word in re.findall(r"[^\s;]+", text)]
        if len(words) not in widths and len(spaced) in widths and all(map(_is_number, spaced)):
            words = spaced  # the commas can only be decimal marks
        if not words or (not rows and 2 * sum(map(_is_number, words)) <= len(words)):
            continue
        if not all(map(_is_number, words)) or len(words) not in ((len(rows[0]),) if rows else widths):
            raise InputError(
                f"Line {number} of {path} is {line[:60]!r} ({len(words)} values); expected {expected}. Fix it."
            )
        rows.append([float(word) for word in words])
    if not rows:
        raise InputError(f"{path} holds no numbers; expected {expected}.")
    return np.array(rows)


def read_poses(path: Path | str) -> Poses:
    """Sensor-to-world poses in KITTI's form: a 3x4 or 4x4 matrix on each line, row by row."""
    rows = read_numbers(Path(path), (12, 16), "12 or 16 numbers a line")
    return checked_poses(rows.reshape(len(rows), -1, 4), path)
