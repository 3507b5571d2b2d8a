"""Compiles the 2B student's block step for an H100 that is not there, and reads the program. Needs jax[cuda13].

JAX_PLATFORMS=cpu python experiments/compile_rollout.py > experiments/results/compile_rollout.json
"""

import json

import jax

from lidarverse_jax.bench import programs, workloads
from lidarverse_kernels import devices


def main() -> None:
    (h100,), rows = devices.offline_h100s(), {}
    for beams in 64, 128:
        for name, precision in ("bf16", "default"), ("fp8", "float8"):
            simulator = programs.shapes_only(workloads.student_config(f"{beams}x1024"), precision, h100)
            rows[f"rollout_{beams}_{name}"] = programs.describe_step(simulator, [h100])
    print(json.dumps({"compiled_for": h100.device_kind, "jax": jax.__version__, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
