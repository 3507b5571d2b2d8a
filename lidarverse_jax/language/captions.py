"""A caption as the tokens that the DiT cross-attends to."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors
from jaxtyping import Float

from lidarverse_data.errors import InputError, optional, reading
from lidarverse_jax.models.config import ModelConfig

Embeddings = Float[np.ndarray, "tokens width"]
Text = str | Embeddings

MAX_CHARACTERS = 10_000
_FILES = "onnx/model.onnx", "tokenizer.json"


def phrases(caption: str) -> list[str]:
    return [" ".join(part.split()) for part in re.split(r"[;\n]|[.,](?!\d)", caption) if part.strip()]


def _sentence_encoder(source: str) -> Callable[[str], Embeddings]:
    """One token for each phrase: the mean of its words' states, with a mean square of 1."""
    onnxruntime, tokenizers = (optional(name, "text", "A caption") for name in ("onnxruntime", "tokenizers"))
    with reading(source, f"a folder or a Hugging Face repository with {' and '.join(_FILES)}"):
        from huggingface_hub import hf_hub_download

        weights, vocabulary = (
            Path(source, name) if Path(source).is_dir() else hf_hub_download(source, name) for name in _FILES
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # a pool of its own would spin on the cores that JAX uses
        network = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        tokenizer = tokenizers.Tokenizer.from_file(str(vocabulary))
        tokenizer.padding = None
        encode = tokenizer.compile().encode

    @functools.lru_cache(maxsize=4096)
    def embed(phrase: str) -> Float[np.ndarray, " width"]:
        words = encode(phrase)
        given = {"input_ids": words.ids, "attention_mask": words.attention_mask, "token_type_ids": words.type_ids}
        states = network.run(None, {own.name: np.array([given[own.name]], np.int64) for own in network.get_inputs()})[0]
        mean = states[0].mean(axis=0)
        return mean / np.sqrt(np.mean(mean**2))

    return lambda caption: np.array([embed(phrase) for phrase in phrases(caption)])


def _table(file: str) -> Callable[[str], Embeddings]:
    def look_up(caption: str) -> Embeddings:
        with reading(file, f"a safetensors file with the embeddings of {caption!r} under that name"):
            return safetensors.safe_open(file, "numpy").get_tensor(caption)

    return look_up


@functools.cache
def _encoder(source: str) -> Callable[[str], Embeddings]:
    return _table(source) if source.endswith(".safetensors") else _sentence_encoder(source)


def embedded(config: ModelConfig, *texts: Text | None) -> Embeddings:
    """Captions or precomputed embeddings, one after the other, padded with zeros. All zeros is no text."""
    if config.text is None or config.dit is None:
        raise InputError("The model was not trained on text, so it cannot follow a caption. Leave it out, or use mini.")
    width, parts = config.dit.text_width, []
    for text in texts:
        if isinstance(text, str) and len(text) > MAX_CHARACTERS:
            raise InputError(f"Got a caption of {len(text)} characters; expected at most {MAX_CHARACTERS}.")
        if isinstance(text, str):
            text = _encoder(config.text.encoder)(text) if phrases(text) else None
        if text is not None:
            parts.append(part := np.asarray(text, np.float32))
            if part.shape[1:] != (width,) or not np.isfinite(part).all():
                raise InputError(f"Got embeddings of shape {part.shape}; expected rows of {width} finite numbers.")
    tokens = np.concatenate([np.zeros((0, width), np.float32), *parts])
    if len(tokens) > config.text.tokens:
        raise InputError(f"The text has {len(tokens)} phrases; expected at most {config.text.tokens}. Shorten it.")
    return np.pad(tokens, ((0, config.text.tokens - len(tokens)), (0, 0)))
