"""The teacher's training step on latents, and beside it the encoding that stored latents spare."""

import dataclasses
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

from lidarverse_jax import sharding
from lidarverse_jax.bench import measure
from lidarverse_jax.models import codec
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.dit import Conditions, Saved
from lidarverse_jax.models.initial import network_shapes
from lidarverse_jax.objectives.flow import Flow, LatentClips
from lidarverse_jax.objectives.optimizers import OptimizerConfig
from lidarverse_jax.training.starting import first_networks
from lidarverse_jax.training.step import Learner, as_batch
from lidarverse_jax.training.utilisation import peak_flops_per_second

_OPTIMIZER = OptimizerConfig(learning_rate=1e-5, weight_decay=0.01, clip_norm=None, ema="power")


def bench_train(config: ModelConfig, *, frames: int, steps: int, saved: Saved) -> measure.Rows:
    """Weights are sharded over all the devices. Only the FLOPs that the model needs count toward `mfu`."""
    assert config.dit is not None
    count, on_cpu = jax.device_count(), jax.default_backend() == "cpu"
    tokenizer = dataclasses.replace(config.tokenizer, dtype="float32" if on_cpu else "bfloat16")
    dit = dataclasses.replace(config.dit, text_width=0, saved=saved)
    config = dataclasses.replace(config, tokenizer=tokenizer, dit=dit, text=None, layout=None)
    mesh, key = sharding.make_mesh(sharding.Layout(1, count), count), jax.random.key(0)
    learner = Learner(Flow()(config, _OPTIMIZER), mesh, steps + 2)

    clean, layout, geometry = np.random.default_rng(0).standard_normal((3, frames, *config.latent_shape), np.float32)
    clip = LatentClips(clean, Conditions(layout, geometry, np.zeros(frames, bool), np.int32(0)))  # type: ignore[arg-type]
    batch, shapes = sharding.from_own_rows(mesh, count, [clip] * count), learner.state_shapes(network_shapes(config))
    start = time.perf_counter()
    advance, compile_s = learner.jitted_step(shapes).lower(shapes, batch, key).compile(), time.perf_counter() - start
    state, losses, seconds = learner.start(first_networks(config, {}, key, mesh)), [], []
    for _ in range(steps + 2):
        # The same step each time draws the same noise, so a step that learns must lower the loss.
        again = state._replace(step=jax.device_put(np.int32(0), sharding.replicated(mesh)))
        (state, report), took_s = measure.timed(advance, again, batch, key)
        losses.append(float(report.logs["loss"]))
        seconds.append(took_s)
    measure.require(losses[-1] < losses[0], f"On one batch, the loss went from {losses[0]} to {losses[-1]}.")
    step_s, peak_gb = float(np.median(seconds[2:])), measure.peak_gb()

    def encode(tokenizer: codec.Variables, range_m: jax.Array) -> jax.Array:
        each = functools.partial(codec.encode, config, tokenizer, noise=jnp.zeros(()))
        return jax.lax.map(lambda images_m: each(images_m[None])[0], range_m)

    range_m = np.random.default_rng(0).uniform(3, 60, (3, frames, *config.sensor.shape)).astype(np.float32)
    encoding = jax.jit(sharding.map_examples(mesh, encode)), state.networks["tokenizer"]
    flops = count * Flow().flops(config, as_batch(clip))
    row = {
        "mfu": flops / step_s / peak_flops_per_second(jax.devices()),
        "step_ms": 1000 * step_s,
        "encode_ms": 1000 * measure.median_seconds(*encoding, sharding.from_own_rows(mesh, count, [range_m] * count)),
        "tflop_per_clip": flops / count / 1e12,
        "peak_tflops": peak_flops_per_second(jax.devices()) / count / 1e12,
        "scans": f"{config.sensor.rows}x{config.sensor.columns}",
        "frames": frames,
        "devices": count,
        "saved": saved,
        "peak_gb": peak_gb,
        "compile_s": compile_s,
    }
    return {"teacher_train": row}
