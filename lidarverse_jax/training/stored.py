"""Examples that are encoded once and then read back, so that a step does not run the tokenizer."""

import dataclasses
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from etils import epath

from lidarverse_data.errors import reading
from lidarverse_data.folders import write_whole
from lidarverse_jax.training import hosts
from lidarverse_jax.training.arrays import named
from lidarverse_jax.training.batches import Batches

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class StoredExamples:
    """A folder with one safetensors file for each."""

    folder: epath.Path
    count: int
    like: Any  # a batch, or its shapes

    def _path(self, index: int) -> epath.Path:
        return self.folder / f"{index:08d}.safetensors"

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        with reading(self._path(index), "a stored example (remove it, and it is made again)"):
            arrays = safetensors.numpy.load(self._path(index).read_bytes())
            return jax.tree.unflatten(jax.tree.structure(self.like), [arrays[name] for name in named(self.like)])

    def fill(self, fresh: Batches) -> None:
        """From the first that is missing on. Each host writes what its devices made."""
        batch = jax.tree.leaves(self.like)[0].shape[0]
        self.folder.mkdir(parents=True, exist_ok=True)
        there = {path.name for path in self.folder.iterdir()}
        hosts.wait_for_all("stored examples listed")
        missing = next((index for index in range(self.count) if self._path(index).name not in there), None)
        numbers = range(0) if missing is None else range(missing // batch, -(-self.count // batch))
        for number, examples in zip(numbers, fresh(numbers.start), strict=False):
            rows: dict[int, dict[str, np.ndarray]] = {}
            for name, array in named(examples).items():
                for shard in (shard for shard in array.addressable_shards if shard.replica_id == 0):
                    for row, value in zip(range(batch)[shard.index[0]], np.asarray(shard.data), strict=True):
                        rows.setdefault(number * batch + row, {})[name] = np.asarray(value, order="C")
            for index, arrays in rows.items():
                write_whole(self._path(index), safetensors.numpy.save(arrays, {"format_version": str(FORMAT_VERSION)}))
        hosts.wait_for_all("stored examples written")
