"""The flow loss, on geometry that the model has made itself.

A model that has only seen true geometry copies it, errors and all, and in a long run they grow. Here each estimate goes
into the voxel cache, and the next frames must still come out true. An estimate starts from the noised truth, so the
cache holds the right street with the model's own kind of errors. It costs no more calls than the loss makes anyway.
"""

import dataclasses
from functools import partial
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
    singles: Bool[Array, "b s"] | None = None  # true, for each of the first scans that stands alone


@dataclasses.dataclass(frozen=True)
class Resampling(Flow):
    """An example is `LatentClips` that are `live`.

    With a causal sampler, blocks read the K/V of the estimates before them. With another, each frame stands alone.
    Single scans may lead up to the blocks: for little work, they leave the cache as a long run would.
    """

    sampler: Sampler = Sampler(steps=4, frames=5)
    pixel_weight: float = 1.0
    cache_scans: int = 0  # the cache has room for the pixels of so many scans; by default, of all

    def _run(self, config: ModelConfig, networks: Networks, clips: LatentClips, key: Array) -> tuple[Logs, Clips, Any]:
        """Also returns the gradient. It is taken block by block, so that no block's activations outlive it."""
        if clips.live is None:
            raise InputError("The examples bring their own geometry; expected it left to the objective. Set `live`.")
        live, frames = jax.tree.map(lambda x: jnp.asarray(x)[0], clips.live), clips.clean.shape[1]
        memory, dit, networks = with_static_memory(config).memory, dit_of(config), jax.lax.stop_gradient(networks)
        # A single scan stands for a block of them.
        trusting = dataclasses.replace(memory, cache=dataclasses.replace(memory.cache, min_observations=1))

        def advance(causal: bool, carry: tuple[World, Any, Any], inputs: tuple[Any, ...]) -> tuple[Any, Any]:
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
            world = (memory if causal else trusting).remember(world, scans)
            return (world, later, optax.tree.add(summed, gradient)), (logs, made_m)

        singles, keys, parts = self._singles(clips), jax.random.split(key, frames), []
        empty = partial(memory.empty, (self.cache_scans or frames) * live.given_m[0].size, 1)
        world, gradient = empty(block_frames=1), optax.tree.zeros_like(networks["dit"])
        if singles:
            inputs = np.arange(singles)[:, None], np.ones((singles, 1), bool), keys[:singles]
            (world, _, gradient), (logs, made_m) = jax.lax.scan(
                partial(advance, False), (world, None, gradient), inputs
            )
            parts.append((logs, made_m[:, 0]))
        if singles < frames:
            (index, valid), scans = blocks_of(frames - singles), jax.tree.map(lambda x: x[singles:], live.scans)
            world = world._replace(voxels=world.voxels._replace(candidates=empty().voxels.candidates))  # none so far
            # As in a simulator, all that is observed is there from the start.
            world = memory.observe(
                world, scans._replace(valid=jnp.ones_like(scans.valid)), scans.valid.sum() * live.rolling
            )
            start = world, History.empty(dit, self.sampler.frames, config.latent_shape), gradient
            inputs = singles + index, valid, keys[-len(index) :]
            (world, _, gradient), (logs, made_m) = jax.lax.scan(partial(advance, True), start, inputs)
            parts.append((logs, made_m[valid]))
        logs, made_m = jax.tree.map(lambda *x: jnp.concatenate(x), *parts)
        lost = {"lost_voxels": world.voxels.overflow.astype(jnp.float32)}
        return jax.tree.map(jnp.sum, logs) | lost, made_m, gradient

    def _singles(self, clips: LatentClips) -> int:
        if self.sampler.visibility != "causal":
            return clips.clean.shape[1]
        return 0 if clips.live is None or clips.live.singles is None else clips.live.singles.shape[1]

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
        frames, singles = clips.clean.shape[1], self._singles(clips)
        blocks = dit_flops(config, frames - singles, (frames - singles) * (self.sampler.frames + 4))
        return 3 * dit_flops(config, singles, singles) + 4 * blocks + 3 * tokenizer_flops(config, frames)

    def __call__(self, config: ModelConfig, optimizer: Optimizer) -> Objective:
        if any(config.tokenizer.temporal_depths) or config.conventions.sample_latents or not self.pixel_weight:
            raise InputError(
                "Resampling needs a pixel_weight, and a tokenizer that takes each scan alone and gives its mean. "
                "For another, use self-forcing."
            )
        return super().__call__(config, optimizer)
