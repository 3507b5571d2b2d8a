"""Which device code is being traced for, and stand-ins for accelerators that are not there."""

import contextlib
from typing import Any

import jax

_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  runtime_version: "13.0.0" dnn_version: "9.23.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  l2_cache_size: 52428800 memory_bandwidth: 3352320000000 device_memory_size: 84942979072
}
"""


def _default_device() -> Any:
    """`jax.default_device` and the mesh are in the key of `jit`'s caches, so code may ask while it is traced."""
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def platform() -> str:
    """`"cpu"`, `"gpu"` or `"tpu"`: that of the mesh in use, or else of the default device."""
    return (jax.sharding.get_abstract_mesh().abstract_device or _default_device()).platform


def compute_capability() -> float:
    """Of an NVIDIA GPU, as 9.0 for Hopper; 0 for anything else."""
    device = _default_device()
    is_nvidia = platform() == "gpu" and device.device_kind.startswith(("NVIDIA", "Tesla", "Quadro"))
    return float(device.compute_capability) if is_nvidia else 0.0


def can_run() -> bool:
    """False while code is compiled for a device that is not there."""
    return _default_device() in jax.local_devices()


def offline_tpu() -> contextlib.AbstractContextManager[Any]:
    """A context in which code is traced for a TPU. It can then be lowered for one, but not compiled."""
    chip = jax.sharding.AbstractDevice("TPU v5p", num_cores=2, platform="tpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip))


def offline_h100s(hosts: int = 1, per_host: int = 1) -> list[Any]:
    """Devices that can be compiled for, but not run on. They need `jax[cuda13]`, and no driver."""
    from jax.experimental import topologies

    return topologies.get_topology_desc(platform="cuda", target_config=_H100, topology=f"1x{hosts}x{per_host}").devices
