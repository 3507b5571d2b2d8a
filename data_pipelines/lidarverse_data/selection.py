"""Frame selections."""

import itertools
import operator
import re
from collections.abc import Iterable, Sequence

from lidarverse_data.errors import InputError

MAX_FRAMES = 100_000  # nearly three hours at 10 Hz

Selection = Iterable[int] | str | int


def frame_numbers(selection: Selection) -> tuple[int, ...]:
    """Rising frame numbers from an iterable, from `"A:B"` (B excluded) or `"0,4,9"`, or from a count."""
    if isinstance(selection, str):
        if span := re.fullmatch(r"\s*(?:(\d{0,18})\s*:)?\s*(\d{1,18})\s*", selection):
            selection = range(int(span[1] or 0), int(span[2]))
        elif re.fullmatch(r"(\s*\d{1,18}\s*,)+\s*\d{0,18}\s*", selection):
            selection = [int(number) for number in re.findall(r"\d+", selection)]
        else:
            raise InputError(
                f"Cannot read the frame selection {selection!r}; expected A:B, a list as 0,4,9 or a count."
            )
    listed = list(itertools.islice(selection if isinstance(selection, Iterable) else range(selection), MAX_FRAMES + 1))
    if not 0 < len(listed) <= MAX_FRAMES or min(listed) < 0:
        raise InputError(f"Expected a selection of 1 to {MAX_FRAMES} frames from 0 up, such as 10:20 (20 is excluded).")
    return tuple(sorted({operator.index(number) for number in listed}))


def describe(frames: Sequence[int]) -> str:
    """The selection that gives these rising frames."""
    if frames and frames[-1] - frames[0] + 1 == len(frames):
        return f"{frames[0]}:{frames[-1] + 1}"
    return ",".join(map(str, frames))
