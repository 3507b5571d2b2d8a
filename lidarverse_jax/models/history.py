"""The DiT as training calls it in a rollout: a block at a time, on sharded weights, with gradients through its K/V.

`streaming_dit` computes the same in place, on weights that are laid out for one device.
"""

from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from lidarverse_jax import sharding
from lidarverse_jax.models.codec import Variables
from lidarverse_jax.models.dit import Conditions, DiT, DiTConfig, Latents, clean_estimate
from lidarverse_jax.models.dit_blocks import Heads
from lidarverse_kernels import dense_attention

KeysValues = tuple[Heads, Heads]


def _attend(q: Heads, seen: KeysValues, frames: Int[Array, ""]) -> Heads:
    # A fused kernel need not write the gradients of keys that it skipped. Selecting makes them 0.
    k, v = (jnp.where(jnp.arange(x.shape[2])[:, None, None] < frames, x, 0) for x in seen)
    flat = (jax.lax.collapse(x, 2, 4) for x in (q, k, v))
    return dense_attention(*flat, key_count=frames * q.shape[3]).reshape(q.shape)


def _window(joined: KeysValues, count: Int[Array, ""], kept: int, more: int = 0) -> KeysValues:
    """Of the first `count` frames, the very first and the newest, `kept` in all; then the `more` that follow."""
    start = 1 + jnp.maximum(count - kept, 0)
    k, v = (
        jnp.concatenate([x[:, :, :1], jax.lax.dynamic_slice_in_dim(x, start, kept - 1 + more, 2)], 2) for x in joined
    )
    return k, v


class History(NamedTuple):
    """The keys and values of the first frame and the newest, oldest first."""

    entries: tuple[Float[Array, "layers b heads kept n d"], Float[Array, "layers b heads kept n d"]]
    frame: Int[Array, ""]  # how many lie behind

    @classmethod
    def empty(cls, config: DiTConfig, kept: int, latent_shape: tuple[int, ...]) -> Self:
        heads, *rest = config.key_shape(kept, latent_shape)
        nothing = jnp.zeros((config.depth, 1, heads // sharding.sequence_ways(), *rest), config.dtype)
        return cls((nothing, nothing), jnp.int32(0))

    @property
    def kept(self) -> int:
        return self.entries[0].shape[3]

    @property
    def held(self) -> Int[Array, ""]:
        return jnp.minimum(self.frame, self.kept)

    def _joined(self, past: KeysValues, present: KeysValues) -> KeysValues:
        k, v = (
            jax.lax.dynamic_update_slice_in_dim(jnp.concatenate([old, jnp.zeros_like(new)], 2), new, self.held, 2)
            for old, new in zip(past, present, strict=True)
        )
        return k, v

    def _call(self, config: DiTConfig, variables: Variables, attend: Any, *inputs: Any) -> Any:
        positions = self.frame + jnp.arange(inputs[0].shape[1])
        return DiT(config).apply(variables, *inputs, positions, attend, self.entries, method="through")

    def estimate(
        self,
        config: DiTConfig,
        variables: Variables,
        x: Latents,
        sigma: Float[Array, "b t"],
        conditions: Conditions,
        valid: Bool[Array, " t"],
    ) -> Latents:
        """The clean latents of a block that sees the history and its own valid frames. Known frames stay as given."""

        def attend(q: Heads, k: Heads, v: Heads, past: KeysValues) -> tuple[Heads, None]:
            return _attend(q, self._joined(past, (k, v)), self.held + valid.sum()), None

        prediction, _ = self._call(config, variables, attend, x, sigma, conditions)
        return jnp.where(conditions.known[..., None, None, None], x, clean_estimate(config, x, sigma, prediction))

    def commit(
        self,
        config: DiTConfig,
        variables: Variables,
        clean: Latents,
        conditions: Conditions,
        valid: Bool[Array, " t"],
        unit: Literal["frame", "block"],
        sigma: float = 0.0,
    ) -> Self:
        """Add the valid frames. By `frame`, one call gives what a call for each frame would, each trimming the past."""
        held, kept, total = self.held, self.kept, self.held + valid.sum()

        def attend(q: Heads, k: Heads, v: Heads, past: KeysValues) -> tuple[Heads, KeysValues]:
            joined = self._joined(past, (k, v))
            if unit == "block":
                return _attend(q, joined, total), _window(joined, total, kept)
            each = [
                _attend(q[:, :, i : i + 1], _window(joined, held + i, kept, 1), jnp.minimum(held + i, kept) + 1)
                for i in range(len(valid))
            ]
            return jnp.concatenate(each, axis=2), _window(joined, total, kept)

        _, entries = self._call(config, variables, attend, clean, jnp.full(clean.shape[:2], sigma), conditions)
        return self._replace(entries=entries, frame=self.frame + valid.sum())
