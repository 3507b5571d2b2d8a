"""What the compiled block step holds, read from its text. None of this needs the device that it is compiled for."""

import collections
import functools
import math
import re
from typing import Any

import jax

from lidarverse_jax import sharding
from lidarverse_jax.bench.measure import Figures
from lidarverse_jax.models.config import ModelConfig, Precision
from lidarverse_jax.models.initial import network_shapes
from lidarverse_jax.simulation import step
from lidarverse_jax.simulation.simulator import Simulator, compiled_advance
from lidarverse_jax.simulation.streams import compiled_batch
from lidarverse_jax.weights.package import Model

_INSTRUCTION = re.compile(r"^\s*(ROOT )?%?\S+ = (\(.*?\)|\S+) ([\w-]+)\((.*)$", re.MULTILINE)
_ALIASES = {"parameter", "get-tuple-element", "tuple", "bitcast", "while", "conditional", "call", "opt-barrier"}
_IN_PLACE = {"dynamic-update-slice", "scatter"}


def step_arguments(simulator: Simulator) -> tuple[Any, Any, Any]:
    """The shapes of the weights, the state and a block, for a simulator whose networks may be shapes too."""
    config = simulator.config
    weights = jax.eval_shape(functools.partial(step.prepare, config), simulator.model.networks)

    def start(weights: step.Weights) -> step.State:
        return step.initial_state(config, weights, jax.random.key(0), config.memory.empty(simulator.cache_voxels, 1))

    return weights, jax.eval_shape(start, weights), jax.eval_shape(lambda x: x, simulator.scheduler.idle())


def shapes_only(config: ModelConfig, precision: Precision, device: Any) -> Simulator:
    """A simulator with no weights, set up as it would be on this device."""
    with jax.default_device(device):
        return Simulator(Model("shapes", config, network_shapes(config), precision=precision))


def _compile(simulator: Simulator, arguments: tuple[Any, Any, Any], devices: list[Any], streams: int = 0) -> Any:
    """For one stream on the first device, or for a batch of streams over all of them."""
    mesh = sharding.data_mesh(streams or 1, devices)

    def placed(tree: Any, batch: tuple[int, ...] = ()) -> Any:
        where = sharding.by_example(mesh) if batch else sharding.replicated(mesh)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*batch, *x.shape), x.dtype, sharding=where), tree)

    with jax.default_device(devices[0]):
        if not streams:
            return compiled_advance.lower(simulator.config, *placed(arguments)).compile()
        batch = compiled_batch(simulator.config, mesh)
        return batch.lower(placed(arguments[0]), *placed(arguments[1:], (streams,))).compile()


def whole_copies(text: str, array: jax.ShapeDtypeStruct) -> int:
    """How many instructions write out an array of this size and type, other than by updating one in place."""
    computations = dict(re.findall(r"^(?:ENTRY )?%?(\S+) \(.*?\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))
    fused = set(re.findall(r" fusion\(.*calls=%?([\w.-]+)", text))
    kind = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}[array.dtype.name]

    def outputs(shape: str) -> int:
        sizes = (math.prod(map(int, sides.split(","))) for sides in re.findall(rf"\b{kind}\[([\d,]+)\]", shape))
        return sum(size == array.size for size in sizes)

    def copies(shape: str, operation: str, rest: str) -> int:
        if operation == "fusion" and outputs(shape):
            inner = _INSTRUCTION.findall(computations[re.findall(r"calls=%?([\w.-]+)", rest)[0]])
            return max(outputs(shape) - sum(outputs(own) for _, own, name, _ in inner if name in _IN_PLACE), 0)
        return 0 if operation in _ALIASES | _IN_PLACE else outputs(shape)

    unfused = (body for name, body in computations.items() if name not in fused)
    return sum(copies(*found[1:]) for body in unfused for found in _INSTRUCTION.findall(body))


def describe_step(simulator: Simulator, devices: list[Any], streams: int = 0) -> Figures:
    """The figures are those of one device."""
    arguments = step_arguments(simulator)
    compiled, keys = _compile(simulator, arguments, devices, streams), arguments[1].memory.ring.entries[0][0]
    keys = jax.ShapeDtypeStruct((max(streams // len(devices), 1), *keys.shape), keys.dtype)
    text, memory = compiled.as_text(), compiled.memory_analysis()
    calls = collections.Counter(re.findall(r'custom_call_target="([^"]+)"', text))
    branches = [line for line in text.splitlines() if re.search(r" (while|conditional)\(", line)]
    fresh_bytes = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "memory_gb": (memory.argument_size_in_bytes + fresh_bytes) / 1e9,
        "state_gb": memory.alias_size_in_bytes / 1e9,
        "temporary_gb": fresh_bytes / 1e9,
        "host_callbacks": sum(count for name, count in calls.items() if "callback" in name),
        "host_waits": sum("known_trip_count" not in line for line in branches),  # the host reads their conditions
        "kv_copies": whole_copies(text, keys),
        "collectives": len(re.findall(r" (all-|collective-|reduce-scatter)[\w-]*\(", text)),
        "cudnn_attentions": sum(count for name, count in calls.items() if "fmha" in name),
        "hopper_attentions": sum(count for name, count in calls.items() if "mosaic_gpu" in name),
        "float8_matmuls": calls["__cublas$lt$matmul$f8"],
    }
