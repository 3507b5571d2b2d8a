"""Protocol buffers, read by field number with no schema. What is not asked for is skipped, and never touched."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, at + place + 1
    raise ValueError("a number in it has no end")


def _fields(data: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        if tag & 7 not in (0, 1, 2, 5) or tag < 8:
            raise ValueError("it is no protocol buffer")
        size, at = _varint(data, at) if tag & 7 in (0, 2) else (8 if tag & 7 == 1 else 4, at)
        if tag & 7 and at + size > len(data):
            raise ValueError("a message in it is cut short")
        yield tag >> 3, data[at : at + size] if tag & 7 else size
        at += size if tag & 7 else 0


class Message:
    """A field that is absent has its default: 0, or empty."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._values: dict[int, list[Any]] = {}
        for number, value in _fields(memoryview(data)):
            self._values.setdefault(number, []).append(value)

    def __contains__(self, number: int) -> bool:
        return number in self._values

    def __getitem__(self, number: int) -> "Message":
        return Message(self.raw(number))

    def each(self, number: int) -> list["Message"]:
        return [Message(value) for value in self._values.get(number, ())]

    def raw(self, number: int) -> memoryview:
        return memoryview(self._values.get(number, [b""])[-1])

    def integer(self, number: int) -> int:
        return int(self._values.get(number, [0])[-1])

    def doubles(self, *numbers: int) -> list[float]:
        return [struct.unpack("<d", self.raw(number))[0] if number in self else 0.0 for number in numbers]

    def array(self, number: int, dtype: str = "<f8") -> np.ndarray:
        """A repeated field of fixed width, packed or not."""
        return np.frombuffer(b"".join(self._values.get(number, ())), dtype)

    def integers(self, number: int) -> list[int]:
        """A repeated field, packed or not."""
        found = []
        for value in self._values.get(number, ()):
            at = 0
            while not isinstance(value, int) and at < len(value):
                item, at = _varint(value, at)
                found.append(item)
            found += [value] * isinstance(value, int)
        return found
