"""A procedural clip's caption and motion prompt, looked up on the device so that no batch waits for the host."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from lidarverse_data.errors import InputError
from lidarverse_jax.language.captions import embedded
from lidarverse_jax.language.motion import PHRASINGS, motion_figures
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.streets import weather
from lidarverse_jax.streets.road import Street


def _tokens(config: ModelConfig, phrases: tuple[str, ...], number: Array) -> Float[Array, "*n text_width"]:
    """A number that no phrase has gives zeros, which are no text."""
    each = np.array([embedded(config, phrase) for phrase in phrases])
    if each[:, 1:].any():
        raise InputError(f"{config.text} gives several tokens for a phrase; procedural streets need one for each.")
    return jnp.asarray(each[:, 0]).at[number].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def street_text(
    config: ModelConfig, street: Street, poses: Float[Array, "t 4 4"], key: Array
) -> Float[Array, "tokens text_width"]:
    """The tokens that `embedded` gives for the same words, in another order, which cross-attention cannot tell."""
    assert config.text is not None
    (caption_key, motion_key), look_up = jax.random.split(key), functools.partial(_tokens, config)
    tokens = list(look_up(weather.PHRASES, weather.caption(street, caption_key)))
    if config.text.motion_prompts and len(poses) > 1:
        figures, told = motion_figures(poses, 1 / config.sensor.rate_hz), jax.random.bernoulli(motion_key)
        for (phrase, values), figure in zip(PHRASINGS, figures, strict=True):
            tokens.append(told * look_up(tuple(map(phrase, values)), figure - values.start))
    if len(tokens) > config.text.tokens:
        raise InputError(
            f"A street's text has up to {len(tokens)} phrases, not {config.text.tokens}. Raise text.tokens."
        )
    return jnp.pad(jnp.stack(tokens), ((0, config.text.tokens - len(tokens)), (0, 0)))
