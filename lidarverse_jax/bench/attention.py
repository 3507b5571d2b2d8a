"""Circular neighbourhood attention beside its peers. Whatever is timed has first given the right answer."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from lidarverse_data.errors import InputError
from lidarverse_jax.bench import measure
from lidarverse_jax.models.tokenizer import TokenizerConfig
from lidarverse_jax.training.utilisation import matmul_flops_per_second
from lidarverse_kernels import Implementation, devices, neighborhood_attention
from lidarverse_kernels.selection import best, implementation_of, output_and_gradients, relative_error

Shape = tuple[int, ...]
Window = tuple[int, int]
# A call to time, what waits for its result, and what turns that into the first frame's output and any gradients.
Contender = tuple[Callable[[], Any], Callable[[Any], Any], Callable[[Any], Sequence[Any]]]

_MAX_ELEMENTS = 2**31
_TOLERANCES = {"float32": 0.005, "float16": 0.005, "bfloat16": 0.02}  # a GPU's float32 products have 10 bits
# For each element of q: the arrays that must be read or written, and the matrix products that must be made.
_ARRAYS, _PRODUCTS = {"forward": 4, "train": 12}, {"forward": 2, "train": 6}


def layers_of(beams: Sequence[int], frames: int | None) -> dict[Shape, int]:
    """The shapes of the released encoder's windowed layers at 1024 columns, and how many layers have each."""
    config, frames = TokenizerConfig(), frames or (8 if jax.default_backend() == "cpu" else 32)
    if any(count % config.compression or count < 24 for count in beams):
        raise InputError(f"Got {list(beams)} beams; expected each to be a multiple of 8, from 24 up.")
    layers: dict[Shape, int] = {}
    for count in beams:
        for stage, heads in enumerate(config.heads[:-1]):
            factor = config.patch * 2**stage
            shape = frames, count // factor, 1024 // factor, heads, config.width * 2**stage // heads
            layers[shape] = config.spatial_depths[stage]
    return layers


def _gather(q: jax.Array, k: jax.Array, v: jax.Array, window: Window) -> jax.Array:
    """The reference, which gathers every query's keys, taken one frame and head at a time so that it fits."""
    attend = jax.checkpoint(lambda x: neighborhood_attention(*x, window=window, implementation="reference"))
    apart = tuple(jax.lax.collapse(jnp.moveaxis(x, 3, 1), 0, 2)[:, None, :, :, None] for x in (q, k, v))
    return jnp.moveaxis(jax.lax.map(attend, apart).reshape(len(q), -1, *q.shape[1:3], q.shape[4]), 1, 3)


def _in_jax(attend: Callable[..., jax.Array], arrays: Sequence[jax.Array], mode: str) -> Contender:
    run = jax.jit(functools.partial(output_and_gradients, attend) if mode == "train" else lambda *x: (attend(*x[:3]),))
    return functools.partial(run, *arrays), jax.block_until_ready, lambda results: [x[:1] for x in results]


def _peers(arrays: list[jax.Array], window: Window, mode: str) -> Iterator[tuple[str, Callable[[], Contender]]]:
    yield "gather", lambda: _in_jax(lambda q, k, v: _gather(q, k, v, window), arrays, mode)
    if measure.has_torch():
        from lidarverse_jax.bench import torch_attention

        def in_torch(name: str) -> Contender:
            peer = torch_attention.PEERS[name](arrays[0].shape, window)
            return torch_attention.contender(peer, arrays, mode == "train")

        yield from ((name, functools.partial(in_torch, name)) for name in torch_attention.PEERS)


def _expected(arrays: list[jax.Array], window: Window) -> Sequence[jax.Array]:
    """For the first frame, from `xla` in float32, once that has matched the reference on a corner of it."""

    def exact(name: Implementation, *part: slice) -> Any:
        attend = functools.partial(neighborhood_attention, window=window, implementation=name)
        with jax.default_matmul_precision("highest"):
            return _in_jax(attend, [x[part].astype(jnp.float32) for x in arrays], "train")[0]()

    corner = slice(1), slice(window[0] + 3), slice(64), slice(1)
    error = relative_error(exact("xla", *corner), exact("reference", *corner))
    measure.require(error < 1e-4, f"xla is {error:.2%} from the reference.")
    return exact("xla", slice(1))


def _checked_ms(contender: Contender, expected: Sequence[jax.Array], dtype: str) -> float:
    call, wait, first_frame = contender
    found = first_frame(call())
    error = relative_error(found, expected[: len(found)])
    measure.require(error <= _TOLERANCES[dtype], f"wrong by {error:.1%}")
    return 1000 * measure.seconds_per_call(call, wait)


def _ms_or_reason(make: Callable[[], Contender], expected: Sequence[jax.Array], dtype: str) -> float | str:
    """Another library may lack a device, a head size or a backward pass, and says so in its own way."""
    try:
        return _checked_ms(make(), expected, dtype)
    except Exception as error:
        return str(error).partition("\n")[0][:80] or type(error).__name__


def _sweep(name: Implementation, arrays: list[jax.Array], window: Window, mode: str, expected: Any) -> measure.Figures:
    module, figures = implementation_of(name), {}
    for tiling in module.TILINGS:
        attend = functools.partial(module.attend, window=window, scale=arrays[0].shape[4] ** -0.5, tiling=tiling)
        make = functools.partial(_in_jax, attend, arrays, mode)
        figures[f"tiling_{'_'.join(map(str, tiling))}_ms"] = _ms_or_reason(make, expected, arrays[0].dtype.name)
    return figures


def _summary(rows: Sequence[tuple[int, measure.Figures]]) -> measure.Figures:
    """Over all the layers, against whichever peer is the fastest on each."""

    def total(figure: str) -> float:
        return sum(count * row[figure] for count, row in rows)

    summary = {"ms": total("ms"), "roofline_share": total("roofline_ms") / total("ms"), "peer": None, "speedup": None}
    if all("peer" in row for _, row in rows):
        names = collections.Counter(row["peer"] for _, row in rows).most_common()
        summary |= {"peer": ", ".join(name for name, _ in names), "peer_ms": total("peer_ms")}  # type: ignore[dict-item]
        summary["speedup"] = total("peer_ms") / total("ms")
    return summary


def _require_runnable(shape: Shape, dtype: str, window: Window, implementation: Implementation | None) -> None:
    if math.prod(shape) > _MAX_ELEMENTS:
        raise InputError(f"Shape {shape} has {math.prod(shape):,} elements; expected at most {_MAX_ELEMENTS:,}.")
    if implementation == "mosaic_gpu" and devices.compute_capability() != 9:
        raise InputError(f"mosaic_gpu runs on Hopper GPUs, and this is {measure.device_name()}. Use xla.")
    try:
        attend = functools.partial(neighborhood_attention, window=window, implementation=implementation)
        jax.eval_shape(attend, *[jax.ShapeDtypeStruct(shape, dtype)] * 3)
    except ValueError as error:
        raise InputError(f"For shape {shape}: {error}") from error


def bench_attention(
    layers: Mapping[Shape, int],
    window: Window,
    dtype: str | None,
    implementation: Implementation | None,
    *,
    peers: bool,
    sweep: bool,
) -> measure.Rows:
    """Rows for each shape, and their sums over `layers`, which counts the layers of each shape.

    A sweep without peers gives only its own rows.
    """
    dtype = dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")
    for shape in layers:
        _require_runnable(shape, dtype, window, implementation)
    flops_per_second, bytes_per_second = matmul_flops_per_second(dtype), measure.bytes_per_second()
    rows, swept, counted = {}, {}, collections.defaultdict(list)
    for shape, count in layers.items():
        arrays = [jax.random.normal(key, shape, dtype) for key in jax.random.split(jax.random.key(0), 4)]
        name, expected = implementation or best(shape, arrays[0].dtype, window), _expected(arrays, window)
        attend = functools.partial(neighborhood_attention, window=window, implementation=name)
        for mode in "forward", "train":
            label, ms = (
                f"{mode}_{'x'.join(map(str, shape))}",
                _checked_ms(_in_jax(attend, arrays, mode), expected, dtype),
            )
            moving_s = _ARRAYS[mode] * arrays[0].nbytes / bytes_per_second
            roofline_ms = 1000 * max(moving_s, 2 * _PRODUCTS[mode] * math.prod((*shape, *window)) / flops_per_second)
            row: measure.Figures = {"implementation": name, "ms": ms, "roofline_ms": roofline_ms}
            others = {
                peer: _ms_or_reason(make, expected, dtype) for peer, make in _peers(arrays, window, mode) if peers
            }
            if ran := {peer: peer_ms for peer, peer_ms in others.items() if isinstance(peer_ms, float)}:
                fastest = min(ran, key=ran.__getitem__)
                row |= {"peer": fastest, "peer_ms": ran[fastest], "speedup": ran[fastest] / ms}
            rows[label] = row | {f"{peer}_ms": result for peer, result in others.items()}
            counted[mode].append((count, row))
            if sweep:
                swept[f"sweep_{label}"] = _sweep(name, arrays, window, mode, expected)
    if sweep and not peers:
        return swept
    return rows | swept | {f"attention_{mode}": _summary(own) for mode, own in counted.items()}
