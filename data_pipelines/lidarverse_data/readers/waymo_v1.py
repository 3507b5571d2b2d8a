"""A segment of the Waymo Open Dataset, version 1: a TFRecord of `Frame` messages. The numbers are its fields'."""

import itertools
import mmap
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lidarverse_data.archives import inflated
from lidarverse_data.drive import Drive
from lidarverse_data.readers import waymo
from lidarverse_data.readers.files import Source, itself
from lidarverse_data.readers.protobuf import Message
from lidarverse_data.scene import Map

_CONTEXT, _STAMP, _POSE, _LASERS, _LABELS, _MAP, _MAP_OFFSET = 1, 2, 3, 5, 6, 10, 11
_FEATURES = {3: ("lane_centre", 8), 4: ("lane_line", 2), 5: ("road_edge", 2), 8: ("crosswalk", 1)}


def find(path: Path) -> list[str]:
    return itself(path, path.suffix.lower() == ".tfrecord" and path.is_file())


def _mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _records(data: memoryview) -> Iterator[slice]:
    """Each has a length and its checksum before it, and a checksum after it."""
    at = 0
    while at < len(data):
        (size,) = struct.unpack_from("<Q", data, at)
        if at + size + 16 > len(data):
            raise ValueError("it is cut short, or compressed")
        yield slice(at + 12, at + 12 + size)
        at += size + 16


def _top(lasers: list[Message]) -> Message:
    return next((laser for laser in lasers if laser.integer(1) == waymo.TOP), Message(b""))


def _matrix(source: Source, compressed: memoryview) -> np.ndarray:
    matrix = Message(inflated(f"A range image of {source}", compressed))
    return matrix.array(1, "<f4").reshape(matrix[2].integers(1))


def _lines(frame: Message) -> Iterator[tuple[str, list[list[float]]]]:
    for feature, (number, (kind, points)) in itertools.product(frame.each(_MAP), _FEATURES.items()):
        line_m = [point.doubles(1, 2, 3) for point in feature[number].each(points)]
        yield kind, line_m + line_m[:1] * (kind == "crosswalk")


def read(source: Source) -> Drive:
    data = _mapped(source.path)
    records, stamps_us, poses, offsets_m = list(_records(data)), [], [], []
    labels: list[waymo.Label] = []
    for place, frame in enumerate(Message(data[record]) for record in records):
        stamps_us.append(frame.integer(_STAMP))
        poses.append(frame[_POSE].array(1).reshape(4, 4))
        offsets_m.append(frame[_MAP_OFFSET].doubles(1, 2, 3))
        for label in frame.each(_LABELS):
            labels.append((place, str(label.raw(4), "utf-8"), label.integer(3), label[1].doubles(1, 2, 3, 5, 4, 6, 7)))

    def images(place: int) -> waymo.Images:  # mapped anew, so that memory does not grow with what has been read
        first = _top(Message(_mapped(source.path)[records[place]]).each(_LASERS))[2]
        return _matrix(source, first.raw(2)), _matrix(source, first.raw(4)) if 4 in first else None

    first = Message(data[records[0]])
    mount, vector_map = _top(first[_CONTEXT].each(3)), Map.from_lines(_lines(first)) if _MAP in first else None
    top = waymo.calibration(mount[5].array(1), mount.array(2), mount.doubles(3, 4))
    has_scans = len(_top(first.each(_LASERS))[2].raw(2)) > 0
    return waymo.drive(
        source, stamps_us, np.array(poses), top, images if has_scans else None, labels or None, vector_map, offsets_m
    )
