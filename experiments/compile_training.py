"""Compiles the 2B training steps for H100s that are not there. Needs jax[cuda13], and about 20 minutes.

JAX_PLATFORMS=cpu python experiments/compile_training.py > experiments/results/compile_training.json
"""

import json
import sys

import jax

from lidarverse_jax.training.dry_run import dry_run
from lidarverse_jax.training.recipes import load_recipe

HALF_MOMENTS = "optimizer.moment_dtype=bfloat16", "objective.settings.fake_optimizer.moment_dtype=bfloat16"
CASES = [("tokenizer", 1), *((stage, count) for stage in ("teacher", "causal", "student") for count in (1, 8, 64))]


def main() -> None:
    rows = {}
    for stage, count in CASES:  # one clip for each GPU, with the weights sharded within a host
        settings = [f"order={stage}", f"batch={count}", f"mesh.fsdp={min(count, 8)}"]
        settings += HALF_MOMENTS * ((stage, count) == ("student", 1))  # as the recipe self_forcing_one_gpu has them
        found = dry_run(load_recipe("paper", settings), count, compile_step=True, compile_examples=count == 8)
        rows[f"{stage}_{count}"] = found[stage]
        print(stage, count, found[stage], file=sys.stderr)
        jax.clear_caches()
    print(json.dumps({"compiled_for": "NVIDIA H100 80GB HBM3", "jax": jax.__version__, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
