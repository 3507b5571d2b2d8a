"""The arithmetic that a forward pass needs, at two for each multiply-add. A gradient costs twice as much again."""

import math

from lidarverse_jax.models.config import ModelConfig


def dit_flops(config: ModelConfig, frames: float, pairs: float) -> float:
    """For so many frames, in which so many pairs of a query frame and a key frame meet. Text is not counted."""
    dit, (rows, columns, _) = config.dit, config.latent_shape
    assert dit is not None
    tokens = rows * columns // math.prod(dit.patch)
    keys = pairs * tokens / dit.attention_groups
    return dit.depth * tokens * (frames * (8 + 4 * dit.mlp_ratio) * dit.width**2 + 4 * keys * dit.width)


def tokenizer_flops(config: ModelConfig, frames: int) -> float:
    """For one side: encoding, or decoding."""
    c, total = config.tokenizer, 0.0
    for stage, (spatial, temporal) in enumerate(zip(c.spatial_depths, c.temporal_depths, strict=True)):
        tokens, width = math.prod(config.sensor.shape) // (c.patch * 2**stage) ** 2, c.width * 2**stage
        last = stage == len(c.heads) - 1
        attending = spatial * bool(c.heads[stage])
        keys = attending * (tokens if last else math.prod(c.window)) + temporal * (frames + 1) / 2
        matrices = (attending + temporal) * 8 + (spatial + temporal) * 6 * c.mlp_ratio + (0 if last else 4)
        total += frames * tokens * (matrices * width**2 + 4 * keys * width)
    return total
