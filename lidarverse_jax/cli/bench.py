"""The benchmarks. Each checks its result, then times it beside its peers."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from lidarverse_jax.cli import options, output

app = typer.Typer(help="Check a part, then time it beside its peers.", no_args_is_help=True, rich_markup_mode=None)


def _show(rows: dict[str, dict[str, Any]], as_json: bool) -> None:
    from lidarverse_jax.bench.measure import device_name

    output.results(device_name(), rows, as_json)


@app.command()
def rollout(
    model: Annotated[
        str | None,
        Option(help="A causal model, or random-2b: the released size. By default that, and mini on a CPU."),
    ] = None,
    scans: Annotated[str | None, Option(metavar="ROWSxCOLUMNS", help="The size, if not the model's own.")] = None,
    blocks: Annotated[int, Option(help="How many blocks of four frames are timed.")] = 50,
    streams: Annotated[int, Option(help="How many runs step together, over all devices.")] = 1,
    steps: options.Steps = None,
    kv_frames: options.KvFrames = None,
    precision: options.Precision = None,
    stages: Annotated[bool, Option(help="Also time each stage alone, and PyTorch's DiT if it is installed.")] = True,
    as_json: options.Json = False,
) -> None:
    """Time a steady rollout along a procedural street, from controls to points on the host."""
    import jax

    from lidarverse_jax.bench import workloads
    from lidarverse_jax.bench.rollout import bench_rollout

    chosen = workloads.model_for(model or ("mini" if jax.default_backend() == "cpu" else workloads.STUDENT), scans)
    chosen = chosen.with_options(steps=steps, kv_frames=kv_frames, precision=precision)
    with output.waiting("bench rollout"):
        rows = bench_rollout(chosen, blocks=blocks, streams=streams, stages=stages)
    _show(rows, as_json)


@app.command()
def cache(
    path: Annotated[Path | None, Argument(metavar="[DRIVE]", help="By default a procedural street at 64x1024.")] = None,
    frames: Annotated[int, Option(min=8, max=2000, help="At most this many of its first frames.")] = 108,
    capacity: Annotated[int, Option(min=1, max=2**27, help="Of the cache, in voxels.")] = 2**23,
    drive: options.DriveName = None,
    as_json: options.Json = False,
) -> None:
    """Time the voxel cache, with four renders and an update for each block, beside sort-based NumPy."""
    from lidarverse_data.readers import read_drive
    from lidarverse_jax.bench import workloads
    from lidarverse_jax.bench.cache import bench_cache

    with output.waiting("bench cache"):
        log = read_drive(path, drive)[:frames] if path else workloads.street("kitti_hdl64e", frames)
        rows = bench_cache(log, capacity)
    _show(rows, as_json)


@app.command()
def attention(
    beams: Annotated[list[int] | None, Option(help="The tokenizer's shapes for these scans; 32, 64 and 128.")] = None,
    shape: Annotated[list[str] | None, Option(metavar="BxROWSxCOLUMNSxHEADSxDIM", help="Other shapes instead.")] = None,
    frames: Annotated[int | None, Option(min=1, help="For the tokenizer's shapes: 32, or 8 on a CPU.")] = None,
    window: Annotated[str, Option(metavar="ROWSxCOLUMNS")] = "5x35",
    dtype: Annotated[
        Literal["bfloat16", "float16", "float32"] | None, Option(help="bfloat16, or float32 on a CPU.")
    ] = None,
    implementation: Annotated[
        Literal["xla", "mosaic_gpu"] | None, Option(help="By default the best that fits.")
    ] = None,
    peers: Annotated[bool, Option(help="Also time NATTEN, FlexAttention, dense attention and a gather.")] = True,
    sweep: Annotated[bool, Option(help="Also time other sizes of tile.")] = True,
    as_json: options.Json = False,
) -> None:
    """Time circular neighbourhood attention, forward and forward + backward."""
    from lidarverse_jax.bench.attention import bench_attention, layers_of
    from lidarverse_jax.bench.workloads import numbers

    layers = layers_of(beams or ([] if shape else [32, 64, 128]), frames)
    layers |= {numbers(given, "8x32x512x4x32"): 1 for given in shape or ()}
    with output.waiting("bench attention"):
        rows = bench_attention(layers, numbers(window, "5x35"), dtype, implementation, peers=peers, sweep=sweep)
    _show(rows, as_json)


@app.command()
def train(
    model: Annotated[str | None, Option(help="A model, or random-2b. By default that, and mini on a CPU.")] = None,
    scans: Annotated[
        str | None, Option(metavar="ROWSxCOLUMNS", help="64x1024 for random-2b, else the model's.")
    ] = None,
    frames: Annotated[int, Option(min=1, max=256, help="In a clip.")] = 21,
    steps: Annotated[int, Option(min=2, max=10_000, help="How many are timed.")] = 10,
    saved: Annotated[
        Literal["everything", "products", "attention", "nothing"], Option(help="What the backward pass does not redo.")
    ] = "products",
    as_json: options.Json = False,
) -> None:
    """Time the teacher's training step, with one clip for each device, AdamW and the moving average."""
    import jax

    from lidarverse_jax.bench import workloads
    from lidarverse_jax.bench.train import bench_train

    name = model or ("mini" if jax.default_backend() == "cpu" else workloads.STUDENT)
    config = (
        workloads.student_config(scans or "64x1024")
        if name == workloads.STUDENT
        else workloads.model_for(name, scans).config
    )
    assert config is not None
    with output.waiting("bench train"):
        rows = bench_train(config, frames=frames, steps=steps, saved=saved)
    _show(rows, as_json)
