"""A steady rollout in closed loop, with everything included: from a block's controls to its points on the host."""

import collections
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError
from lidarverse_data.trajectory import path_length_m
from lidarverse_jax import compiling
from lidarverse_jax.bench import measure, workloads
from lidarverse_jax.bench.dit_check import check_dit
from lidarverse_jax.memory.voxel_cache import chunks_in_reach, move_origin
from lidarverse_jax.models.visibility import BLOCK_FRAMES
from lidarverse_jax.simulation import step
from lidarverse_jax.simulation.course import Controls
from lidarverse_jax.simulation.samplers import ladder
from lidarverse_jax.simulation.simulator import Simulator, SimulatorState
from lidarverse_jax.simulation.streams import Streams
from lidarverse_jax.training.utilisation import matmul_flops_per_second
from lidarverse_jax.weights.package import Model

LEAD_FRAMES = 120  # scanned into the cache beforehand: more of the street than the sensor reaches
_STAGE_BLOCKS = 6
_PEER_BLOCKS = 5
_TYPE_NAMES = {"bfloat16": "bf16", "float32": "f32"}


def _controls(street: Drive, first: int, count: int = BLOCK_FRAMES) -> Controls:
    part = street[first : first + count]
    return Controls(part.path()[0], part.boxes, street.map, part.motion)


def _stage_ms(simulator: Simulator, state: SimulatorState, controls: list[Controls]) -> dict[str, float]:
    """Each stage compiled alone and waited for, and the host's work before and after them. The state is used up."""
    stages = {stage.__name__: compiling.jit(stage, static_argnums=0, donate_argnums=2) for stage in step.STAGES}
    (device, course), config, seconds = state, simulator.config, collections.defaultdict(list)

    for each in controls:
        start = time.perf_counter()
        course, block = next(simulator.scheduler.blocks(course, each))
        placed, made = jax.block_until_ready(jax.device_put(block)), None
        planning_s = time.perf_counter() - start
        for name, stage in stages.items():
            (device, made), took_s = measure.timed(stage, config, simulator.weights, device, placed, made)
            seconds[name].append(took_s)
        start = time.perf_counter()
        course.scans(config, block, np.asarray(made))
        seconds["host"].append(planning_s + time.perf_counter() - start)
    return {name: 1000 * float(np.median(each[1:])) for name, each in seconds.items()}


def _peer_row(simulator: Simulator) -> measure.Figures:
    from lidarverse_jax.bench.torch_dit import Past, TorchDiT

    config, (rows, columns, channels) = simulator.config, simulator.config.latent_shape
    assert config.dit is not None
    peer, seconds = TorchDiT(config.dit, simulator.model.networks["dit"]["params"]), []
    inputs = peer.tensor(np.random.default_rng(0).standard_normal((BLOCK_FRAMES, rows, columns, 3 * channels + 3)))
    sigmas, kept = ladder(config.sampler).tolist(), config.sampler.frames
    past: Past = []
    for first in range(0, kept + BLOCK_FRAMES * (1 + _PEER_BLOCKS), BLOCK_FRAMES):
        past, took_s = measure.timed(peer.block, inputs, sigmas, config.sensor_id, first, past, kept)
        seconds.append(took_s)
    return measure.block_figures(seconds[-_PEER_BLOCKS:], BLOCK_FRAMES)


def bench_rollout(model: Model, *, blocks: int, streams: int = 1, stages: bool = True) -> measure.Rows:
    """One row for the rollout and, with `stages` and PyTorch, one for the peer's DiT calls alone."""
    if not (1 <= blocks <= 10_000 and 1 <= streams <= 4096):
        raise InputError(
            f"Got {blocks} blocks of {streams} streams; expected 1 to 10,000 blocks and 1 to 4096 streams."
        )
    simulator = Simulator(model)
    config, dit = simulator.config, simulator.config.dit
    assert dit is not None
    filling = -(-config.sampler.frames // BLOCK_FRAMES) + 1
    dit_error = check_dit(config, model.networks, peer=False)

    street = workloads.street(config.sensor, LEAD_FRAMES + 1 + BLOCK_FRAMES * (filling + blocks + _STAGE_BLOCKS))
    controls = [_controls(street, first) for first in range(LEAD_FRAMES + 1, len(street), BLOCK_FRAMES)]
    # Random weights add no street to the cache, so they are given all of it beforehand.
    state = simulator.reset(0, sources=street if model.name == workloads.STUDENT else street[:LEAD_FRAMES])
    batch = Streams(simulator, [state] * streams) if streams > 1 else None

    def advance(given: Controls) -> Any:
        nonlocal state
        if batch:
            return batch.step([given] * streams)[0]
        state, drive = simulator.step(state, given, donate=True)
        return drive

    _, compile_s = measure.timed(advance, _controls(street, LEAD_FRAMES, 1))
    seconds = _times(advance, controls[: filling + blocks])[filling:]
    peak_gb, state = measure.peak_gb(), batch[0] if batch else state
    voxels, (_, ahead) = (
        state.device.world.voxels,
        next(simulator.scheduler.blocks(state.course, controls[filling + blocks])),
    )
    in_reach = chunks_in_reach(move_origin(voxels, ahead.origin_m), config.cache, ahead.sweeps.world_from_start)
    row: measure.Figures = measure.block_figures(seconds, BLOCK_FRAMES * streams) | {
        "scans": f"{config.sensor.rows}x{config.sensor.columns}",
        "model": model.name,
        "streams": streams,
        "path_m": path_length_m(street.path()[0][LEAD_FRAMES : LEAD_FRAMES + BLOCK_FRAMES * (filling + blocks)]),
        "voxels_in_reach": int((voxels.store.filled * in_reach).sum()),
        "peak_gb": peak_gb,
        "compile_s": compile_s,
        "dit_error": dit_error,
    }
    rate, used = matmul_flops_per_second(dit.dtype), batch.device_count if batch else 1
    flops_per_second = workloads.dit_flops_per_block(config) * row["fps"] / BLOCK_FRAMES
    row |= {"matmul_tflops": rate / 1e12, "matmul_share": flops_per_second / (rate * used)}

    rows = {f"rollout_{config.sensor.rows}_{'fp8' if dit.float8 else _TYPE_NAMES[dit.dtype]}": row}
    if stages:
        row |= {f"{name}_ms": ms for name, ms in _stage_ms(simulator, state, controls[filling + blocks :]).items()}
    if stages and measure.has_torch():  # last, so that PyTorch adds nothing to the peak of memory
        check_dit(config, model.networks, peer=True)
        rows[f"torch_dit_{config.sensor.rows}_{_TYPE_NAMES[dit.dtype]}"] = theirs = _peer_row(simulator)
        row["dit_speedup"] = theirs["block_ms_median"] / (row["denoise_ms"] + row["commit_ms"])
    return rows


def _times(advance: Callable[[Controls], Drive], controls: list[Controls]) -> list[float]:
    seconds = []
    for given in controls:
        drive, took_s = measure.timed(advance, given)
        made = [len(scan) > 0 and np.isfinite(scan.points_m).all() for scan in drive.scans()]
        measure.require(all(made), f"Frames {drive.frames} hold an empty scan, or a point that is not finite.")
        seconds.append(took_s)
    return seconds
