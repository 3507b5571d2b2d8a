"""A `PointCloud2` topic of a ROS 1 or 2 bag, or of an MCAP file. Poses come from its transforms or odometry."""

import collections
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from lidarverse_data import trajectory
from lidarverse_data.clouds import Fields, in_seconds, named, require_points, scan_from
from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError, reading
from lidarverse_data.readers.bags import Bag
from lidarverse_data.readers.files import Source, entries, itself
from lidarverse_data.scan import Scan
from lidarverse_data.trajectory import Poses, Times

# For each frame and each of its parents: by time, or under None if it is static, a quaternion and a position.
Tree = dict[str, dict[str, dict[float | None, tuple[float, ...]]]]

_CLOUD, _TRANSFORMS, _ODOMETRY = "sensor_msgs/PointCloud2", "tf2_msgs/TFMessage", "nav_msgs/Odometry"
_TYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8"), 1))
_SLACK_S = 0.1


def find(path: Path) -> list[str]:
    is_bag = path.suffix.lower() in (".bag", ".mcap", ".db3") and path.is_file()
    return itself(path, is_bag or ((path / "metadata.yaml").exists() and entries(path, ".db3", ".mcap", ".zstd")))


def _stamp_s(message: Any) -> float:
    return message.header.stamp.sec + message.header.stamp.nanosec / 1e9


def _fields(what: object, cloud: Any) -> Fields:
    require_points(what, cloud.height * cloud.width)
    order, shape = ">" if cloud.is_bigendian else "<", (cloud.height, cloud.width)
    strides = max(cloud.row_step, cloud.width * cloud.point_step), cloud.point_step
    if 0 in shape:
        return dict.fromkeys("xyz", np.zeros(0))
    found = {
        f.name: np.ndarray(shape, order + _TYPES[f.datatype], cloud.data, f.offset, strides).ravel()
        for f in cloud.fields
    }
    if named(found, "row") is None and 1 < cloud.height < cloud.width:
        found["ring"] = np.arange(cloud.height).repeat(cloud.width)
    return found


def _pose_phase(what: object, cloud: Any) -> float | None:
    """Drivers stamp a sweep's start or its end, and give points' times on the same clock or from that stamp."""
    time = named(_fields(what, cloud), "time")
    if time is None or (time_s := in_seconds(time)) is None:
        return None
    phases = (np.array([0, _stamp_s(cloud)]) - time_s.min()) / np.ptp(time_s)
    return next((float(np.clip(round(phase, 2), 0, 1)) for phase in phases if -0.2 < phase < 1.2), None)


def _note(tree: Tree, link: Any, rotation: Any, position: Any, *, static: bool = False) -> None:
    values = rotation.w, rotation.x, rotation.y, rotation.z, position.x, position.y, position.z
    parents = tree[link.child_frame_id.lstrip("/")]
    parents.setdefault(link.header.frame_id.lstrip("/"), {})[None if static else _stamp_s(link)] = values


def _poses(tree: Tree, frame: str, times_s: Times) -> tuple[Poses, np.ndarray] | None:
    """In the first frame up the tree that the sensor moves in: odometry is smooth, where a map's corrections jump."""
    poses, passed = np.tile(np.eye(4), (len(times_s), 1, 1)), set()
    while tree[frame] and frame not in passed:
        passed.add(frame)
        frame, by_time = next(iter(tree[frame].items()))
        stamps_s = sorted(time_s for time_s in by_time if time_s is not None)
        values = np.array([by_time[time_s] for time_s in stamps_s or [None]])  # type: ignore[list-item]
        steps = trajectory.from_quaternions(values[:, :4], values[:, 4:])
        if np.ptp(values, axis=0).any():  # a fixed link is often sent again and again
            at_s = np.clip(times_s, stamps_s[0] - _SLACK_S, stamps_s[-1] + _SLACK_S)
            known = trajectory.covers(np.array(stamps_s), times_s, _SLACK_S)
            return trajectory.interpolated(np.array(stamps_s), steps, at_s) @ poses, known
        poses = steps[0] @ poses
    return None


def read(source: Source) -> Drive:
    bag = Bag(source.path)
    clouds = sorted(topic for topic, kind in bag.topics.items() if kind == _CLOUD)
    if not clouds or (len(clouds) > 1 and source.topic is None):
        found = ", ".join(clouds) or "no PointCloud2 topic"
        raise InputError(f"{source} has {found}; expected one topic of clouds. Choose it with --topic, or record one.")
    topic = source._replace(
        topic=source.topic and {t.lstrip("/"): t for t in clouds}.get(source.topic, source.topic)
    ).choice(clouds)
    tree: Tree = collections.defaultdict(dict)
    logged_ns: dict[float, int] = {}
    frame, phase = "", None
    links = [name for name, kind in bag.topics.items() if kind in (_TRANSFORMS, _ODOMETRY)]
    for name, at_ns, message in bag.messages([topic, *links]):
        if name == topic:
            phase = phase if logged_ns else _pose_phase(source, message)
            logged_ns[_stamp_s(message) or at_ns / 1e9], frame = at_ns, message.header.frame_id.lstrip("/")
        elif bag.topics[name] == _ODOMETRY:
            _note(tree, message, message.pose.pose.orientation, message.pose.pose.position)
        else:
            for link in message.transforms:
                _note(tree, link, link.transform.rotation, link.transform.translation, static=name.endswith("_static"))
    if not len(times_s := np.array(sorted(logged_ns))):
        raise InputError(f"{source} has no message on {topic}; expected scans. Choose another --topic.")

    def scan(number: int) -> Scan:
        with reading(what := f"Frame {number} of {source}", "a PointCloud2 message"):
            found = [message for _, _, message in bag.messages([topic], logged_ns[times_s[number]])]
            return scan_from(what, _fields(what, min(found, key=lambda m: abs(_stamp_s(m) - times_s[number]))))

    drive = Drive(
        tuple(range(len(times_s))),
        scan,
        None,
        times_s,
        pose_phase=phase,
        compensated=None,
        format="ros",
        source=str(source),
    )
    if (path := _poses(tree, frame, times_s)) is None:
        return drive
    poses, known = path
    if not known.any():
        return drive.noting("The bag's poses are on another clock than its scans, and are not used.")
    drive = dataclasses.replace(drive[np.flatnonzero(known).tolist()], poses=poses[known])
    return (
        drive
        if known.all()
        else drive.noting(f"{np.sum(~known)} scans are left out, since no pose is near their time.")
    )
