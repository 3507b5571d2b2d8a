"""A model package: `config.json` and safetensors weights."""

import collections
import dataclasses
import functools
import hashlib
import json
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import safetensors
import safetensors.numpy
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from lidarverse_data.errors import InputError, reading, require_version
from lidarverse_data.folders import in_bucket, write_whole
from lidarverse_jax.models.config import ModelConfig, Precision
from lidarverse_jax.models.initial import Networks
from lidarverse_jax.weights import settings

FORMAT_VERSION = 1
FILES = ("config.json", "weights-*.safetensors")
SHARD_BYTES = 2**28  # with one tensor, the most that is held in memory while a package is written
STACKED = "dit/params/blocks/"  # a scanned stack in memory, and one tensor `NAME/LAYER` for each layer on disk


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A configuration and its weights, which stay on the host. The `raycast` baseline has neither."""

    name: str
    config: ModelConfig | None
    networks: Networks = dataclasses.field(repr=False)
    fingerprint: str | None = None
    precision: Precision = "default"
    trained_on: tuple[str, ...] = ()  # recorded drives, as FORMAT/NAME

    def with_options(
        self,
        *,
        steps: int | None = None,
        guidance: float | None = None,
        kv_frames: int | None = None,
        precision: Precision | None = None,
        text_guidance: float | None = None,
        context_noise: float | None = None,
        reinjection: float | None = None,
    ) -> Self:
        """The same weights, sampled in another way. `None` leaves a setting as it is."""
        changes: dict[str, Any] = {"steps": steps, "guidance": guidance, "text_guidance": text_guidance}
        changes |= {"context_noise": context_noise, "reinjection": reinjection}
        asked, changes = changes | {"kv_frames": kv_frames, "precision": precision}, changes | {"frames": kv_frames}
        if not (named := [name for name, value in asked.items() if value is not None]):
            return self
        if self.config is None:
            raise InputError(f"{self.name} does not sample, so {' and '.join(named)} cannot be set. Leave it out.")
        if kv_frames is not None and self.config.sampler.visibility != "causal":
            raise InputError(f"{self.name} is bidirectional and keeps no K/V frames. Leave kv_frames out.")
        self.config.with_precision(precision or self.precision)  # refuses an unknown one now
        sampler = dataclasses.replace(self.config.sampler, **{k: v for k, v in changes.items() if v is not None})
        config = dataclasses.replace(self.config, sampler=sampler)
        return dataclasses.replace(self, config=config, precision=precision or self.precision)


class Tensor(NamedTuple):
    """A tensor that is read when it is needed."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


class Opened(NamedTuple):
    """A model whose weights have not been read yet."""

    config: ModelConfig
    tensors: Mapping[str, Tensor]
    fingerprint: str
    trained_on: tuple[str, ...] = ()


def layers_of(name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    return {f"{name}/{i}": shape[1:] for i in range(shape[0])} if name.startswith(STACKED) else {name: shape}


def stored_shapes(networks: Networks) -> dict[str, tuple[int, ...]]:
    leaves = flatten_dict(networks, sep="/")
    return {part: shape for name, leaf in leaves.items() for part, shape in layers_of(name, leaf.shape).items()}


def check_fit(shapes: Networks, tensors: Mapping[str, Tensor], source: object) -> None:
    check_shapes(stored_shapes(shapes), tensors, source)


def check_shapes(expected: Mapping[str, tuple[int, ...]], tensors: Mapping[str, Tensor], source: object) -> None:
    found = {name: tensor.shape for name, tensor in tensors.items()}
    if wrong := sorted(name for name in expected.keys() | found.keys() if expected.get(name) != found.get(name)):
        raise InputError(
            f"The weights of {source} do not fit its configuration in {len(wrong)} tensors: {wrong[0]} is "
            f"{found.get(wrong[0], 'absent')}, expected {expected.get(wrong[0], 'absent')}. Use files of one model."
        )


def assemble(tensors: Mapping[str, Tensor]) -> Networks:
    """Of tensors that fit their configuration."""
    leaves = {}
    counts = collections.Counter(name.rpartition("/")[0] if name.startswith(STACKED) else name for name in tensors)
    for name, count in sorted(counts.items()):
        layers = [tensors[part].read() for part in layers_of(name, (count,))]
        whole = np.stack(layers) if name.startswith(STACKED) else np.array(layers[0])
        leaves[name] = whole.astype(np.float32) if whole.dtype == np.float16 else whole
    return unflatten_dict(leaves, sep="/")


def tensors_of(networks: Networks) -> dict[str, Tensor]:
    def layer(leaf: Any, index: int | None) -> np.ndarray:
        return np.asarray(leaf if index is None else leaf[index])

    return {
        part: Tensor(shape, functools.partial(layer, leaf, None if part == name else index))
        for name, leaf in flatten_dict(networks, sep="/").items()
        for index, (part, shape) in enumerate(layers_of(name, leaf.shape).items())
    }


def halved(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """In float16, which loads as float32. The tokenizer stays whole, since its rounding would move every point."""

    def half(tensor: Tensor) -> Tensor:
        return tensor._replace(read=lambda: tensor.read().astype(np.float16))

    return {name: x if name.startswith("tokenizer/") else half(x) for name, x in tensors.items()}


def check_sha256(path: epath.PathLike, expected: str) -> None:
    with reading(path, "a file of weights"), epath.Path(path).open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if found != expected.lower():
        raise InputError(
            f"{path} has SHA-256 {found[:12]}..., expected {expected[:12]}...: "
            "it is truncated or altered. Fetch it again."
        )


def fingerprint(folder: epath.PathLike) -> str:
    """Tells one package from another, since config.json records the hashes of the weights."""
    return hashlib.sha256((epath.Path(folder) / "config.json").read_bytes()).hexdigest()[:16]


def write_package(
    folder: epath.PathLike, config: ModelConfig, tensors: Mapping[str, Tensor], trained_on: Sequence[str] = ()
) -> None:
    """`config.json` is written last, so a folder that has it is complete."""
    root, hashes = epath.Path(folder), {}
    root.mkdir(parents=True, exist_ok=True)
    shards: list[list[str]] = []
    room = 0
    for name, tensor in tensors.items():
        if (size := 4 * math.prod(tensor.shape)) > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room -= size
    for number, names in enumerate(shards):
        data = safetensors.numpy.save({name: np.ascontiguousarray(tensors[name].read()) for name in names})
        (root / (file := f"weights-{number:05d}.safetensors")).write_bytes(data)
        hashes[file] = hashlib.sha256(data).hexdigest()
    description = {"format_version": FORMAT_VERSION, "model": settings.to_json(config), "sha256": hashes}
    description |= {"trained_on": sorted(set(trained_on))}
    write_whole(root / "config.json", f"{json.dumps(description, indent=1)}\n".encode())


def _mapped(path: epath.Path, sha256: str) -> Any:
    with tempfile.TemporaryDirectory() as scratch, reading(path, "a safetensors file"):
        if in_bucket(path):  # the copy stays mapped after its folder is gone
            (local := epath.Path(scratch) / path.name).write_bytes(path.read_bytes())
        check_sha256(local if in_bucket(path) else path, sha256)
        return safetensors.safe_open(local if in_bucket(path) else path, "numpy")


def open_package(folder: epath.PathLike) -> Opened:
    root, tensors = epath.Path(folder), {}
    with reading(root / "config.json", "the config.json of a model package"):
        description = json.loads((root / "config.json").read_bytes())
        require_version(root, description["format_version"], FORMAT_VERSION)
        config = settings.from_json(ModelConfig, description["model"], "model")
        hashes = dict(description["sha256"])
    for file, expected in hashes.items():
        shard = _mapped(root / file, expected)
        for key in shard.offset_keys():
            tensors[key] = Tensor(tuple(shard.get_slice(key).get_shape()), functools.partial(shard.get_tensor, key))
    return Opened(config, tensors, fingerprint(root), tuple(description.get("trained_on", ())))


def parameter_count(variables: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))
