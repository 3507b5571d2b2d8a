"""The columns of a pickled pandas table. Nothing that the pickle names is imported or called, NumPy's classes included.

Each call that it asks for is only recorded, and the columns are then rebuilt from that record.
"""

import io
import itertools
import pickle
import pickletools
from typing import Any

import numpy as np

from lidarverse_data.errors import InputError


class _Call:
    name = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any) -> "_Call":
        call = super().__new__(cls)
        call.args = args
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Recorder(pickle.Unpickler):
    def __init__(self, what: object, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._what = what

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] not in ("pandas", "numpy", "pyarrow") and name not in ("slice", "bytearray"):
            raise InputError(f"{self._what} asks for {module}.{name}, which could run code; expected only a table.")
        return type("Call", (_Call,), {"name": name})


def _numbers(data: Any, dtype: _Call, shape: tuple[int, ...], order: Any) -> np.ndarray:
    kind = np.dtype(dtype.args[0]).newbyteorder(dtype.state[1])
    if kind.kind not in "biuf":
        raise ValueError(f"it has a column of {kind}")
    return np.frombuffer(data, kind).reshape(shape, order=order)


def _buffer(call: Any) -> memoryview:
    return _buffer(call.args[0]) if isinstance(call, _Call) else memoryview(call)


def _array(call: _Call) -> np.ndarray:
    if call.name == "_frombuffer":
        return _numbers(*call.args[:4])
    if call.name == "_reconstruct":
        _, shape, dtype, fortran, data = call.state
        if isinstance(data, list):
            return np.fromiter(data, object).reshape(shape)
        return _numbers(data, dtype, shape, "F" if fortran else "C")
    if call.name == "__pyx_unpickle_NDArrayBacked":  # text, as pandas 3 keeps it without PyArrow
        return _array(next(part for part in call.state if getattr(part, "name", "") == "_reconstruct"))
    if call.name == "ArrowStringArray":  # and with it
        _, count, _, first, (_, ends, text), *_ = call.state["_pa_array"].args[0]
        ends, text = np.frombuffer(_buffer(ends), "<i8")[first : first + count + 1], bytes(_buffer(text))
        return np.array([text[a:b].decode() for a, b in itertools.pairwise(ends)], object)
    raise ValueError(f"it holds a {call.name}")


def read_table(what: object, data: bytes) -> dict[str, np.ndarray]:
    for operation, argument, _ in pickletools.genops(data):  # the unpickler would reserve whatever size is claimed
        if operation.name.endswith(("PUT", "FRAME")) and argument > len(data):  # type: ignore[operator]
            raise ValueError("it claims more than it holds")
    frame = _Recorder(what, data).load().state
    manager = frame.get("_mgr") or frame["_data"]
    if manager.args:
        blocks, axes = [block.args[:2] for block in manager.args[0]], manager.args[1]
    else:  # before pandas 1.3
        layout = manager.state[3]["0.14.1"]
        blocks, axes = [(block["values"], block["mgr_locs"]) for block in layout["blocks"]], layout["axes"]
    names = _array(axes[0].args[1]["data"])
    columns: dict[str, np.ndarray] = {}
    for values, places in blocks:
        own = names[slice(*places.args) if places.name == "slice" else _array(places)]
        columns |= dict(zip(map(str, own), np.atleast_2d(_array(values)), strict=True))
    return columns
