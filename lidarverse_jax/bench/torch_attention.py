"""Circular neighbourhood attention as PyTorch's users get it: the kernel's peers.

Each takes arrays of (batch, rows, columns, heads, head_dim). A peer that needs another layout is given it for free.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from einops import rearrange
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

Window = tuple[int, int]
DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
_MOST_DENSE_TOKENS = {"cuda": 2**15, "cpu": 2**13}
_FLEX_TILES = {"cuda": ((4, 16), (8, 16)), "cpu": ((2, 16), (4, 16), (8, 16))}


class Peer(NamedTuple):
    attend: Callable[..., torch.Tensor]
    to_own: Callable[[torch.Tensor], torch.Tensor] = lambda x: x
    to_grid: Callable[[torch.Tensor], torch.Tensor] = lambda x: x


def _sees(query: Any, key: Any, rows: int, columns: int, window: Window) -> torch.Tensor:
    """For (row, column) pairs. A mask cannot count a column twice, so the grid must be as wide as the window."""
    below = key[0] - (query[0] - window[0] // 2).clamp(0, rows - window[0])
    return (below >= 0) & (below < window[0]) & ((key[1] - query[1] + window[1] // 2 + columns) % columns < window[1])


def _natten(shape: tuple[int, ...], window: Window) -> Peer:
    import natten

    halo, columns = window[1] // 2, shape[2]

    def attend(*qkv: torch.Tensor) -> torch.Tensor:
        padded = (torch.cat([x[:, :, columns - halo :], x, x[:, :, :halo]], dim=2) for x in qkv)
        return natten.na2d(*padded, kernel_size=window)[:, :, halo : halo + columns].contiguous()

    return Peer(attend)


def _flex(tile: tuple[int, int], shape: tuple[int, ...], window: Window) -> Peer:
    """Tokens are ordered tile by tile, so that each block of the mask is a compact patch of the grid."""
    (_, rows, columns, _, _), (high, wide) = shape, tile
    if rows % high or columns % wide:
        raise ValueError(f"{rows}x{columns} is no whole number of {high}x{wide} tiles")
    size, across = high * wide, columns // wide

    def place(token: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return token // size // across * high + token % size // wide, token // size % across * wide + token % wide

    def visible(batch: Any, head: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return _sees(place(query), place(key), rows, columns, window)

    tokens = torch.arange(rows * columns, device=DEVICE)
    touched = torch.stack(
        [visible(0, 0, own[:, None], tokens).any(0).view(-1, size).any(1) for own in tokens.split(size)]
    )
    order = touched.int().argsort(dim=1, descending=True, stable=True).int()
    mask = BlockMask.from_kv_blocks(
        touched.sum(1).int()[None, None], order[None, None], BLOCK_SIZE=size, mask_mod=visible
    )
    blocks = "BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"
    options: Any = dict.fromkeys(blocks, size) if DEVICE == "cuda" and size < 128 else None
    torch.compiler.reset()  # or it would stop compiling after a few shapes
    compiled = torch.compile(flex_attention, dynamic=False)
    return Peer(
        functools.partial(compiled, block_mask=mask, kernel_options=options),
        lambda x: rearrange(x, "b (h i) (w j) n d -> b n (h w i j) d", i=high, j=wide),
        lambda x: rearrange(x, "b n (h w i j) d -> b (h i) (w j) n d", i=high, j=wide, w=across),
    )


def _dense(shape: tuple[int, ...], window: Window) -> Peer:
    _, rows, columns, _, _ = shape
    if rows * columns > _MOST_DENSE_TOKENS[DEVICE]:
        raise ValueError(f"a mask over {rows * columns} tokens is too large")
    keys = [
        index.ravel() for index in torch.meshgrid(*(torch.arange(n, device=DEVICE) for n in shape[1:3]), indexing="ij")
    ]
    own = zip(*(index[:, None].split(columns) for index in keys), strict=True)
    mask = torch.cat([_sees(queries, keys, rows, columns, window) for queries in own])
    return Peer(
        functools.partial(functional.scaled_dot_product_attention, attn_mask=mask),
        lambda x: rearrange(x, "b h w n d -> b n (h w) d"),
        lambda x: rearrange(x, "b n (h w) d -> b h w n d", h=rows),
    )


PEERS: dict[str, Callable[[tuple[int, ...], Window], Peer]] = {
    "natten": _natten,
    **{f"flex_{high}x{wide}": functools.partial(_flex, (high, wide)) for high, wide in _FLEX_TILES[DEVICE]},
    "dense": _dense,
}


def contender(peer: Peer, arrays: list[jax.Array], train: bool) -> tuple[Any, Any, Any]:
    """For q, k, v and a cotangent: the call, what waits for it, and what reads its first frame."""
    dtype = getattr(torch, arrays[0].dtype.name)
    *qkv, cotangent = (
        peer.to_own(torch.from_numpy(np.array(x, np.float32)).to(DEVICE, dtype)).contiguous() for x in arrays
    )
    qkv = [x.requires_grad_(train) for x in qkv]

    def run() -> list[torch.Tensor]:
        out = peer.attend(*qkv)
        return [out, *torch.autograd.grad(out, qkv, cotangent)] if train else [out]

    def wait(_: object) -> None:
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return run, wait, lambda results: [peer.to_grid(x.detach()[:1]).float().cpu().numpy() for x in results]
