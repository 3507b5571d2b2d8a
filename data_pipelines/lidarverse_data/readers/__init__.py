"""Point at a path and get a drive.

A reader is one module. `find(path)` names the drives that it sees at a path, and `read(source)` opens one of them.
"""

import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError, reading
from lidarverse_data.readers.files import Source, entries

READERS = (
    *("kitti_raw", "kitti_odometry", "kitti_tracking", "nuscenes", "argoverse2", "pandaset", "waymo_v1", "waymo_v2"),
    *("pai", "rds_hq", "lidarverse_sample", "ros", "folder"),
)
_DEPTH = 4  # as in av2/sensor/val/LOG


def _reader(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


def _sources(path: Path, depth: int) -> Iterator[Source]:
    for reader in READERS:
        if names := _reader(reader).find(path):
            yield from (Source(reader, path, name) for name in names)
            return
    for entry in entries(path) if depth else ():
        if os.access(entry, os.R_OK):
            yield from _sources(entry, depth - 1)


def find_drives(path: str | os.PathLike[str], drive: str | None = None, topic: str | None = None) -> list[Source]:
    """The drives at a path or up to four folders below it. `drive` is a name, or else a part of the wanted ones."""
    root = Path(path).expanduser()
    if not root.exists():
        raise InputError(f"{root} does not exist; expected a drive's folder or file.")
    if not (found := list(_sources(root, _DEPTH))):
        if root.suffix.lower() == ".pcap" or entries(root, ".pcap"):
            raise InputError(
                f"{root} holds raw packets (pcap), which only their maker's software decodes. Convert them: replay "
                "them with its ROS driver and record the PointCloud2 topic in a bag, or export one PCD file a scan."
            )
        raise InputError(
            f"{root} holds no drive; expected a dataset (KITTI, nuScenes, Argoverse 2, PandaSet, Waymo, PAI, RDS-HQ), "
            "a ROS bag or MCAP, or a folder of .bin, .pcd, .ply, .npy or .las scans."
        )
    chosen = [one for one in found if one.name == drive] or [one for one in found if (drive or "") in one.name]
    if not chosen:
        raise _choose(root, found)
    return [one._replace(topic=topic) for one in chosen]


def _choose(root: object, found: list[Source]) -> InputError:
    alike = len({one.name for one in found}) < len(found)
    names = ", ".join(str(one) if alike else one.name for one in found[:20])
    more = f" and {len(found) - 20} more" * (len(found) > 20)
    return InputError(f"{root} holds {names}{more}; expected one drive. Choose it with --drive or by its path.")


def open_drive(source: Source) -> Drive:
    with reading(source, f"a drive of {source.reader}"):
        return _reader(source.reader).read(source)


def read_drive(path: str | os.PathLike[str], drive: str | None = None, topic: str | None = None) -> Drive:
    """Open the one drive at a path. Among several, `drive` chooses by name; among its sensors, `topic` does."""
    found = find_drives(path, drive, topic)
    if len(found) > 1:
        raise _choose(path, found)
    return open_drive(found[0])
