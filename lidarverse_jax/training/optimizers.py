"""Optimisers and their schedules."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

# Muon is for the matrices inside blocks. Those at a network's input and output, and modulations, do better with Adam.
_MUON_LAYERS = ("qkv", "q", "k", "v", "out", "up", "down", "mlp_up", "mlp_down", "merge", "expand")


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
        falling = (steps - step) / max(config.decay_share * steps, 1)
        return config.learning_rate * jnp.minimum(jnp.minimum(rising, falling), 1)

    b1, b2 = config.betas
    if config.kind == "adamw":
        optimizer = optax.adamw(rate, b1, b2, config.eps, weight_decay=config.weight_decay)
    else:
        optimizer = optax.contrib.muon(
            rate,
            eps=config.eps,
            weight_decay=config.weight_decay,
            adam_b1=b1,
            adam_b2=b2,
            muon_weight_dimension_numbers=_muon_axes,
            consistent_rms=0.2,
        )
    return (
        optimizer if config.clip_norm is None else optax.chain(optax.clip_by_global_norm(config.clip_norm), optimizer)
    )
