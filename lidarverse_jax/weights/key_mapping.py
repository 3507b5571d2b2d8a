"""The authors' tensor names and layouts, as ours. Sizes are read from the tensors, which cannot be out of date."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from lidarverse_jax.models.dit import DiTConfig
from lidarverse_jax.models.tokenizer import TokenizerConfig
from lidarverse_jax.weights.package import STACKED, Tensor

Tensors = Mapping[str, Tensor]
Layout = Callable[[np.ndarray], np.ndarray]


def _same(x: np.ndarray) -> np.ndarray:
    return x


def _kernel(x: np.ndarray) -> np.ndarray:
    """From (out, in), or a convolution's (out, in, row, column), to (row column in, out)."""
    return np.moveaxis(x, 1, -1).reshape(len(x), -1).T


# Each rule is a pattern for their name, a template for ours (None drops the tensor), and the change of layout.
Rule = tuple[str, str | None, Layout]

_BLOCK = r"(encoder|decoder)\.(spatial|temporal)_(\d+)\.(\d+)\."
_TOKENIZER_RULES: list[Rule] = [
    (r"coords", None, _same),
    (r"encoder\.tokenizer\.0\.weight", "params/embed/kernel", _kernel),
    (r"encoder\.merge_(\d+)\.1\.weight", r"params/encoder/merge\1/kernel", _kernel),
    (r"encoder\.head\.0\.scale", "params/encoder/norm/scale", _same),
    (r"encoder\.head\.1\.weight", "params/to_moments/kernel", _kernel),
    (r"((?:post_)?quant)_conv\.weight", r"params/\1/kernel", _kernel),
    (r"((?:post_)?quant)_conv\.bias", r"params/\1/bias", _same),
    (r"decoder\.stem\.1\.weight", "params/stem/kernel", _kernel),
    (r"decoder\.expand_(\d+)\.linear\.weight", r"params/decoder/expand\1/kernel", _kernel),
    (r"decoder\.detokenizer\.0\.scale", "params/decoder/norm/scale", _same),
    (r"decoder\.detokenizer\.1\.weight", "params/head/kernel", _kernel),
    (_BLOCK + r"\w+_attn\.norm\.scale", r"params/\1/\2\3_\4/norm/scale", _same),
    (_BLOCK + r"\w+_attn\.(qkv|out)_proj\.weight", r"params/\1/\2\3_\4/\5/kernel", _kernel),
    (_BLOCK + r"residual_attn\.scale", r"params/\1/\2\3_\4/log_temperature", np.ravel),
    (_BLOCK + r"residual_attn\.rope\.freqs_h", r"tables/\1/\2\3_\4/row_frequency", _same),
    (_BLOCK + r"residual_attn\.rope\.freqs_w", r"tables/\1/\2\3_\4/column_frequency", _same),
    (_BLOCK + r"\w*ffn\.norm\.scale", r"params/\1/\2\3_\4_mlp/norm/scale", _same),
    (_BLOCK + r"\w*ffn\.gegelu\.weight", r"params/\1/\2\3_\4_mlp/up/kernel", _kernel),
    (_BLOCK + r"\w*ffn\.linear\.weight", r"params/\1/\2\3_\4_mlp/down/kernel", _kernel),
    (r"latent_(mean|std)", r"tables/latent_\1", np.ravel),
]

_LAYER, _OURS = r"net\.blocks\.(\d+)\.", STACKED.removeprefix("dit/")
_DIT_RULES: list[Rule] = [
    (r"logvar\..*|net\.accum_.*|net\.pos_embedder\..*|.*_extra_state", None, _same),
    (r"net\.x_embedder\.proj\.1\.weight", "params/embed/kernel", _kernel),
    (r"net\.t_embedder\.1\.linear_1\.weight", "params/time_in/kernel", _kernel),
    (r"net\.t_embedder\.1\.linear_2\.weight", "params/time_out/kernel", _kernel),
    (r"net\.t_embedding_norm\.weight", "params/time_norm/scale", _same),
    (r"net\.dataset_embed\.weight", "params/sensor_embedding", _same),
    (r"net\.final_layer\.adaln_modulation\.1\.weight", "params/head_modulation/down/kernel", _kernel),
    (r"net\.final_layer\.adaln_modulation\.2\.weight", "params/head_modulation/up/kernel", _kernel),
    (r"net\.final_layer\.linear\.weight", "params/head/kernel", _kernel),
    (_LAYER + r"(self|cross)_attn\.(q|k|v|out)(?:put)?_proj\.weight", _OURS + r"\2_attention/\3/kernel/\1", _kernel),
    (_LAYER + r"(self|cross)_attn\.([qk]_norm)\.weight", _OURS + r"\2_attention/\3/scale/\1", _same),
    (_LAYER + r"mlp\.layer1\.weight", _OURS + r"mlp_up/kernel/\1", _kernel),
    (_LAYER + r"mlp\.layer2\.weight", _OURS + r"mlp_down/kernel/\1", _kernel),
    (_LAYER + r"adaln_modulation_(self|cross|mlp)\w*\.1\.weight", _OURS + r"\2_modulation/down/kernel/\1", _kernel),
    (_LAYER + r"adaln_modulation_(self|cross|mlp)\w*\.2\.weight", _OURS + r"\2_modulation/up/kernel/\1", _kernel),
]


def _converted(tensor: Tensor, layout: Layout, dtype: Any) -> Tensor:
    shape = layout(np.broadcast_to(np.False_, tensor.shape)).shape
    return Tensor(shape, lambda: layout(tensor.read().astype(dtype)))


def _renamed(theirs: Tensors, rules: list[Rule], network: str, dtype: Any) -> dict[str, Tensor]:
    ours = {}
    for key, tensor in theirs.items():
        for pattern, template, layout in rules:
            if match := re.fullmatch(pattern, key):
                if template:
                    ours[f"{network}/{match.expand(template)}"] = _converted(tensor, layout, dtype)
                break
        else:
            ours[key] = tensor  # the check against the architecture names it
    return ours


def map_tokenizer(theirs: Tensors, description: Mapping[str, Any]) -> tuple[TokenizerConfig, dict[str, Tensor]]:
    """`theirs` holds the keys of `ckpt.pt`, and `latent_mean` and `latent_std`. `description` is their config.json."""
    last = sum(".merge_" in key for key in theirs)

    def by_stage(key: str) -> str:
        return re.sub(r"mid_(spatial|temporal)", rf"\1_{last}", re.sub(r"^network\.|(down|up)_levels\.", "", key))

    ours = _renamed(
        {by_stage(key): tensor for key, tensor in theirs.items()}, _TOKENIZER_RULES, "tokenizer", np.float32
    )

    def shape(name: str) -> tuple[int, ...]:
        return ours[f"tokenizer/params/{name}"].shape

    def depths(kind: str) -> tuple[int, ...]:
        pattern = rf"tokenizer/params/encoder/{kind}(\d+)_\d+/qkv/kernel"
        stages = [int(match[1]) for name in ours if (match := re.fullmatch(pattern, name))]
        return tuple(stages.count(stage) for stage in range(last + 1))

    width, _, patch, _ = theirs["network.encoder.tokenizer.0.weight"].shape
    config = TokenizerConfig(
        width=width,
        spatial_depths=depths("spatial"),
        temporal_depths=depths("temporal"),
        heads=tuple(shape(f"encoder/spatial{stage}_0/log_temperature")[0] for stage in range(last + 1)),
        window=tuple(description.get("window_size", TokenizerConfig.window)),
        patch=patch,
        mlp_ratio=shape("encoder/spatial0_0_mlp/down/kernel")[0] // width,
        latent_channels=shape("stem/kernel")[0],
        base_resolution=tuple(description.get("base_resolution", TokenizerConfig.base_resolution)),
    )
    return config, ours


def map_dit(theirs: Tensors, description: Mapping[str, Any]) -> tuple[DiTConfig, dict[str, Tensor]]:
    """`theirs` is the `model` entry of `ema_model.pt`. Weights are rounded to bfloat16, as the authors load them."""
    ours = _renamed(theirs, _DIT_RULES, "dit", jnp.bfloat16)

    def shape(name: str) -> tuple[int, ...]:
        return ours[f"dit/params/{name}"].shape

    (width, outputs), (rows, columns) = shape("head/kernel"), description.get("patch_spatial", DiTConfig.patch)
    ratios = zip("thw", DiTConfig.rope_extrapolation, strict=True)
    time, height, across = (float(description.get(f"rope_{axis}_extrapolation_ratio", usual)) for axis, usual in ratios)
    config = DiTConfig(
        width=width,
        depth=sum(name.startswith(f"{STACKED}mlp_up/") for name in ours),
        heads=width // shape("blocks/self_attention/q_norm/scale/0")[0],
        mlp_ratio=shape("blocks/mlp_up/kernel/0")[1] // width,
        modulation_rank=shape("head_modulation/down/kernel")[1],
        latent_channels=outputs // (rows * columns),
        patch=(rows, columns),
        text_width=shape("blocks/cross_attention/k/kernel/0")[0],
        sensors=shape("sensor_embedding")[0],
        rope_extrapolation=(time, height, across),
        time_scale=description.get("timestep_scale", DiTConfig.time_scale),
    )
    return config, ours


def map_cosmos(archive: Mapping[str, Any]) -> dict[str, Tensor]:
    """Cosmos-Predict2 has the same names. Its input and output layers, text projection and average are dropped."""
    theirs = {f"net.{key.removeprefix('net.')}": value for key, value in archive.get("model", archive).items()}
    kept = {
        key: x for key, x in theirs.items() if key.startswith(("net.blocks.", "net.t_embed")) and isinstance(x, Tensor)
    }
    return _renamed(kept, _DIT_RULES, "dit", np.float32)
