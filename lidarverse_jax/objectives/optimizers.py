"""Optimisers, their schedules, and the moving average of the weights."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from lidarverse_data.errors import InputError

# Muon is for the matrices inside blocks. Those at a network's input and output, and modulations, do better with Adam.
_MUON_LAYERS = ("qkv", "q", "k", "v", "out", "up", "down", "mlp_up", "mlp_down", "merge", "expand")
_POWER = 6.93720  # gives the average a width of 0.1 of the run so far (Karras et al., arXiv 2312.02696)


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    kind: Literal["adamw", "muon"] = "adamw"
    learning_rate: float = 1e-4
    warmup_steps: int = 0
    decay_share: float = 0.0  # the rate falls linearly to 0 over this last share of the steps
    betas: tuple[float, float] = (0.9, 0.99)
    eps: float = 1e-8
    weight_decay: float = 0.0
    clip_norm: float | None = 1.0
    moment_dtype: Literal["float32", "bfloat16"] = "float32"  # of the first moment
    # The average of the weights that is validated, and that a stage ends with.
    ema: Literal["none", "power", "constant"] = "none"
    ema_decay: float = 0.999  # if it is constant
    ema_start: int = 0  # for this many updates it is the weights themselves

    def __post_init__(self) -> None:
        sizes = self.learning_rate, self.warmup_steps, self.eps, self.weight_decay, self.clip_norm or 0, self.ema_start
        shares = *self.betas, self.ema_decay
        if not (
            all(0 <= x < math.inf for x in sizes) and all(0 <= x < 1 for x in shares) and 0 <= self.decay_share <= 1
        ):
            raise InputError(f"Got {self}; expected finite numbers from 0 up, with betas and decays below 1.")


class Average(NamedTuple):
    updates: jax.Array
    params: Any


def _averaging(config: OptimizerConfig) -> optax.GradientTransformation:
    def update(changes: Any, average: Any, params: Any = None) -> tuple[Any, Average]:
        count = average.updates
        # The share of the new weights, computed so that it keeps its precision when it is tiny.
        share = (
            -jnp.expm1((_POWER + 1) * jnp.log1p(-1 / (count + 1))) if config.ema == "power" else 1 - config.ema_decay
        )
        share = jnp.where(count < config.ema_start, 1, share)
        mixed = jax.tree.map(lambda old, new, by: old + share * (new + by - old), average.params, params, changes)
        return changes, Average(count + 1, mixed)

    return optax.GradientTransformation(lambda params: Average(jnp.int32(0), params), update)


def average_in(state: optax.OptState) -> Any:
    """The averaged weights, or `None` if the optimiser keeps none."""
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, Average))
    return next((part.params for part in parts if isinstance(part, Average)), None)


def _muon_axes(params: Any) -> Any:
    def axes(path: Any, leaf: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
        *owners, name = (part.key for part in path)
        inner = name == "kernel" and owners[-1].rstrip("0123456789") in _MUON_LAYERS
        if inner and not any("modulation" in owner for owner in owners):
            return optax.contrib.MuonDimensionNumbers(leaf.ndim - 2, leaf.ndim - 1)
        return None

    return jax.tree.map_with_path(axes, params)


def build_optimizer(config: OptimizerConfig, steps: int) -> optax.GradientTransformation:
    def rate(step: Any) -> jax.Array:
        rising = (step + 1) / max(config.warmup_steps, 1)
        falling = (steps - step) / jnp.maximum(config.decay_share * steps, 1)
        return config.learning_rate * jnp.minimum(jnp.minimum(rising, falling), 1)

    b1, b2 = config.betas
    if config.kind == "adamw":
        optimizer = optax.adamw(
            rate, b1, b2, config.eps, weight_decay=config.weight_decay, mu_dtype=config.moment_dtype
        )
    else:
        optimizer = optax.contrib.muon(
            rate,
            eps=config.eps,
            weight_decay=config.weight_decay,
            adam_b1=b1,
            adam_b2=b2,
            muon_weight_dimension_numbers=_muon_axes,
            mu_dtype=config.moment_dtype,
            consistent_rms=0.2,
        )
    clip = optax.identity() if config.clip_norm is None else optax.clip_by_global_norm(config.clip_norm)
    return optax.chain(clip, optimizer, optax.identity() if config.ema == "none" else _averaging(config))
