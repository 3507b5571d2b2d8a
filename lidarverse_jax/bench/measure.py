"""Clocks, memory and the device's own speed."""

import collections
import math
import os
import resource
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Figures = dict[str, Any]
Rows = dict[str, Figures]


class WrongResult(AssertionError):
    """A benchmark's check failed, so its time would mean nothing."""


def require(holds: bool, complaint: str) -> None:
    if not holds:
        raise WrongResult(complaint)


def timed[Result](work: Callable[..., Result], *arguments: Any) -> tuple[Result, float]:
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


def device_name() -> str:
    device = jax.local_devices()[0]
    return f"CPU, {os.cpu_count()} cores" if device.platform == "cpu" else device.device_kind


def bytes_per_second() -> float:
    """What the device sustains when it reads and writes an array far larger than its caches."""
    array = jnp.ones(2**25 if jax.default_backend() == "cpu" else 2**28)
    add, seconds = jax.jit(lambda x: x + 1, donate_argnums=0), []
    for _ in range(6):
        array, took_s = timed(add, array)
        seconds.append(took_s)
    return 2 * array.nbytes / min(seconds)


def seconds_per_call(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """For a compiled call, queued often enough that launching it is hidden. `wait` takes the last call's result."""

    def batch(calls: int) -> float:
        start = time.perf_counter()
        wait(collections.deque((call() for _ in range(calls)), maxlen=1)[0])
        return (time.perf_counter() - start) / calls

    once_s = batch(1)
    return min(once_s, *(batch(min(math.ceil(0.05 / once_s), 200)) for _ in range(1 if once_s > 1 else 4)))


def has_torch() -> bool:
    """Whether a PyTorch is installed that runs on the device that JAX does."""
    try:
        import torch
    except ImportError:
        return False
    return jax.default_backend() == "cpu" or (jax.default_backend() == "gpu" and torch.cuda.is_available())
