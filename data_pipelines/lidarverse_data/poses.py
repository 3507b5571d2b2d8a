"""Rigid transforms, written against the array's own namespace so that they serve NumPy and `jax.numpy`.

Products are spelt out as sums: a matrix product would run at reduced precision on a GPU or TPU.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

type Array = Any  # of NumPy or JAX
type Pose = Float[Array, "*#batch 4 4"]
type Vector = Float[Array, "*#batch 3"]
type Components = tuple[Array, Array, Array]  # x, y and z apart, which is how XLA vectorises them on a CPU


def namespace(*arrays: Array) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, else NumPy."""
    spaces = [array.__array_namespace__() for array in arrays if hasattr(array, "__array_namespace__")]
    return next((xp for xp in spaces if xp.__name__ != "numpy"), np)


def components(vector: Vector | Components) -> Components:
    return vector if isinstance(vector, tuple) else (vector[..., 0], vector[..., 1], vector[..., 2])


def _formed_like(given: Vector | Components, parts: Sequence[Array]) -> Any:
    return tuple(parts) if isinstance(given, tuple) else namespace(*parts).stack(parts, axis=-1)


def dot(a: Vector | Components, b: Vector | Components) -> Float[Array, "..."]:
    (ax, ay, az), (bx, by, bz) = components(a), components(b)
    return ax * bx + ay * by + az * bz


def rotate(b_from_a: Pose, vector_a: Vector | Components) -> Any:
    """Like the transforms below, it returns components if it is given them."""
    return _formed_like(vector_a, [dot(b_from_a[..., i, :3], vector_a) for i in range(3)])


def transform(b_from_a: Pose, point_a: Vector | Components) -> Any:
    return _formed_like(point_a, [dot(b_from_a[..., i, :3], point_a) + b_from_a[..., i, 3] for i in range(3)])


def compose(c_from_b: Pose, b_from_a: Pose) -> Pose:
    return sum(c_from_b[..., :, i, None] * b_from_a[..., None, i, :] for i in range(4))


def rigid(rotation: Float[Array, "*batch 3 3"], translation: Vector) -> Pose:
    xp = namespace(rotation, translation)
    top = xp.concatenate([rotation, translation[..., None]], axis=-1)
    bottom = xp.zeros_like(top[..., :1, :]) + xp.asarray([0, 0, 0, 1], dtype=top.dtype)
    return xp.concatenate([top, bottom], axis=-2)


def invert(b_from_a: Pose) -> Pose:
    transposed = namespace(b_from_a).swapaxes(b_from_a, -1, -2)
    return rigid(transposed[..., :3, :3], -rotate(transposed, b_from_a[..., :3, 3]))


def from_euler(position_m: Vector, yaw_rad: Array, pitch_rad: Array = 0.0, roll_rad: Array = 0.0) -> Pose:
    """The pose with rotation Rz(yaw) Ry(pitch) Rx(roll)."""
    xp = namespace(position_m, yaw_rad)
    zero = xp.zeros_like(position_m[..., 0])
    (cy, sy), (cp, sp), (cr, sr) = ((xp.cos(a + zero), xp.sin(a + zero)) for a in (yaw_rad, pitch_rad, roll_rad))
    rows = [
        [cy * cp, cy * sp * sr - sy * cr, cy * sp * cr + sy * sr],
        [sy * cp, sy * sp * sr + cy * cr, sy * sp * cr - cy * sr],
        [-sp, cp * sr, cp * cr],
    ]
    return rigid(xp.stack([xp.stack(row, axis=-1) for row in rows], axis=-2), position_m)


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """From the highest power down."""
    return functools.reduce(lambda total, term: total * x + term, coefficients)


def sine_cosine(angle: Array) -> tuple[Array, Array]:
    """Within a quarter turn, series are exact in float32, and on a CPU several times as fast as XLA's functions."""
    xp = namespace(angle)
    if angle.dtype != xp.float32:
        return xp.sin(angle), xp.cos(angle)
    sine, cosine = ([(-1) ** (n // 2) / math.factorial(n) for n in range(top, -1, -2)] for top in (11, 12))
    return angle * polynomial(sine, angle * angle), polynomial(cosine, angle * angle)


def transform_partly(motion: Pose, fraction: Float[Array, "..."], point: Vector | Components) -> Any:
    """Apply a fraction of a motion: that share of its rotation angle, then that share of its translation."""
    xp = namespace(motion, fraction)
    skew = [(motion[..., j, i] - motion[..., i, j]) / 2 for i, j in ((1, 2), (2, 0), (0, 1))]
    sine = xp.sqrt(sum(part * part for part in skew))
    cosine = (motion[..., 0, 0] + motion[..., 1, 1] + motion[..., 2, 2] - 1) / 2
    axis = [part / xp.maximum(sine, 1e-12) for part in skew]
    half_angle = fraction * (xp.atan2(sine, cosine) / 2)

    def turned(v: Any) -> list[Array]:
        return [axis[i] * v[j] - axis[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))]

    # Rodrigues' formula in half angles, where 1 - cos does not cancel.
    (s, c), p = sine_cosine(half_angle), components(point)
    once = turned(p)
    twice = turned(once)
    moved = [p[i] + 2 * s * (c * once[i] + s * twice[i]) + fraction * motion[..., i, 3] for i in range(3)]
    return _formed_like(point, moved)


def part_of(motion: Pose, fraction: Float[Array, "..."] | float) -> Pose:
    """The transform that `transform_partly` applies."""
    xp = namespace(motion)
    share = xp.asarray(fraction, dtype=motion.dtype) + xp.zeros_like(motion[..., 0, 0])
    turn = rigid(motion[..., :3, :3], xp.zeros_like(motion[..., :3, 3]))
    axes = transform_partly(turn[..., None, :, :], share[..., None], xp.eye(3, dtype=motion.dtype))
    return rigid(xp.swapaxes(axes, -1, -2), share[..., None] * motion[..., :3, 3])


class Sweep(NamedTuple):
    """Where a sensor is while it turns once."""

    world_from_start: Pose
    end_from_start: Pose | None = None  # None for a scan taken in an instant
