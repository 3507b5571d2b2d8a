"""What rain and fog do to a sweep, and the words for a street."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lidarverse_jax.streets.road import Street, between

WEATHER = {
    "clear": ("clear", "clear weather", "sunny", "dry", "a clear day", "dry road"),
    "rain": ("rain", "raining", "rainy", "heavy rain", "a rainy day", "wet road", "in the rain", "a downpour"),
    "fog": ("fog", "foggy", "dense fog", "a foggy day", "mist", "in fog", "low visibility"),
}
_PLACES = (
    ("a narrow street", "a wide road"),
    ("few buildings", "lined with buildings"),
    ("few trees", "lined with trees"),
)
PHRASES = tuple(phrase for group in (*WEATHER.values(), *_PLACES) for phrase in group)


def in_weather(street: Street, kind: Array | int, strength: Array | float = 0.75) -> Street:
    """`kind` counts in `WEATHER`, and `strength` is from 0 to 1."""
    return street._replace(rain=jnp.float32(strength * (kind == 1)), fog=jnp.float32(strength * (kind == 2)))


def attenuation(
    street: Street, range_m: Float[Array, "h w"], is_ground: Bool[Array, "h w"]
) -> tuple[Float[Array, "h w"], Float[Array, "h w"]]:
    """The chance that the weather takes each return, and the share of its intensity that is left.

    A wet road mirrors the beam away, and more so the farther it is. Fog hides whatever is beyond the visibility.
    """
    wet_reach_m = jnp.where(is_ground, between(street.rain, 22, 7), between(street.rain, 90, 45))
    reach_m = jnp.where(street.rain > 0, wet_reach_m, jnp.where(street.fog > 0, between(street.fog, 45, 15), jnp.inf))
    spent = jnp.minimum(range_m, 1e3) / reach_m
    return jnp.clip((spent - 0.9) / 0.2, 0, 1) + 0.02 * street.rain, jnp.exp(-spent)


def caption(street: Street, key: Array) -> Int[Array, " 4"]:
    """Places in `PHRASES`, or -1: the weather in any of its words, and some of what stands out about the place."""
    kind, counts = (street.rain > 0) + 2 * (street.fog > 0), np.array([len(words) for words in WEATHER.values()])
    luck = jax.random.uniform(key, (1 + len(_PLACES),))
    words = (jnp.cumsum(counts) - counts)[kind] + (luck[0] * jnp.asarray(counts)[kind]).astype(int)
    traits = jnp.array([3 * street.lanes - 4, (street.built - 0.5) / 0.4, (street.wooded - 0.18) / 0.27])
    told = ((traits < 0) | (traits > 1)) & (luck[1:] < 0.5)
    return jnp.append(words, jnp.where(told, counts.sum() + 2 * np.arange(len(_PLACES)) + (traits > 1), -1))
