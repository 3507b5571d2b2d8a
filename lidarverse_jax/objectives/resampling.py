"""The flow loss, on geometry that the model has made itself.

A model that has only seen true geometry copies it, errors and all, and in a long run they grow. Here each estimate goes
into the voxel cache, and the next frames must still come out true. An estimate starts from the noised truth, so the
cache holds the right street with the model's own kind of errors. It costs no more calls than the loss makes anyway.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool

from lidarverse_data.errors import InputError
from lidarverse_jax.memory.spatial import Scans, World
from lidarverse_jax.models import codec
from lidarverse_jax.models.codec import Clips, Variables
from lidarverse_jax.models.config import ModelConfig, Sampler
from lidarverse_jax.models.dit import Latents
from lidarverse_jax.models.flops import dit_flops, tokenizer_flops
from lidarverse_jax.models.history import History
from lidarverse_jax.models.initial import Networks
from lidarverse_jax.objectives.flow import Attempt, Flow, LatentClips
from lidarverse_jax.objectives.objective import Logs, Objective, Optimizer, Sample, dit_of
from lidarverse_jax.objectives.rollout import blocks_of, with_static_memory
from lidarverse_jax.rendering.points import nearer


class Live(NamedTuple):
    scans: Scans  # the valid ones are observed, and enter the cache in place of an estimate
    given_m: Clips  # geometry besides the rolling cache's
    use_geometry: Bool[Array, " b"]
    rolling: Bool[Array, " b"]


@dataclasses.dataclass(frozen=True)
class Resampling(Flow):
    """An example is `LatentClips` that are `live`.

    With a causal sampler, blocks read the K/V of the estimates before them. With another, each frame stands alone.
    """

    sampler: Sampler = Sampler(steps=4, frames=5)
    pixel_weight: float = 1.0
    cache_scans: int = 0  # the cache has room for the pixels of so many scans; by default, of all

    def _run(self, config: ModelConfig, networks: Networks, clips: LatentClips, key: Array) -> tuple[Logs, Clips, Any]:
        """Also returns the gradient. It is taken block by block, so that no block's activations outlive it."""
        if clips.live is None:
            raise InputError("The examples bring their own geometry; expected it left to the objective. Set `live`.")
        live, frames, causal = jax.tree.map(lambda x: jnp.asarray(x)[0], clips.live), clips.clean.shape[1], self._causal
        index, valid = blocks_of(frames) if causal else (np.arange(frames)[:, None], np.ones((frames, 1), bool))
        memory, dit, networks = with_static_memory(config).memory, dit_of(config), jax.lax.stop_gradient(networks)
        if not causal:  # one scan stands for a block of them
            memory = dataclasses.replace(memory, cache=dataclasses.replace(memory.cache, min_observations=1))

        def advance(carry: tuple[World, History, Any], inputs: tuple[Any, ...]) -> tuple[Any, Any]:
            (world, history, summed), (own, real, key) = carry, inputs
            scans, told = jax.tree.map(lambda x: x[own], live.scans), clips.conditions.frames(own)
            geometry_m = nearer(memory.render(world, scans.sweeps, scans.boxes), live.given_m[own])
            geometry, _ = codec.encode(config, networks["tokenizer"], geometry_m[None], jnp.zeros(()))
            told = told._replace(geometry=live.use_geometry * geometry)
            parts = jax.tree.map(lambda x: x[:, own], (clips.clean, clips.range_m, clips.in_layout))
            block = LatentClips(parts[0], told._replace(known=told.known | ~real), parts[1], parts[2])
            share = (~block.conditions.known).sum() / (~clips.conditions.known).sum()

            def loss(variables: Variables) -> tuple[Array, Attempt]:
                def denoise(noisy: Latents, sigma: Array, key: Array) -> Latents:
                    if causal:
                        return history.estimate(dit, variables, noisy, sigma, told, real)
                    return self.estimate(config, variables, noisy, sigma, block, key)

                tried = self.attempt(config, networks, denoise, block, key)
                return share * tried.loss, tried

            gradient, tried = jax.grad(loss, has_aux=True)(networks["dit"])
            made_m, kept = codec.from_pixels(config, tried.decoded)[0], real & live.rolling & ~(scans.valid & causal)
            scans = scans._replace(range_m=jnp.where(scans.valid[:, None, None], scans.range_m, made_m), valid=kept)
            later = history.commit(dit, networks["dit"], tried.estimate, told, real, "block") if causal else history
            logs = jax.tree.map(lambda x: share * x, tried.logs | {"loss": tried.loss})
            return (memory.remember(world, scans), later, optax.tree.add(summed, gradient)), (logs, made_m)

        world = memory.empty((self.cache_scans or frames) * live.given_m[0].size, 1, index.shape[1])
        if causal:  # as in a simulator, all that is observed is there from the start
            everything = live.scans._replace(valid=jnp.ones(frames, bool))
            world = memory.observe(world, everything, live.scans.valid.sum() * live.rolling)
        history = History.empty(dit, self.sampler.frames, config.latent_shape)
        start, keys = (world, history, optax.tree.zeros_like(networks["dit"])), jax.random.split(key, len(index))
        (world, _, gradient), (logs, made_m) = jax.lax.scan(advance, start, (index, valid, keys))
        lost = {"lost_voxels": world.voxels.overflow.astype(jnp.float32)}
        return jax.tree.map(jnp.sum, logs) | lost, made_m[valid], gradient

    @property
    def _causal(self) -> bool:
        return self.sampler.visibility == "causal"

    def loss(self, config: ModelConfig, networks: Networks, clips: LatentClips, key: Array) -> tuple[Array, Logs]:
        logs, _, gradient = self._run(config, networks, clips, key)
        along = optax.tree.vdot(gradient, networks["dit"])
        return logs.pop("loss") + (along - jax.lax.stop_gradient(along)), logs

    def validate(self, config: ModelConfig, networks: Networks, clips: LatentClips, key: Array) -> Sample:
        """Each frame is made in one step, from pure noise."""
        logs, made_m, _ = dataclasses.replace(self, pure_noise_share=1.0)._run(config, networks, clips, key)
        assert clips.range_m is not None
        return Sample(made_m, clips.range_m[0] * ~clips.conditions.known[0, :, None, None], logs)

    def flops(self, config: ModelConfig, clips: LatentClips) -> float:
        frames, seen = clips.clean.shape[1], self.sampler.frames + 4 if self._causal else 1
        return (3 + self._causal) * dit_flops(config, frames, frames * seen) + 3 * tokenizer_flops(config, frames)

    def __call__(self, config: ModelConfig, optimizer: Optimizer) -> Objective:
        if any(config.tokenizer.temporal_depths) or config.conventions.sample_latents or not self.pixel_weight:
            raise InputError(
                "Resampling needs a pixel_weight, and a tokenizer that takes each scan alone and gives its mean. "
                "For another, use self-forcing."
            )
        return super().__call__(config, optimizer)
