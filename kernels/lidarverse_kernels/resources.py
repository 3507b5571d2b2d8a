"""What the Hopper kernels use of a multiprocessor, from compiling them for an H100. It needs jax[cuda13], and no GPU.

JAX_PLATFORMS=cpu python -m lidarverse_kernels.resources
"""

import functools
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from lidarverse_kernels import devices, neighborhood_attention
from lidarverse_kernels.selection import output_and_gradients

SHAPES = (8, 32, 512, 4, 32), (8, 16, 256, 16, 16), (8, 16, 600, 2, 64)


def resources(shape: tuple[int, ...], dtype: Any = jnp.bfloat16, window: tuple[int, int] = (5, 35)) -> dict[str, Any]:
    """For each of the three kernels; and the memory that a forward and a backward pass need, in arrays like q."""
    h100s = devices.offline_h100s()
    x = jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(jax.sharding.Mesh(h100s, "x"), jax.P()))
    attend = functools.partial(neighborhood_attention, window=window, implementation="mosaic_gpu")
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder):
        with jax.default_device(h100s[0]):
            compiled = jax.jit(functools.partial(output_and_gradients, attend)).lower(x, x, x, x).compile()
        kernels = {}
        for report in sorted(Path(folder).glob("*.ptxas")):
            text = report.read_text() + report.with_suffix(".resources.txt").read_text()
            kernels[report.stem.rpartition("_")[0]] = {
                "target": re.findall(r"sm_\w+", text)[0],
                "registers": int(re.findall(r"Used (\d+) registers", text)[0]),
                "spilled_bytes": int(re.findall(r"(\d+) bytes spill stores", text)[0]),
                "shared_bytes": int(re.findall(r"smem_scratch_bytes=(\d+)", text)[0]),
                "atomics": len(re.findall(r"\b(?:atom|red)\.", report.with_suffix(".ptx").read_text())),
                "serialised_wgmma": "serialized" in text,
            }
    memory: Any = compiled.memory_analysis()
    return {"kernels": kernels, "temporary_arrays": round(memory.temp_size_in_bytes / (x.size * x.dtype.itemsize), 2)}


if __name__ == "__main__":
    rows = {"x".join(map(str, shape)): resources(shape) for shape in SHAPES}
    print(json.dumps({"jax": jax.__version__, "rows": rows}, indent=1))
    spilled = any(kernel["spilled_bytes"] for row in rows.values() for kernel in row["kernels"].values())
    sys.exit("A kernel spills registers." if spilled else 0)
