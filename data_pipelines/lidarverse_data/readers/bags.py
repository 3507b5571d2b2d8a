"""Messages out of ROS 1 bags, ROS 2 bags and MCAP files, behind one interface."""

import contextlib
import weakref
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from lidarverse_data.archives import MAX_CLIP_BYTES, require_size
from lidarverse_data.errors import optional


class Bag:
    """`topics` gives each one's type, as `sensor_msgs/PointCloud2`. It stays open for as long as it is held."""

    def __init__(self, path: Path) -> None:
        typesys, opened = optional("rosbags.typesys", "ros", f"Reading {path}"), contextlib.ExitStack()
        weakref.finalize(self, opened.close)
        self._ros1, self._ros2 = (typesys.get_typestore(typesys.Stores[n]) for n in ("ROS1_NOETIC", "ROS2_HUMBLE"))
        if "tf2_msgs/msg/TFMessage" not in self._ros1.types:
            self._ros1.register(
                typesys.get_types_from_msg("geometry_msgs/TransformStamped[] transforms", "tf2_msgs/msg/TFMessage")
            )
        self._mcap = self._bag = None
        if path.suffix.lower() == ".mcap":  # rosbags reads only those of ROS 2
            self._mcap = optional("mcap.reader", "ros", f"Reading {path}").make_reader(
                opened.enter_context(path.open("rb"))
            )
            if (summary := self._mcap.get_summary()) is None:
                raise ValueError("it has no index, which `mcap recover` adds")
            for chunk in summary.chunk_indexes:
                require_size(f"A chunk of {path}", chunk.uncompressed_size, MAX_CLIP_BYTES)
            kinds = {c.topic: summary.schemas[c.schema_id].name for c in summary.channels.values() if c.schema_id}
        else:
            reader = optional("rosbags.highlevel", "ros", f"Reading {path}").AnyReader
            self._bag = opened.enter_context(reader([path], default_typestore=self._ros2))
            kinds = {connection.topic: connection.msgtype for connection in self._bag.connections}
        self.topics: dict[str, str] = {topic: kind.replace("/msg/", "/") for topic, kind in kinds.items()}

    def _encoded(
        self, topics: Collection[str], start: int | None, stop: int | None
    ) -> Iterator[tuple[str, int, Any, bool]]:
        if self._mcap:
            for _, channel, message in self._mcap.iter_messages(topics, starting_at=start, ending_before=stop):
                yield channel.topic, message.log_time, message.data, channel.message_encoding == "ros1"
        elif self._bag:
            wanted = [connection for connection in self._bag.connections if connection.topic in topics]
            for connection, logged_ns, data in self._bag.messages(wanted, start, stop):
                yield connection.topic, logged_ns, data, not self._bag.is2

    def messages(self, topics: Collection[str], logged_ns: int | None = None) -> Iterator[tuple[str, int, Any]]:
        """The topic, the time of logging and the message: all, or those logged at one time."""
        for topic, at_ns, data, is_ros1 in self._encoded(
            topics, logged_ns, None if logged_ns is None else logged_ns + 1
        ):
            require_size(f"A message of {topic}", len(data))
            decode = self._ros1.deserialize_ros1 if is_ros1 else self._ros2.deserialize_cdr
            yield topic, at_ns, decode(data, self.topics[topic].replace("/", "/msg/"))
