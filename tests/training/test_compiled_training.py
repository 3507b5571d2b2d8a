"""The 2B training steps, compiled for H100s and lowered for a TPU, with neither present."""

import jax
import pytest

from helpers import needs_compiler
from lidarverse_jax.sharding import AXES
from lidarverse_jax.training.dry_run import dry_run, step_arguments
from lidarverse_jax.training.plans import plans_of
from lidarverse_jax.training.recipes import load_recipe

pytestmark = pytest.mark.usefixtures("fully_optimised")


@needs_compiler
@pytest.mark.slow
def test_the_teacher_fits_one_h100():
    recipe = load_recipe("paper", ["order=teacher", "batch=1"])
    row = dry_run(recipe, 1, compile_step=True, compile_examples=False)["teacher"]
    assert row["weights_gb"] + row["optimizer_gb"] + row["gradient_gb"] < row["step_gb"] < 80
    assert (row["cudnn_attentions"], row["host_callbacks"]) == (2, 0)  # forward and backward, in the scan over blocks


@pytest.mark.parametrize(
    "stage", ["teacher", *(pytest.param(name, marks=pytest.mark.slow) for name in ("tokenizer", "causal", "student"))]
)
def test_a_step_lowers_for_a_tpu_pod(stage):
    (plan,) = plans_of(recipe := load_recipe("paper", [f"order={stage}", "batch=64"]))
    chip = jax.sharding.AbstractDevice("TPU v5p", num_cores=2, platform="tpu")
    pod = jax.sharding.AbstractMesh((8, 8, 1), AXES, (jax.sharding.AxisType.Auto,) * 3, abstract_device=chip)
    learner = plan.learner(recipe.mesh, jax.devices()[:1])._replace(mesh=pod, accumulate=1)
    with jax.sharding.use_abstract_mesh(pod):
        state, batch, key = step_arguments(plan, learner)
        text = learner.jitted_step(state).trace(state, batch, key).lower(lowering_platforms=("tpu",)).as_text()
    assert "all_gather" in text
    assert "callback" not in text
    assert ("splash" in text) == (stage != "tokenizer")  # whose heads are too small for it
