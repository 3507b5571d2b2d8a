"""Rigid transforms, written against the array's own namespace so that they serve NumPy and `jax.numpy`.

Products are spelt out as sums: a matrix product would run at reduced precision on a GPU or TPU.
"""

from typing import Any, NamedTuple, TypeAlias

from jaxtyping import Float

Array: TypeAlias = Any  # of NumPy or JAX
Pose: TypeAlias = Float[Array, "*#batch 4 4"]
Vector: TypeAlias = Float[Array, "*#batch 3"]


def namespace(*arrays: Array) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, else NumPy."""
    spaces = [array.__array_namespace__() for array in arrays if hasattr(array, "__array_namespace__")]
    return next((xp for xp in spaces if xp.__name__ != "numpy"), spaces[0])


def components(vector: Vector) -> tuple[Array, Array, Array]:
    return vector[..., 0], vector[..., 1], vector[..., 2]


def dot(a: Vector, b: Vector) -> Float[Array, "..."]:
    return a[..., 0] * b[..., 0] + a[..., 1] * b[..., 1] + a[..., 2] * b[..., 2]


def rotate(b_from_a: Pose, vector_a: Vector) -> Vector:
    xp = namespace(b_from_a, vector_a)
    return xp.stack([dot(b_from_a[..., i, :3], vector_a) for i in range(3)], axis=-1)


def transform(b_from_a: Pose, point_a: Vector) -> Vector:
    xp = namespace(b_from_a, point_a)
    return xp.stack([dot(b_from_a[..., i, :3], point_a) + b_from_a[..., i, 3] for i in range(3)], axis=-1)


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


def transform_partly(motion: Pose, fraction: Float[Array, "..."], point: Vector) -> Vector:
    """Apply a fraction of a motion: that share of its rotation angle, then that share of its translation."""
    xp = namespace(motion, point)
    skew = [(motion[..., j, i] - motion[..., i, j]) / 2 for i, j in ((1, 2), (2, 0), (0, 1))]
    sine = xp.sqrt(sum(part * part for part in skew))
    cosine = (motion[..., 0, 0] + motion[..., 1, 1] + motion[..., 2, 2] - 1) / 2
    axis = [part / xp.maximum(sine, 1e-12) for part in skew]
    half_angle = fraction * (xp.atan2(sine, cosine) / 2)

    def turned(v: Any) -> list[Array]:
        return [axis[i] * v[j] - axis[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))]

    # Rodrigues' formula in half angles, where 1 - cos does not cancel.
    s, c, p = xp.sin(half_angle), xp.cos(half_angle), components(point)
    once = turned(p)
    twice = turned(once)
    moved = [p[i] + 2 * s * (c * once[i] + s * twice[i]) + fraction * motion[..., i, 3] for i in range(3)]
    return xp.stack(moved, axis=-1)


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
