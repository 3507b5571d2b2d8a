"""Reads what `torch.save` wrote, without PyTorch, one tensor at a time. The pickle may name nothing but tensors."""

import collections
import functools
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from lidarverse_data.errors import InputError, reading
from lidarverse_jax.weights.package import Tensor

_EXPECTED = "a whole archive of tensors from torch.save"
_STORAGE_TYPES: dict[str, Any] = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}


class _Storage(NamedTuple):
    member: zipfile.ZipInfo
    dtype: np.dtype


def _read(
    path: Path, storage: _Storage, offset: int, span: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> np.ndarray:
    size = storage.dtype.itemsize
    with reading(path, _EXPECTED), zipfile.ZipFile(path) as archive, archive.open(storage.member) as file:
        file.seek(offset * size)
        return np.ndarray(shape, storage.dtype, file.read(span * size), strides=[size * step for step in strides])


class _TensorsOnly(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path, archive: zipfile.ZipFile, root: str) -> None:
        super().__init__(file)
        self._path, self._archive, self._root = path, archive, root

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "collections.OrderedDict": collections.OrderedDict,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            **{f"torch.{storage}": storage for storage in _STORAGE_TYPES},
        }
        if f"{module}.{name}" not in allowed:
            raise InputError(
                f"{self._path} asks for {module}.{name}, which could run code; expected only tensors. "
                "Export the weights alone, as a dictionary of tensors."
            )
        return allowed[f"{module}.{name}"]

    def persistent_load(self, identity: Any) -> _Storage:
        _, storage_type, key, *_ = identity
        return _Storage(self._archive.getinfo(f"{self._root}/data/{key}"), np.dtype(_STORAGE_TYPES[storage_type]))

    def _tensor(
        self, storage: _Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any
    ) -> Tensor:
        span = 0 if 0 in shape else 1 + sum((side - 1) * step for side, step in zip(shape, strides, strict=True))
        if min((offset, *shape, *strides)) < 0 or (offset + span) * storage.dtype.itemsize > storage.member.file_size:
            raise ValueError(f"a tensor of shape {shape} reaches outside its storage")
        return Tensor(tuple(shape), functools.partial(_read, self._path, storage, offset, span, shape, strides))


def read_torch_archive(path: Path) -> Any:
    """The saved containers, with a lazy `Tensor` in place of each tensor."""
    with reading(path, _EXPECTED), zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{root}/data.pkl") as file:
            return _TensorsOnly(file, path, archive, root).load()
