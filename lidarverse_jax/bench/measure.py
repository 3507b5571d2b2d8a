"""Clocks, memory and the device's own speed."""

import os
import resource
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

Result = TypeVar("Result")
Figures = dict[str, Any]
Rows = dict[str, Figures]


class WrongResult(AssertionError):
    """A benchmark's check failed, so its time would mean nothing."""


def require(holds: bool, complaint: str) -> None:
    if not holds:
        raise WrongResult(complaint)


def timed(work: Callable[..., Result], *arguments: Any) -> tuple[Result, float]:
    """The result, once the device has finished it, and the seconds that took."""
    start = time.perf_counter()
    result = jax.block_until_ready(work(*arguments))
    return result, time.perf_counter() - start


def median_seconds(work: Callable[..., Any], *arguments: Any, repeats: int = 5) -> float:
    """After one call that is not timed."""
    return float(np.median([timed(work, *arguments)[1] for _ in range(repeats + 1)][1:]))


def block_figures(seconds: Sequence[float], frames_per_block: int) -> Figures:
    median, worst = 1000 * np.percentile(seconds, [50, 99])
    fps = frames_per_block * len(seconds) / sum(seconds)
    return {"fps": fps, "block_ms_median": float(median), "block_ms_p99": float(worst)}


def peak_gb() -> float:
    """The most memory that this process has held on its accelerator or, without one, on the host."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["peak_bytes_in_use"] / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def matmul_flops_per_second(dtype: Any) -> float:
    """What the device sustains on large square products of random numbers."""
    side, chain = (1024, 4) if jax.default_backend() == "cpu" else (8192, 16)
    matrix = (jax.random.normal(jax.random.key(0), (side, side)) * side**-0.5).astype(dtype)
    power = jax.jit(lambda m: jax.lax.fori_loop(0, chain, lambda _, x: x @ m, m, unroll=True))
    return chain * 2 * side**3 / median_seconds(power, matrix)


def device_name() -> str:
    device = jax.local_devices()[0]
    return f"CPU, {os.cpu_count()} cores" if device.platform == "cpu" else device.device_kind
