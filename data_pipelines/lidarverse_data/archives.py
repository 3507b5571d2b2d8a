"""Bytes and arrays out of files and archives, within stated limits. Nothing is ever unpacked to disk."""

import io
import json
import tarfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from lidarverse_data.errors import InputError, reading

MAX_SCAN_BYTES = 2**28
MAX_CLIP_BYTES = 2**31  # for a file that holds many scans, or a dataset's table


def require_size(what: object, size: int, limit: int = MAX_SCAN_BYTES) -> None:
    if size > limit:
        raise InputError(f"{what} holds over {limit >> 20} MiB once unpacked, which is the limit. Split it.")


def read_bytes(path: Path, limit: int = MAX_SCAN_BYTES) -> bytes:
    require_size(path, path.stat().st_size, limit)
    return path.read_bytes()


def read_json(path: Path, **hooks: Any) -> Any:
    with reading(path, "JSON"):
        return json.loads(read_bytes(path, MAX_CLIP_BYTES), **hooks)


def inflated(what: object, data: bytes | memoryview) -> bytes:
    """Of zlib or gzip."""
    stream = zlib.decompressobj(32 + zlib.MAX_WBITS)
    whole = stream.decompress(data, MAX_SCAN_BYTES + 1)
    require_size(what, len(whole))
    if not stream.eof:
        raise ValueError("it is cut short")
    return whole


def open_arrays(what: object, file: Any, limit: int = MAX_SCAN_BYTES) -> np.lib.npyio.NpzFile:
    with zipfile.ZipFile(file) as archive:
        require_size(what, sum(member.file_size for member in archive.infolist()), limit)
    return np.lib.npyio.NpzFile(file, allow_pickle=False)


class Tar:
    """The plain files of an uncompressed tar, by base name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path, "an uncompressed tar file"), tarfile.open(path, "r:") as archive:
            found = {PurePosixPath(member.name).name: member for member in archive if member.isfile()}
        self._members = {name: member for name, member in found.items() if not name.startswith(".")}

    def names(self, suffix: str) -> list[str]:
        return sorted(name for name in self._members if name.endswith(suffix))

    def read(self, name: str) -> bytes:
        member = self._members[name]
        require_size(f"{name} in {self.path}", member.size)
        with self.path.open("rb") as file:
            file.seek(member.offset_data)
            return file.read(member.size)

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        with open_arrays(f"{name} in {self.path}", io.BytesIO(self.read(name))) as arrays:
            return dict(arrays)
