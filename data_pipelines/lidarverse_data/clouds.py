"""Point-cloud files, and the names that sensors' drivers give their fields. A library is imported when it is needed."""

import io
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np

from lidarverse_data.archives import read_bytes, require_size
from lidarverse_data.errors import InputError, optional, reading
from lidarverse_data.scan import Scan

CloudFormat = Literal["bin", "pcd", "ply"]
Fields = Mapping[str, np.ndarray]

MAX_POINTS = 2**22  # the densest spinning sensors give half a million
_COLUMNS = ("x", "y", "z", "intensity")
_NAMES = {
    "intensity": ("intensity", "i", "reflectance", "remission", "reflectivity", "scalar_intensity"),
    "row": ("ring", "row", "laser_number", "laser_id", "channel", "beam"),
    "time": ("t", "time", "timestamp", "time_stamp", "offset_ns", "offset_time", "gps_time"),
    "sensor": ("sensor_id", "lidar_id"),
}
_SWEEP_S = (0.005, 0.25)


def require_points(what: object, count: int) -> None:
    if count > MAX_POINTS:
        raise InputError(f"{what} has {count} points; expected one sweep of at most {MAX_POINTS}. Split it.")


def named(fields: Fields, kind: str) -> np.ndarray | None:
    lower = {name.lower(): name for name in fields}
    return next((fields[lower[name]] for name in _NAMES.get(kind, (kind,)) if name in lower), None)


def in_seconds(time: np.ndarray) -> np.ndarray | None:
    """Points' times in whichever of s, ms, µs and ns makes them span one sweep; `None` if none does."""
    time = time.astype(np.float64)
    span = np.ptp(time) if len(time) and np.isfinite(time).all() else 0
    return next((time / unit for unit in (1, 1e3, 1e6, 1e9) if _SWEEP_S[0] < span / unit <= _SWEEP_S[1]), None)


def scan_from(what: object, fields: Fields, sensor: str | None = None) -> Scan:
    """Where points carry their sensor's number, only those of one are kept: by default the lowest."""
    x, y, z = (named(fields, name) for name in "xyz")
    if x is None or y is None or z is None:
        raise InputError(f"{what} has the fields {', '.join(fields)}; expected x, y and z among them.")
    require_points(what, len(x))
    intensity, row, time, sensors = (named(fields, kind) for kind in _NAMES)
    with np.errstate(over="ignore", invalid="ignore"):
        intensity = None if intensity is None else np.nan_to_num(intensity.astype(np.float32), posinf=0, neginf=0)
        row = None if row is None else row.astype(np.int16)
        scan = Scan(np.array([x, y, z], np.float32).T, intensity, row, None, time)
    if sensors is not None and len(sensors):
        scan = scan[sensors == (sensors.min() if sensor is None else int(sensor))]
    scan = scan.returns()
    time_s = None if scan.time_s is None else in_seconds(scan.time_s)
    time_s = None if time_s is None else (time_s - time_s.min()).astype(np.float32)
    return Scan(scan.points_m, scan.intensity, scan.row, None, time_s)


def _by_name(records: np.ndarray) -> Fields:
    return {name: records[name].ravel() for name in records.dtype.names or ()}


def _by_position(table: np.ndarray) -> Fields:
    """A fifth column of whole numbers is the beam, as in nuScenes."""
    has_rings = table.shape[1] == 5 and (table[:, 4] == np.rint(table[:, 4])).all()
    return dict(zip(_COLUMNS + ("ring",) * bool(has_rings), table.T, strict=False))


def _read_bin(path: Path) -> Fields:
    data = read_bytes(path)
    if len(data) % 20 == 0:
        whole = (head := np.frombuffer(data, "<f4").reshape(-1, 5)[:: len(data) // 20_000 + 1]) == np.rint(head)
        if whole[:, 4].all() and not whole[:, 0].all():
            return _by_position(np.frombuffer(data, "<f4").reshape(-1, 5))
    if len(data) % 16:
        raise InputError(
            f"{path} has {len(data)} bytes; expected a multiple of 16 (float32 x, y, z, intensity). "
            "It is probably truncated: copy it again."
        )
    return _by_position(np.frombuffer(data, "<f4").reshape(-1, 4))


def _read_npy(path: Path) -> Fields:
    array = np.lib.format.open_memmap(path, "r")  # it cannot unpickle, nor claim more than the file holds
    require_size(path, array.nbytes)
    if array.dtype.names:
        return _by_name(array)
    if array.ndim not in (2, 3) or not 3 <= array.shape[-1] <= 16 or array.dtype.kind != "f":
        raise InputError(f"{path} has {array.dtype} of shape {array.shape}; expected rows of x, y, z in metres.")
    return _by_position(array.reshape(-1, array.shape[-1]))


def _read_pcd(path: Path) -> Fields:
    from pypcd4 import MetaData, PointCloud

    data = read_bytes(path)
    end = data.index(b"\n", data.index(b"\nDATA") + 1) + 1
    header = MetaData.parse_header([line.strip() for line in data[:end].decode().splitlines()])
    require_points(path, header.points)
    require_size(path, header.points * sum(header.count) * max(header.size))
    if header.points and b"compressed" in data[end - 20 : end]:
        require_size(path, struct.unpack_from("<II", data, end)[1])
    if b"ascii" in data[end - 20 : end] and header.points:  # the library splits at single spaces alone
        records = np.loadtxt(io.BytesIO(data[end:]), header.build_dtype(), ndmin=1)
    else:
        records = PointCloud.from_path(path).pc_data
    if records.size != header.points:
        raise ValueError(f"it holds {records.size} of its {header.points} points")
    return _by_name(records)


def _read_ply(path: Path) -> Fields:
    from trimesh.exchange.ply import load_ply

    vertices = load_ply(io.BytesIO(read_bytes(path)), skip_materials=True)["metadata"]["_ply_raw"]["vertex"]
    return {name: np.reshape(vertices["data"][name], vertices["length"]) for name in vertices["properties"]}


def _read_las(path: Path) -> Fields:
    with optional("laspy", "las", f"Reading {path}").open(path, read_evlrs=False) as file:
        require_points(path, file.header.point_count)
        require_size(path, file.header.point_count * file.header.point_format.size)
        cloud = file.read_points(-1)
        if len(cloud) != file.header.point_count:
            raise ValueError(f"it holds {len(cloud)} of its {file.header.point_count} points")
    others = (name for name in cloud.point_format.dimension_names if name not in ("X", "Y", "Z"))
    return {name: np.asarray(cloud[name]) for name in (*"xyz", *others)}


READERS = {".bin": _read_bin, ".npy": _read_npy, ".pcd": _read_pcd, ".ply": _read_ply}
READERS |= dict.fromkeys((".las", ".laz"), _read_las)


def read_cloud(path: Path, sensor: str | None = None) -> Scan:
    with reading(path, f"a whole {path.suffix} point cloud"), np.errstate(invalid="ignore"):
        return scan_from(path, READERS[path.suffix.lower()](path), sensor)


def write_cloud(path: Path, scan: Scan) -> None:
    """All three formats hold the same float32 records, behind their own header."""
    count = len(scan)
    headers = {
        ".bin": "",
        ".pcd": f"VERSION 0.7\nFIELDS {' '.join(_COLUMNS)}\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\nWIDTH {count}\n"
        f"HEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS {count}\nDATA binary\n",
        ".ply": f"ply\nformat binary_little_endian 1.0\nelement vertex {count}\n"
        + "".join(f"property float {name}\n" for name in _COLUMNS)
        + "end_header\n",
    }
    table = np.column_stack([scan.points_m, np.zeros(count) if scan.intensity is None else scan.intensity])
    path.write_bytes(headers[path.suffix].encode() + table.astype("<f4").tobytes())
