"""Meshes, the rules for placing arrays on them, and every collective. Models never see devices.

Work runs under `shard_map`, so each device runs plain single-device code on its own examples, kernels and voxel cache
included, and nothing is left to a partitioner's guess. A training mesh has three axes:

- `data` splits the batch.
- `fsdp` splits the batch too, and the weights and optimiser state. A DiT block gathers its weights as it runs.
- `sequence` splits the weights too, and each frame's tokens within the DiT. Around attention, tokens are traded for
  heads.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lidarverse_data.errors import InputError

DATA, FSDP, SEQUENCE = AXES = "data", "fsdp", "sequence"
_WEIGHT_AXES = FSDP, SEQUENCE


@dataclasses.dataclass(frozen=True)
class Layout:
    """How many devices lie along each axis."""

    data: int = 0  # 0 is as many as are left, and share the batch evenly
    fsdp: int = 1
    sequence: int = 1

    def __post_init__(self) -> None:
        if self.data < 0 or min(self.fsdp, self.sequence) < 1:
            raise InputError(f"The mesh is {self}; expected at least 1 on each axis, or 0 for data.")

    def sizes(self, batch: int, devices: int) -> tuple[int, int, int]:
        most = devices // (self.fsdp * self.sequence)
        data = self.data or max((n for n in range(1, most + 1) if batch % (n * self.fsdp) == 0), default=1)
        if data > most:
            raise InputError(
                f"A mesh of {data}x{self.fsdp}x{self.sequence} (data, fsdp, sequence) needs more than the {devices} "
                "devices that JAX has. Set a smaller mesh."
            )
        if batch % (data * self.fsdp):
            raise InputError(f"A batch of {batch} cannot be split {data * self.fsdp} ways. Change it, or the mesh.")
        return data, self.fsdp, self.sequence


def make_mesh(layout: Layout, batch: int, devices: Sequence[Any] | None = None) -> Mesh:
    """The later axes talk the most, and get the closest devices."""
    devices = devices or jax.devices()
    sizes = layout.sizes(batch, len(devices))
    if math.prod(sizes) == len(devices):
        return Mesh(mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True), AXES)
    if len({device.process_index for device in devices}) > 1:
        raise InputError(
            f"A batch of {batch} on a mesh of {sizes} uses {math.prod(sizes)} of the hosts' {len(devices)} devices; "
            "expected all. Change the batch or the mesh."
        )
    return Mesh(np.reshape(devices[: math.prod(sizes)], sizes), AXES)


def data_mesh(batch: int, devices: Sequence[Any] | None = None) -> Mesh:
    """As many of the devices as share the batch evenly."""
    return make_mesh(Layout(), batch, devices)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_example(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec((DATA, FSDP)))


def split_axis(shape: tuple[int, ...], ways: int) -> int | None:
    """Of a weight, or of anything shaped like one: the longer side of its matrices that divides evenly."""
    sides = [axis for axis in (-1, -2) if ways > 1 and len(shape) > 1 and shape[axis] % ways == 0]
    return max(sides, key=shape.__getitem__, default=None)


def _weight_specs(mesh: Mesh, tree: Any) -> Any:
    def spec(leaf: Any) -> PartitionSpec:
        axis = split_axis(leaf.shape, mesh.shape[FSDP] * mesh.shape[SEQUENCE])
        return PartitionSpec() if axis is None else PartitionSpec(*[None] * (leaf.ndim + axis), _WEIGHT_AXES)

    return jax.tree.map(spec, tree)


def by_weight(mesh: Mesh, tree: Any) -> Any:
    """A sharding for each array of some weights, or of a whole training state."""
    return jax.tree.map(functools.partial(NamedSharding, mesh), _weight_specs(mesh, tree))


def placed(shapes: Any, shardings: Any) -> Any:
    """Shapes that say where their arrays would lie. One sharding may stand for all."""
    each = jax.tree.broadcast(shardings, shapes)
    return jax.tree.map(lambda x, where: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), shapes, each)


def own_rows(mesh: Mesh, batch: int) -> list[int]:
    """The examples of a batch that this host's devices hold."""
    indices = by_example(mesh).addressable_devices_indices_map((batch,)).values()
    return sorted({row for index in indices if index for row in range(batch)[index[0]]})


def from_own_rows(mesh: Mesh, batch: int, examples: Sequence[Any]) -> Any:
    def join(*rows: np.ndarray) -> jax.Array:
        return jax.make_array_from_process_local_data(by_example(mesh), np.stack(rows), (batch, *np.shape(rows[0])))

    return jax.tree.map(join, *examples)


def to_host(mesh: Mesh, tree: Any) -> Any:
    """Whole NumPy arrays, on every host. All hosts must call it together."""
    return jax.device_get(jax.device_put(tree, replicated(mesh)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shard:
    """This device's part of a weight."""

    part: jax.Array
    axis: int = dataclasses.field(metadata={"static": True})


def whole(weight: jax.Array | Shard, dtype: Any) -> jax.Array:
    """A weight in the type that it is used in, which is also the type that it travels in."""
    if not isinstance(weight, Shard):
        return weight.astype(dtype)
    return jax.lax.all_gather(weight.part.astype(dtype), _WEIGHT_AXES, axis=weight.axis % weight.part.ndim, tiled=True)


def _for_use(weights: Any, specs: Any) -> Any:
    """The kernels of the DiT's blocks stay apart until they are used. All else is small, and is gathered now."""

    def one(path: Any, leaf: jax.Array, spec: PartitionSpec) -> Any:
        if not spec:
            return leaf
        shard, names = Shard(leaf, len(spec) - 1 - leaf.ndim), jax.tree_util.keystr(path, simple=True, separator="/")
        return shard if "blocks/" in names and names.endswith("/kernel") else whole(shard, leaf.dtype)

    return jax.tree.map_with_path(one, weights, specs)


def sequence_ways() -> int:
    return jax.sharding.get_abstract_mesh().shape.get(SEQUENCE, 1)


def own_tokens(x: jax.Array, axis: int) -> jax.Array:
    if (ways := sequence_ways()) == 1:
        return x
    if x.shape[axis] % ways:
        raise InputError(f"A frame's {x.shape[axis]} tokens cannot be split {ways} ways. Change mesh.sequence.")
    share = x.shape[axis] // ways
    return jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(SEQUENCE) * share, share, axis)


def all_tokens(x: jax.Array, axis: int) -> jax.Array:
    return x if sequence_ways() == 1 else jax.lax.all_gather(x, SEQUENCE, axis=axis, tiled=True)


def trade(x: jax.Array, *, split: int, join: int) -> jax.Array:
    """Give up all but a share of one axis, for the whole of the one that the sequence's devices had shared."""
    if (ways := sequence_ways()) == 1:
        return x
    if x.shape[split] % ways:
        raise InputError(f"The DiT's {x.shape[split]} heads cannot be split {ways} ways. Change mesh.sequence.")
    return jax.lax.all_to_all(x, SEQUENCE, split, join, tiled=True)


def _at_once(function: Callable[[Any], Any], examples: Any) -> Any:
    if len(jax.tree.leaves(examples)[0]) == 1:  # spares the gathers and scatters that batching makes of slices
        return jax.tree.map(lambda x: jnp.asarray(x)[None], function(jax.tree.map(lambda x: x[0], examples)))
    return jax.vmap(function)(examples)


def _in_turns(examples: Any, turns: int | None) -> Any:
    return jax.tree.map(lambda x: x.reshape(turns or len(x), -1, *x.shape[1:]), examples)


def map_examples(mesh: Mesh, function: Callable[..., Any], turns: int | None = None) -> Callable[..., Any]:
    """`function(weights, *example)` over a batch. Each device takes its own in so many turns; by default one by one."""

    def mapped(weights: Any, *examples: Any) -> Any:
        specs, split = _weight_specs(mesh, weights), by_example(mesh).spec

        def local(weights: Any, examples: Any) -> Any:
            ready = _for_use(weights, specs)
            turn = functools.partial(_at_once, lambda example: function(ready, *example))
            if turns == 1:
                return turn(examples)
            return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), jax.lax.map(turn, _in_turns(examples, turns)))

        run = jax.shard_map(local, mesh=mesh, in_specs=(specs, split), out_specs=split, check_vma=False)
        return run(weights, examples)

    return mapped


def mean_gradient(mesh: Mesh, loss: Callable[..., tuple[jax.Array, Any]], turns: int) -> Callable[..., Any]:
    """`((loss, logs), gradient)` for `loss(trained, frozen, *example)`, as means over a batch, taken in turns."""

    def mapped(trained: Any, frozen: Any, *examples: Any) -> Any:
        specs = _weight_specs(mesh, (trained, frozen))

        def local(weights: Any, examples: Any) -> Any:
            # The devices of a sequence each compute an example's loss, and each counts for its share of it.
            @functools.partial(jax.value_and_grad, has_aux=True)
            def share(trained: Any, examples: Any) -> Any:
                ready = _for_use((trained, weights[1]), specs)
                values = _at_once(lambda example: loss(*ready, *example), examples)
                return jax.tree.map(lambda x: x.mean() / (mesh.size * turns), values)

            def add(totals: Any, examples: Any) -> tuple[Any, None]:
                return jax.tree.map(jnp.add, totals, share(weights[0], examples)), None

            if turns == 1:
                values, gradient = share(weights[0], examples)
            else:
                groups = _in_turns(examples, turns)
                shapes = jax.eval_shape(share, weights[0], jax.tree.map(lambda x: x[0], groups))
                zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
                (values, gradient), _ = jax.lax.scan(add, zeros, groups)
            # Gathering a weight has already summed its gradient over the devices that share it.
            gradient = jax.tree.map(lambda x, spec: jax.lax.psum(x, DATA if spec else AXES), gradient, specs[0])
            return jax.lax.psum(values, AXES), gradient

        given, made = (specs, by_example(mesh).spec), (PartitionSpec(), specs[0])
        return jax.shard_map(local, mesh=mesh, in_specs=given, out_specs=made, check_vma=False)(
            (trained, frozen), examples
        )

    return mapped


def stack_examples(mesh: Mesh, examples: Sequence[Any]) -> Any:
    """Pytrees as one batch that is split over the devices. No device ever holds another's share of it."""
    share = len(examples) // mesh.size

    def stack(*leaves: jax.Array) -> jax.Array:
        own = [leaves[number * share : (number + 1) * share] for number in range(mesh.size)]
        shards = [jnp.stack(jax.device_put(part, device)) for part, device in zip(own, mesh.devices.flat, strict=True)]
        return jax.make_array_from_single_device_arrays((len(leaves), *leaves[0].shape), by_example(mesh), shards)

    return jax.tree.map(stack, *examples)


def example_of(batch: Any, index: int) -> Any:
    """A copy of one example of a split batch, free of its devices."""

    def pick(leaf: jax.Array) -> jax.Array:
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(pick(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf))
        shard = next(s for s in leaf.addressable_shards if index in range(len(leaf))[s.index[0]])
        return jnp.asarray(np.array(shard.data[index - (shard.index[0].start or 0)]))

    return jax.tree.map(pick, batch)
