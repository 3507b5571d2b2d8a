"""Point-cloud files. The libraries for PCD and PLY are imported only when such a file is met."""

from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import Float

from lidarverse_data.errors import InputError, reading
from lidarverse_data.scan import Scan

CloudFormat = Literal["bin", "pcd", "ply"]
Table = Float[np.ndarray, "n columns"]  # x, y, z and perhaps intensity

MAX_FILE_BYTES = 2**28  # 16 million points; the densest spinning sensors give half a million
_COLUMNS = ("x", "y", "z", "intensity")


def _read_bin(path: Path) -> Table:
    data = path.read_bytes()
    if len(data) % 16:
        raise InputError(
            f"{path} has {len(data)} bytes; expected a multiple of 16 (float32 x, y, z, intensity). "
            "It is probably truncated: copy it again."
        )
    return np.frombuffer(data, "<f4").reshape(-1, 4)


def _read_pcd(path: Path) -> Table:
    from pypcd4 import PointCloud

    cloud = PointCloud.from_path(path)
    if cloud.pc_data.size != cloud.metadata.points:
        raise ValueError(f"it holds {cloud.pc_data.size} of its {cloud.metadata.points} points")
    return cloud.numpy(_COLUMNS if "intensity" in cloud.fields else _COLUMNS[:3]).reshape(
        -1, 3 + ("intensity" in cloud.fields)
    )


def _read_ply(path: Path) -> Table:
    from trimesh.exchange.ply import load_ply

    with path.open("rb") as file:
        vertices = load_ply(file, skip_materials=True)["metadata"]["_ply_raw"]["vertex"]
    names = _COLUMNS if "intensity" in vertices["properties"] else _COLUMNS[:3]
    return np.stack([np.reshape(vertices["data"][name], vertices["length"]) for name in names], axis=1)


READERS = {".bin": _read_bin, ".pcd": _read_pcd, ".ply": _read_ply}


def read_cloud(path: Path) -> Scan:
    with reading(path, f"a whole {path.suffix} point cloud"):
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise InputError(f"{path} has {size} bytes; expected one sweep of at most {MAX_FILE_BYTES}. Split it.")
        table = READERS[path.suffix.lower()](path).astype(np.float32)
    return Scan(table[:, :3], table[:, 3] if table.shape[1] > 3 else None).finite()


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
