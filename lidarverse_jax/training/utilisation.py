"""How fast devices could multiply, which is what a step's FLOPs are set against."""

import functools
import time
from typing import Any

import jax
import numpy as np

# The makers' dense bfloat16 rates, by how `device_kind` starts. A longer name comes before a shorter.
_PEAK_TFLOPS = {
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H200 NVL": 835,
    "NVIDIA H100": 989,
    "NVIDIA H200": 989,
    "NVIDIA A100": 312,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6 lite": 918,
}


@functools.cache
def matmul_flops_per_second(dtype: Any) -> float:
    """What one device sustains on large square products of random numbers."""
    side, chain = (1024, 4) if jax.default_backend() == "cpu" else (8192, 16)
    matrix = (np.random.default_rng(0).standard_normal((side, side), np.float32) * side**-0.5).astype(
        jax.numpy.dtype(dtype)
    )
    power, seconds = jax.jit(lambda m: jax.lax.fori_loop(0, chain, lambda _, x: x @ m, m, unroll=True)), []
    placed = jax.device_put(matrix, jax.local_devices()[0])
    for _ in range(6):
        start = time.perf_counter()
        power(placed).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return chain * 2 * side**3 / float(np.median(seconds[1:]))


def peak_flops_per_second(devices: list[Any]) -> float:
    """The published rate or, for a device that has none here, its measured one."""
    if devices[0].platform == "cpu":  # a host's CPU devices share its cores
        return matmul_flops_per_second("float32") * len({device.process_index for device in devices})
    known = (tflops * 1e12 for name, tflops in _PEAK_TFLOPS.items() if devices[0].device_kind.startswith(name))
    return (next(known, None) or matmul_flops_per_second("bfloat16")) * len(devices)
