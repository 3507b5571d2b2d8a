"""What the words of a scene graph mean. These rules make the training graphs, and score a layout."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from lidarverse_jax.models.layout import RELATIONS, Graph, Layout

CLOSE_M, FAR_M, IN_LINE_M = 4.0, 20.0, 1.5


def relations(layout: Layout) -> Bool[Array, "*b m m relations"]:
    """In the ego vehicle's axes. Distances are between the boxes and not their centres, which a truck would defeat."""

    def over(value: Array) -> Array:
        return value[..., :, None] - value[..., None, :]

    (x_m, y_m, z_m), (length_m, width_m, height_m) = (jnp.moveaxis(x, -1, 0) for x in layout[:2])
    cos, sin = jnp.abs(jnp.cos(layout.yaw_rad)), jnp.abs(jnp.sin(layout.yaw_rad))
    extents_m = (x_m, cos * length_m + sin * width_m), (y_m, sin * length_m + cos * width_m)
    gaps_m = (jnp.abs(over(at)) - (side[..., :, None] + side[..., None, :]) / 2 for at, side in extents_m)
    gap_m = jnp.hypot(*(jnp.maximum(part, 0) for part in gaps_m))
    signed = over(x_m), over(y_m), over(length_m * width_m * height_m), over(z_m + height_m)
    held = [side * value > 0 for value in signed for side in (1, -1)]
    held += [gap_m < CLOSE_M, gap_m > FAR_M, jnp.abs(over(y_m)) < IN_LINE_M, jnp.cos(over(layout.yaw_rad)) < -0.7]
    assert len(held) == len(RELATIONS)
    return jnp.stack(held, axis=-1) & ~jnp.eye(x_m.shape[-1], dtype=bool)[..., None]


def motions(layout: Layout) -> Int[Array, "*b m"]:
    """In `MOTIONS`, from where each object is after 3 s."""
    ahead_m, left_m = jnp.moveaxis(layout.steps_m.sum(axis=-2), -1, 0)
    return jnp.select([left_m >= 2, left_m <= -2, jnp.hypot(ahead_m, left_m) < 0.5], [3, 4, 1], 2)


def broken(graph: Graph, layout: Layout) -> tuple[Bool[Array, "*b m m relations"], Bool[Array, "*b m"]]:
    """The graph's edges and motions that a layout does not obey."""
    return graph.edges & ~relations(layout), (graph.motion > 0) & (graph.motion != motions(layout))
