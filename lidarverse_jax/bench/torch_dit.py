"""The DiT's peer: its cached calls in plain eager PyTorch. Like ours, it skips the idle cross-attention."""

from typing import Any

import jax
import numpy as np
import torch
from einops import rearrange
from torch.nn import functional

from lidarverse_jax.models.dit import DiTConfig

Past = list[tuple[torch.Tensor, torch.Tensor]]  # each layer's keys and values, (heads, tokens, d)


def _rms(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x.float(), gain.shape, gain.float(), 1e-6)


def _layer_norm(x: torch.Tensor, shift: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x.float(), x.shape[-1:], eps=1e-6) * (1 + scale) + shift


class TorchDiT:
    def __init__(self, config: DiTConfig, params: dict[str, Any]) -> None:
        self.config, self.dtype = config, getattr(torch, config.dtype)
        self.device = torch.device("cuda" if jax.default_backend() == "gpu" else "cpu")
        blocks = {name: part for name, part in params["blocks"].items() if not name.startswith("cross")}
        self.ends = jax.tree.map(self.tensor, {name: part for name, part in params.items() if name != "blocks"})
        self.layers = [
            {
                name: jax.tree.map(lambda x, i=i, wide="modulation" in name: self.tensor(x[i], wide), part)
                for name, part in blocks.items()
            }
            for i in range(config.depth)
        ]

    def tensor(self, array: Any, wide: bool = True) -> torch.Tensor:
        return torch.from_numpy(np.array(array, np.float32)).to(self.device, torch.float32 if wide else self.dtype)

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def _angles(self, first: int, frames: int, rows: int, columns: int) -> torch.Tensor:
        c, head, parts = self.config, self.config.width // self.config.heads, []
        sides = zip((rows, columns), c.patch, c.rope_grid or (rows, columns), strict=True)
        axes = first + np.arange(frames), *(np.arange(0, side, patch) * span / side for side, patch, span in sides)
        grid = torch.meshgrid(*map(self.tensor, axes), indexing="ij")
        sizes = head - 4 * (head // 6), 2 * (head // 6), 2 * (head // 6)
        for position, size, ratio in zip(grid, sizes, c.rope_extrapolation, strict=True):
            exponent = (torch.arange(0, size, 2, device=self.device) / size).bfloat16().float()
            parts.append(position.reshape(-1, 1) * (10_000 * ratio ** (size / (size - 2))) ** -exponent)
        return torch.cat(parts, dim=-1)

    @torch.inference_mode()
    def __call__(self, inputs: torch.Tensor, sigma: float, sensor: int, first: int, past: Past) -> tuple[Any, Past]:
        """`inputs` is (frames, rows, columns, all input channels). Also returns the past followed by these frames."""
        c, ends, (i, j), (frames, rows, columns, _) = self.config, self.ends, self.config.patch, inputs.shape
        time = (c.time_scale * torch.tensor(1000 * sigma, device=self.device).to(self.dtype).float()).to(self.dtype)
        phase = time.float() * 10_000 ** -(torch.arange(c.width // 2, device=self.device) / (c.width // 2))
        sinusoid = torch.cat([phase.cos(), phase.sin()]).to(self.dtype).float()
        shared = functional.silu(sinusoid @ ends["time_in"]["kernel"]) @ ends["time_out"]["kernel"]
        embedding = functional.silu(_rms(sinusoid, ends["time_norm"]["scale"]) + ends["sensor_embedding"][sensor])
        angles = self._angles(first, frames, rows, columns)
        cos, sin = angles.cos(), angles.sin()

        def modulation(own: dict[str, Any]) -> torch.Tensor:
            values = embedding @ own["down"]["kernel"] @ own["up"]["kernel"]
            return (values + shared[: len(values)]).reshape(-1, c.width)

        def rotated(u: torch.Tensor) -> torch.Tensor:
            a, b = u.chunk(2, dim=-1)
            return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1).to(self.dtype)

        patches = rearrange(inputs.to(self.dtype), "t (h i) (w j) c -> (t h w) (c i j)", i=i, j=j)
        x, present = patches @ ends["embed"]["kernel"].to(self.dtype), []
        for number, layer in enumerate(self.layers):
            own, (shift, scale, gate) = layer["self_attention"], modulation(layer["self_modulation"]).to(self.dtype)
            h = _layer_norm(x, shift, scale).to(self.dtype)
            q, k, v = (rearrange(h @ own[name]["kernel"], "s (n d) -> n s d", n=c.heads) for name in "qkv")
            q, k = rotated(_rms(q, own["q_norm"]["scale"])), rotated(_rms(k, own["k_norm"]["scale"]))
            if past:
                k, v = torch.cat([past[number][0], k], dim=1), torch.cat([past[number][1], v], dim=1)
            present.append((k, v))
            attended = functional.scaled_dot_product_attention(q[None], k[None], v[None])[0]
            x = x + gate * (rearrange(attended, "n s d -> s (n d)") @ own["out"]["kernel"])
            shift, scale, gate = modulation(layer["mlp_modulation"]).to(self.dtype)
            hidden = functional.gelu(_layer_norm(x, shift, scale).to(self.dtype) @ layer["mlp_up"]["kernel"])
            x = x + gate * (hidden @ layer["mlp_down"]["kernel"])
        out = _layer_norm(x, *modulation(ends["head_modulation"])) @ ends["head"]["kernel"]
        return rearrange(out, "(t h w) (i j c) -> t (h i) (w j) c", t=frames, h=rows // i, i=i, j=j), present

    def block(self, inputs: torch.Tensor, sigmas: list[float], sensor: int, first: int, past: Past, keep: int) -> Past:
        """A call at each noise level, the last of which commits. It keeps the first frame and the newest."""
        for sigma in sigmas:
            present = self(inputs, sigma, sensor, first, past)[1]
        frame = inputs.shape[1] * inputs.shape[2] // (self.config.patch[0] * self.config.patch[1])

        def trimmed(u: torch.Tensor) -> torch.Tensor:
            return torch.cat([u[:, :frame], u[:, frame:][:, (1 - keep) * frame :]], dim=1)

        kept = [(trimmed(k), trimmed(v)) for k, v in present]
        self.wait()
        return kept
