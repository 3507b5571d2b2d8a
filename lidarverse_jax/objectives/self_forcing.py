"""Self-forcing: the student rolls out on its own K/V and its own voxels, and the result is distribution-matched."""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from lidarverse_data.errors import InputError
from lidarverse_jax.models import codec
from lidarverse_jax.models.codec import Variables
from lidarverse_jax.models.config import ModelConfig, Sampler
from lidarverse_jax.models.dit import DiT, Latents, clean_estimate
from lidarverse_jax.models.flops import dit_flops, tokenizer_flops
from lidarverse_jax.models.initial import Networks
from lidarverse_jax.models.visibility import BLOCK_FRAMES
from lidarverse_jax.objectives import rollout
from lidarverse_jax.objectives.distribution_matching import DistributionMatching
from lidarverse_jax.objectives.objective import Objective, Optimizer, Sample, dit_of
from lidarverse_jax.objectives.optimizers import OptimizerConfig
from lidarverse_jax.objectives.rollout import Episode, Rollout


def score_windows(frames: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The frames of each window, and the window that each frame is read from: the first that holds it."""
    length = min(length, frames)
    windows = np.arange(0, frames - length + 1, BLOCK_FRAMES)[:, None] + np.arange(length)
    return windows, np.searchsorted(windows[:, -1], np.arange(frames))


@dataclasses.dataclass(frozen=True)
class SelfForcing:
    """An example is an `Episode`. Student and scores all start as the stage's DiT. The defaults are the authors'."""

    sampler: Sampler = Sampler(steps=4, frames=9)
    fake_optimizer: OptimizerConfig = OptimizerConfig(
        "adamw", 4e-7, betas=(0.9, 0.999), weight_decay=0.01, clip_norm=10
    )
    student_every: int = 5
    score_frames: int = 13
    guidance: float = 3.0  # of both scores
    guide_on: Literal["layout", "geometry", "text"] = "layout"
    segment_blocks: int = 2  # how many blocks a gradient passes through
    history: Literal["frame", "block"] = "frame"  # what a commit is causal by; a simulator's is by block
    error_in: Literal["velocity", "clean"] = "velocity"  # of the fake score

    def __post_init__(self) -> None:
        if self.score_frames % BLOCK_FRAMES != 1 or min(self.score_frames, self.student_every, self.segment_blocks) < 1:
            raise InputError(f"Got {self}; expected score_frames of 1, 5, 9 and so on, and counts of at least 1.")
        if self.sampler.visibility != "causal" or self.sampler.guidance != 1:
            raise InputError(f"The student's sampler is {self.sampler}; expected a causal one, with guidance 1.")

    def prepare(
        self, config: ModelConfig, networks: Networks, episode: Episode, key: Array, batch_key: Array
    ) -> Rollout:
        """All devices leave the ladder at one step, since they gather each layer's weights together."""
        (roll_key, layout_key), steps = (
            jax.random.split(key),
            1 + jax.random.randint(batch_key, (), 0, self.sampler.steps),
        )
        made, _ = rollout.roll_out(config, networks, episode, roll_key, steps, self.history)

        def encode(window: tuple[Array, Array]) -> Latents:  # a score's window has no frames before it
            noise = jax.random.normal(window[1], (1, len(window[0]), *config.latent_shape))
            return codec.encode(config, networks["tokenizer"], episode.layout_m[:, window[0]], noise)[0]

        windows, _ = score_windows(made.known.shape[1], self.score_frames)
        layouts = jax.lax.map(encode, (windows, jax.random.split(layout_key, len(windows))))
        return made._replace(window_layouts=layouts * episode.use_layout[0])

    def score(
        self,
        config: ModelConfig,
        variables: Variables,
        noisy: Latents,
        sigma: Float[Array, "b t"],
        made: Rollout,
        guided: bool,
    ) -> Latents:
        """A score network's clean latents. It sees a window at a time, with no mask."""
        dit, (windows, window_of) = dit_of(config), score_windows(noisy.shape[1], self.score_frames)
        if self.guidance != 1 and getattr(made.conditions, self.guide_on) is None:
            raise InputError("guide_on is text, and the examples have none. Guide on layout or geometry.")

        def estimate(window: tuple[Array, Latents]) -> Latents:
            x, level = noisy[:, window[0]], sigma[:, window[0]]
            told = made.conditions.frames(window[0])._replace(layout=window[1])
            if not guided or self.guidance == 1:
                prediction: Any = DiT(dit).apply(variables, x, level, told)
            else:
                both = jax.tree.map(
                    lambda *x: jnp.concatenate(x), (x, level, told), (x, level, told.without(self.guide_on))
                )
                given, blind = jnp.split(DiT(dit).apply(variables, *both), 2)  # type: ignore[arg-type]
                prediction = blind + self.guidance * (given - blind)
            return clean_estimate(dit, x, level, prediction)[0]

        estimates = jax.lax.map(estimate, (windows, made.window_layouts))
        return estimates[window_of, np.arange(len(window_of)) - windows[window_of, 0]][None]

    def flops(self, config: ModelConfig, episode: Episode) -> float:
        """For the mean step, with no frame known."""
        frames, kept = episode.known.shape[1], self.sampler.frames
        frame, (windows, _) = np.arange(1, frames), score_windows(frames, self.score_frames)
        seen = np.minimum(frame - (frame - 1) % BLOCK_FRAMES, kept) + BLOCK_FRAMES
        call = dit_flops(config, frames, 1.0 + seen.sum())
        commit = (
            dit_flops(config, frames, 1.0 + (np.minimum(frame, kept) + 1).sum()) if self.history == "frame" else call
        )
        score = dit_flops(config, windows.size, windows.size * windows.shape[1])
        rolling = (
            (self.sampler.steps + 1) / 2 * call + commit + tokenizer_flops(config, 1) * (3 * frames + windows.size)
        )
        student = (2 if self.guidance == 1 else 4) * score + 3 * call + (3 - 2 / self.segment_blocks) * commit
        return rolling + 3 * score + student / self.student_every

    def __call__(self, config: ModelConfig, optimizer: Optimizer) -> Objective:
        sampler = dataclasses.replace(self.sampler, ladder_steps=self.sampler.steps)
        config, dit = dataclasses.replace(config, sampler=sampler), dit_of(config)

        def start(networks: Networks) -> Networks:
            def as_used(path: Any, leaf: Array) -> Array:  # a frozen network needs no master weights
                name = jax.tree_util.keystr(path)
                return (
                    leaf.astype(dit.dtype)
                    if "blocks" in name and "kernel" in name and "modulation" not in name
                    else leaf
                )

            return networks | {"real": jax.tree.map_with_path(as_used, networks["dit"]), "fake": networks["dit"]}

        def validate(networks: Networks, episode: Episode, key: Array) -> Sample:
            _, made_m = rollout.roll_out(config, networks, episode, key, jnp.int32(sampler.steps), self.history)
            return Sample(made_m, episode.scans.range_m[0] * ~episode.known[0, :, None, None], {})

        replay = functools.partial(rollout.replay, config, segment_blocks=self.segment_blocks, unit=self.history)
        matching = DistributionMatching(functools.partial(self.score, config), replay, sampler.shift, self.error_in)
        return Objective(
            matching.updates(optimizer, self.fake_optimizer, self.student_every),
            prepare=functools.partial(self.prepare, config),
            start=start,
            validate=validate,
            flops=functools.partial(self.flops, config),
            sampler=sampler,
        )
