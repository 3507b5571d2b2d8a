"""Points as range images. A canvas is a range image that holds infinity where nothing has been drawn."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from lidarverse_data.geometry import in_range, project
from lidarverse_data.poses import Components, Sweep
from lidarverse_data.sensor import Sensor
from lidarverse_jax.rendering.loops import if_needed
from lidarverse_jax.rendering.shading import shaded

Canvas = Float[Array, "t h w"]
RangeImages = Float[Array, "t h w"]

CHUNK = 8192  # points projected at once


def blank(sensor: Sensor, sweeps: Sweep) -> Canvas:
    return jnp.full((len(sweeps.world_from_start), *sensor.shape), jnp.inf, jnp.float32)


def finish(canvas: Canvas) -> RangeImages:
    return jnp.where(jnp.isfinite(canvas), canvas, 0)


def draw_points(
    canvas: Canvas,
    sensor: Sensor,
    sweeps: Sweep,
    world_m: Float[Array, "*#t n 3"] | Components,
    valid: Bool[Array, "*#t n"],
    *,
    clip_to_fan: bool,
    shade: Int[Array, " n"] | None = None,
) -> Canvas:
    """The nearest point wins each pixel. Unless `clip_to_fan`, points outside the fan land in the outermost row."""

    def aim(_: object) -> tuple[Array, Array]:
        pixel = project(sensor, jax.tree.map(lambda pose: pose[:, None], sweeps), world_m, jax.lax.fori_loop)
        drawn = valid & in_range(sensor, pixel.range_m) & (pixel.in_fan | (not clip_to_fan))
        index = (jnp.arange(len(canvas))[:, None] * sensor.rows + pixel.row) * sensor.columns + pixel.column
        return jnp.where(drawn, index, canvas.size), pixel.range_m if shade is None else shaded(pixel.range_m, shade)

    # The branch also keeps XLA from folding the projection into the scatter's indices, where it is not vectorised.
    shape = len(canvas), valid.shape[-1]
    index, range_m = if_needed(valid.any(), aim, (jnp.full(shape, canvas.size, jnp.int32), jnp.zeros(shape)))
    flat = canvas.ravel().at[index.ravel()].min(range_m.ravel(), mode="drop", wrap_negative_indices=False)
    return flat.reshape(canvas.shape)


def nearer(a_m: Float[Array, "*n"], b_m: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """Of two range images, or of one and a canvas."""
    return finish(jnp.minimum(jnp.where(a_m > 0, a_m, jnp.inf), jnp.where(b_m > 0, b_m, jnp.inf)))


def shifted(image: Float[Array, "*b h w"], rows: int, columns: int) -> Float[Array, "*b h w"]:
    """Each pixel's neighbour at an offset. Rows clamp and columns wrap."""
    row = jnp.clip(jnp.arange(image.shape[-2]) + rows, 0, image.shape[-2] - 1)
    return jnp.roll(image[..., row, :] if rows else image, -columns, axis=-1)


def fill_holes(canvas: Canvas, reach: int) -> Canvas:
    """Give an empty pixel the value of the nearest drawn one within `reach` pixels, trying its own row first."""
    for _ in range(reach):
        for rows, columns in ((0, 1), (1, 0)):
            beside = jnp.minimum(shifted(canvas, rows, columns), shifted(canvas, -rows, -columns))
            canvas = jnp.where(jnp.isfinite(canvas), canvas, beside)
    return canvas
