"""Which implementation of neighbourhood attention fits, and whether a device may be trusted with it."""

import concurrent.futures
import functools
import importlib
import os
import warnings
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from lidarverse_kernels import devices

Implementation = Literal["reference", "xla", "mosaic_gpu"]

_TRIAL_GRID = 2, 14, 104  # top, middle and bottom bands; blocks at the seam, away from it, and over the edge
_TRIAL_TOLERANCE = 0.02


def implementation_of(name: Implementation) -> Any:
    return importlib.import_module(f"lidarverse_kernels.{name}")  # Pallas is slow to import


def hopper_lacks(shape: tuple[int, ...], dtype: Any, window: tuple[int, int]) -> list[str]:
    """What `mosaic_gpu` needs and is not given."""
    batch, rows, columns, _, dim = shape
    needs = {
        "bfloat16 or float16": dtype in (jnp.bfloat16, jnp.float16),
        "a head size of 16, 32 or 64": dim in (16, 32, 64),
        "columns in multiples of 8": columns % 8 == 0,
        "a window of at most 49 columns": window[1] <= 49,  # a wider one's scores would not stay in registers
        "at most 131,070 rows in the batch": batch * -(-rows // 2) < 2**16,  # CUDA's limit on the grid
    }
    return [need for need, met in needs.items() if not met]


def output_and_gradients(attend: Callable[..., jax.Array], *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """For q, k, v and a cotangent."""
    out, pull_back = jax.vjp(attend, *arrays[:3])
    return out, *pull_back(arrays[3])


def relative_error(found: Any, expected: Any) -> float:
    """The worst among some arrays, each by its norm. It is NaN if any value is."""
    pairs = [(np.asarray(a, np.float32), np.asarray(b, np.float32)) for a, b in zip(found, expected, strict=True)]
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


@functools.cache
def passes_trial(dtype: Any, dim: int, window: tuple[int, int]) -> bool:
    """Whether `mosaic_gpu` gives the values and gradients of `xla` here, on a small input. If not, it warns."""
    frames, rows, columns = _TRIAL_GRID

    def error() -> float:
        arrays = (
            np.random.default_rng(0).standard_normal((4, frames, max(rows, window[0]), columns, 2, dim)).astype(dtype)
        )

        def run(name: Implementation, arrays: np.ndarray) -> Any:
            attend = functools.partial(implementation_of(name).attend, window=window, scale=dim**-0.5)
            return jax.jit(functools.partial(output_and_gradients, attend))(*arrays)

        return relative_error(run("mosaic_gpu", arrays), run("xla", arrays.astype(np.float32)))

    try:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:  # the caller is tracing, and a new thread is not
            if (found := pool.submit(error).result()) <= _TRIAL_TOLERANCE:
                return True
        fault = f"differs from xla by {found:.1%}"
    except Exception as failure:
        fault = f"failed ({type(failure).__name__}: {str(failure)[:200]})"
    warnings.warn(f"The Hopper attention kernel {fault}, so xla is used. Please report this.", stacklevel=2)
    return False


def best(shape: tuple[int, ...], dtype: Any, window: tuple[int, int]) -> Implementation:
    """`mosaic_gpu` on Hopper where it fits, and `xla` for everything else."""
    if devices.compute_capability() != 9 or hopper_lacks(shape, dtype, window):
        return "xla"
    if os.environ.get("LIDARVERSE_KERNELS") == "xla":
        return "xla"
    # Mosaic GPU is experimental and changes with each JAX, so each process tries the kernel before relying on it.
    return "mosaic_gpu" if not devices.can_run() or passes_trial(dtype, shape[4], window) else "xla"
