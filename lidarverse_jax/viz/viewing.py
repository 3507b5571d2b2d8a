"""Looking at a drive: in Rerun's viewer, or as a file."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import get_args

from lidarverse_data import folders
from lidarverse_data.drive import Drive, briefly
from lidarverse_data.errors import InputError
from lidarverse_data.selection import Selection
from lidarverse_jax.viz.colours import Colouring
from lidarverse_jax.viz.preview import write_pictures
from lidarverse_jax.viz.recording import write_recording

_WRITERS = {".rrd": write_recording, ".gif": write_pictures, ".png": write_pictures}


def _side_by_side(drive: Drive, truth: Drive | None) -> dict[str, Drive]:
    if truth is None:
        return {drive.run.get("task", ""): drive}
    if not (shared := sorted(set(drive.frames) & set(truth.frames))):
        raise InputError(
            f"{drive.source} has frames {briefly(drive.frames)} and {truth.source} has {briefly(truth.frames)}; "
            "expected some in both, since they are matched by number."
        )
    return {drive.run.get("task", "prediction"): drive, "truth": truth.select(shared)}


def view(
    drive: Drive,
    out: str | os.PathLike[str] | None = None,
    *,
    truth: Drive | None = None,
    frames: Selection | None = None,
    color: Colouring = "height",
    overwrite: bool = False,
) -> None:
    """Show a drive in Rerun until its window is closed, or save it as `.rrd`, `.gif`, or `.png` (the first frame)."""
    if color not in get_args(Colouring):
        raise InputError(f"Got color {color!r}; expected one of {', '.join(get_args(Colouring))}.")
    drives, path = _side_by_side(drive if frames is None else drive.select(frames), truth), Path(out or "drive.rrd")
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"Got {path} to write; expected a name that ends in {', '.join(_WRITERS)}.")
    if out and path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another name, or pass --overwrite.")
    with folders.replacing(path.parent, ()) if out else tempfile.TemporaryDirectory() as scratch:
        _WRITERS[path.suffix.lower()](drives, made := Path(scratch, path.name), color)
        if not out and subprocess.run([sys.executable, "-m", "rerun", "--new", made]).returncode:
            raise InputError("Rerun's viewer failed; it needs a display. Without one, pass --out drive.gif.")
