"""What a recipe's stages would take on a mesh, with no accelerator present."""

import collections
import math
import re
from typing import Any

import jax

from lidarverse_data.errors import InputError
from lidarverse_jax import sharding
from lidarverse_jax.training.plans import Plan, plans_of
from lidarverse_jax.training.recipes import Recipe
from lidarverse_jax.training.step import Learner
from lidarverse_jax.weights.package import parameter_count
from lidarverse_kernels import devices as offline

_GPUS_PER_HOST = 8
MAX_DEVICES = 4096


def step_arguments(plan: Plan, learner: Learner) -> tuple[Any, Any, Any]:
    """The shapes of the state, a batch and the key, with their shardings."""
    state = plan.state_shapes(learner)
    key = sharding.placed(jax.eval_shape(lambda: jax.random.key(0)), sharding.replicated(learner.mesh))
    batch = jax.eval_shape(plan.maker(learner), plan.read_by_examples(state.networks), None, key, 0)
    return state, sharding.placed(batch, sharding.by_example(learner.mesh)), key


def _gb(tree: Any, ways: int) -> float:
    leaves = jax.tree.leaves(tree)
    return sum(x.size * x.dtype.itemsize / (ways if sharding.split_axis(x.shape, ways) else 1) for x in leaves) / 1e9


def _fresh_gb(compiled: Any) -> float:
    memory = compiled.memory_analysis()
    return (memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes) / 1e9


def _h100s(count: int) -> list[Any]:
    try:
        return offline.offline_h100s(-(-count // _GPUS_PER_HOST), min(count, _GPUS_PER_HOST))[:count]
    except (NotImplementedError, RuntimeError) as error:
        raise InputError(
            "Compiling for H100s needs JAX's CUDA plugin. Install the cuda extra; no GPU is needed."
        ) from error


def _compiled_figures(plan: Plan, layout: sharding.Layout, count: int, *, examples: bool) -> dict[str, Any]:
    h100s = _h100s(count)
    with jax.default_device(h100s[0]):
        learner = plan.learner(layout, h100s)
        state, batch, key = step_arguments(plan, learner)
        step = learner.jitted_step(state).lower(state, batch, key).compile()
        held_gb, text = step.memory_analysis().argument_size_in_bytes / 1e9, step.as_text()  # type: ignore[union-attr]
        figures = {"step_gb": held_gb + _fresh_gb(step)}
        if examples:  # the next batch is made while this one is held
            make = plan.maker(learner).lower(plan.read_by_examples(state.networks), None, key, 0).compile()
            figures["examples_gb"] = held_gb + _fresh_gb(make)
    calls = collections.Counter(re.findall(r'custom_call_target="([^"]+)"', text or ""))
    return figures | {
        "cudnn_attentions": sum(n for name, n in calls.items() if "fmha" in name),
        "host_callbacks": sum(n for name, n in calls.items() if "callback" in name),
    }


def dry_run(
    recipe: Recipe, devices: int | None, *, compile_step: bool, compile_examples: bool = True
) -> dict[str, Any]:
    """A row for each stage. Gigabytes are those of one device; `step_gb` is the compiler's own count for an H100."""
    mesh, rows = recipe.mesh, {}
    devices = max(mesh.data, 1) * mesh.fsdp * mesh.sequence if devices is None else devices
    if not 1 <= devices <= MAX_DEVICES:
        raise InputError(f"Got {devices} devices; expected 1 to {MAX_DEVICES}.")
    for stage in plans_of(recipe):
        plan = (stage, *stage.others)[min(stage.turns)]  # the first sensor that it trains on
        sizes = mesh.sizes(plan.stage.batch, devices)
        # Shapes and FLOPs are the same on any mesh, so they are traced for one device.
        state, batch, _ = step_arguments(plan, Learner(plan.objective, sharding.data_mesh(1), plan.stage.steps))
        trained = [state.networks[update.trains] for update in plan.objective.updates]
        flops, ways = plan.flops_per_step(batch), math.prod(sizes[1:])
        rows[plan.name] = {
            "steps": plan.stage.steps,
            "batch": plan.stage.batch,
            "mesh": "x".join(map(str, sizes)),
            "parameters": sum(map(parameter_count, state.networks.values())),
            "trained_parameters": sum(map(parameter_count, trained)),
            "tflop_per_step": flops and flops / 1e12,
            "weights_gb": _gb(state.networks, ways),
            "optimizer_gb": _gb(state.optimizers, ways),
            "gradient_gb": max(_gb(network["params"], ways) for network in trained),
        } | (_compiled_figures(plan, mesh, math.prod(sizes), examples=compile_examples) if compile_step else {})
    return rows
