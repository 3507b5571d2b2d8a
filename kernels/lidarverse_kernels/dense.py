"""Attention of every query to every key: cuDNN on NVIDIA GPUs, splash attention on TPUs, and XLA elsewhere."""

import math
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp

from lidarverse_kernels import devices

Implementation = Literal["xla", "cudnn", "splash"]

_LANES = 128  # a TPU's blocks come in multiples of this
_RESIDUAL = "dense_attention"


def attention_saveable(primitive: Any, *_: Any, **params: Any) -> bool:
    """A policy for `jax.checkpoint` under which no fused attention kernel runs twice."""
    return primitive.name.startswith("dot_product_attention_fwd") or params.get("name") == _RESIDUAL


def _xla(q: jax.Array, k: jax.Array, v: jax.Array, key_count: jax.Array | None, scale: float) -> jax.Array:
    q_flat, k_flat, v_flat = (jax.lax.collapse(x, 0, 2) for x in (q, k, v))
    logits = scale * jnp.einsum("nqd,nkd->nqk", q_flat, k_flat, preferred_element_type=jnp.float32)
    if key_count is not None:
        logits += jnp.where(jnp.arange(k.shape[2]) < key_count, 0, -1e30)
    return jnp.einsum("nqk,nkd->nqd", jax.nn.softmax(logits).astype(v.dtype), v_flat).reshape(q.shape)


def _cudnn(q: jax.Array, k: jax.Array, v: jax.Array, key_count: jax.Array | None, scale: float) -> jax.Array:
    # cuDNN wants the heads after the tokens. As examples of one head each, they are there with no copy.
    q_flat, k_flat, v_flat = (x.reshape(-1, x.shape[2], 1, x.shape[3]) for x in (q, k, v))
    query_counts = key_counts = None
    if key_count is not None:  # one array, so that `vmap` batches both
        query_counts, key_counts = jnp.tile(jnp.array([[q.shape[2]], [key_count]], jnp.int32), len(q_flat))
    return jax.nn.dot_product_attention(
        q_flat,
        k_flat,
        v_flat,
        scale=scale,
        query_seq_lengths=query_counts,
        key_value_seq_lengths=key_counts,
        implementation="cudnn",
    ).reshape(q.shape)


def _splash(q: jax.Array, k: jax.Array, v: jax.Array, key_count: jax.Array | None, scale: float) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Pallas is slow to import

    heads, queries, keys = q.shape[0] * q.shape[1], q.shape[2], k.shape[2]
    down, across = math.gcd(queries, 512), math.gcd(keys, 512)
    blocks = splash.BlockSizes(down, across, block_q_dkv=down, block_kv_dkv=across, block_q_dq=down, block_kv_dq=across)
    mask = splash.MultiHeadMask([splash.FullMask((queries, keys))] * heads)
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=blocks, residual_checkpoint_name=_RESIDUAL)
    segments = None
    if key_count is not None:
        segments = splash.SegmentIds(jnp.zeros(queries, jnp.int32), (jnp.arange(keys) >= key_count).astype(jnp.int32))
    scaled = (q.astype(jnp.float32) * scale).astype(q.dtype)
    return kernel(*(jax.lax.collapse(x, 0, 2) for x in (scaled, k, v)), segment_ids=segments).reshape(q.shape)


def _best(q: jax.Array, k: jax.Array) -> Implementation:
    queries, keys, dim = q.shape[2], k.shape[2], q.shape[3]
    if devices.platform() == "tpu" and queries % _LANES == keys % _LANES == dim % 64 == 0:
        return "splash"
    fits = q.dtype in (jnp.bfloat16, jnp.float16) and dim <= 128 and dim % 8 == queries % 2 == keys % 2 == 0
    return "cudnn" if fits and devices.compute_capability() >= 8 else "xla"


def dense_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    key_count: jax.Array | None = None,
    scale: float | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Softmax attention with float32 logits. The keys and values are read where they lie.

    Args:
        q: (batch, heads, queries, head_dim).
        k, v: (batch, heads, keys, head_dim), of the same type.
        key_count: a positive scalar. Only that many leading keys are seen; the rest must still be finite.
        scale: the factor on the logits; `None` is `head_dim ** -0.5`.
        implementation: a named one runs or raises. `None` is the best that fits the device, shapes and type.
    """
    if implementation not in (*get_args(Implementation), None):
        raise ValueError(f"implementation is {implementation!r}; expected None or one of {get_args(Implementation)}")
    attend = {"xla": _xla, "cudnn": _cudnn, "splash": _splash}[implementation or _best(q, k)]
    return attend(q, k, v, key_count, q.shape[-1] ** -0.5 if scale is None else scale)
