"""How the simulator's programs are compiled, and kept between processes."""

import ctypes
import functools
import os
import platform
from pathlib import Path

import jax

_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,  # where a CPU has such vectors, they project points a quarter faster
    "xla_gpu_enable_triton_gemm": False,  # cuBLAS takes float8, and its kernels need no compiling
}
_CACHE_BYTES = 2**31

jit = functools.partial(jax.jit, compiler_options=_OPTIONS)


def use_compilation_cache(folder: str | os.PathLike[str] | None = None) -> None:
    """Keep compiled programs on disk for later processes. Call it before anything is compiled.

    The default folder is JAX's own setting if there is one, else `lidarverse` in the user's cache folder. The programs
    that were used longest ago are dropped beyond 2 GiB.
    """
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "lidarverse"
    if folder or not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(folder or usual))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # The attention kernels are partitioned by callbacks, whose addresses would give each process keys of its own.
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)


def keep_freed_memory() -> None:
    """For a process that trains on a CPU. Call it before JAX starts its threads.

    XLA allocates a program's scratch space on each call. The GNU C library would map such large blocks afresh each
    time, and the page faults take up to a third of a step.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for setting, value in (trim_threshold, 2**31 - 1), (mmap_max, 0), (arena_max, 1):
            ctypes.CDLL(None).mallopt(setting, value)
