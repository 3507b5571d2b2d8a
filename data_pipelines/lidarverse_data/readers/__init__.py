"""Point at a path and get a drive. A reader is one module with `matches` and `read`."""

import os
from pathlib import Path

from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError
from lidarverse_data.readers import folder, kitti_raw

READERS = (kitti_raw, folder)


def _drives_in(root: Path, depth: int) -> list[Path]:
    if any(reader.matches(root) for reader in READERS):
        return [root]
    children = (
        sorted(path for path in root.iterdir() if path.is_dir() and not path.name.startswith(".")) if depth else []
    )
    return [drive for child in children for drive in _drives_in(child, depth - 1)]


def read_drive(path: str | os.PathLike[str], drive: str | None = None) -> Drive:
    """Open a drive, or a folder up to two levels above one. Among several, `drive` is a part of the wanted name."""
    root = Path(path).expanduser()
    if not root.is_dir():
        raise InputError(f"{root} {'is a file' if root.exists() else 'does not exist'}; expected a drive's folder.")
    found = _drives_in(root, depth=2)
    if not found:
        raise InputError(f"{root} holds no drive; expected {' or '.join(reader.EXPECTS for reader in READERS)}.")
    chosen = [one for one in found if one.name == drive] or [
        one for one in found if (drive or "") in one.resolve().name
    ]
    if len(chosen) != 1:
        names = ", ".join(one.resolve().name for one in found[:20]) + (", ..." if len(found) > 20 else "")
        raise InputError(f"{root} holds {names}; expected one drive. Choose it with --drive or by its path.")
    return next(reader for reader in READERS if reader.matches(chosen[0])).read(chosen[0])
