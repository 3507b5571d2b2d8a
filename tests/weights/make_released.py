"""Writes `released/`: the authors' four packages in miniature, with random weights, through the real `torch.save`.

Run it with PyTorch installed to renew those files. The tests use only `values` and `shapes`.
"""

import collections
import hashlib
import json
import re
import zlib
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
RESOLUTION = [24, 80]


def shapes(part):
    """The released keys, cut to one block in each stack and to a width of a few channels."""
    full, small = json.loads((HERE.parent / "parity/vectors" / part / "keys_full.json").read_text()), {}
    for key, shape in full.items():
        if re.search(r"(spatial|temporal)(_\d)?\.[1-9]\.|blocks\.([2-9]|\d\d)\.", key):
            continue
        if part == "dit":
            special = {390: 18, 128: 4 if "final_layer" in key else 16}
            small[key] = [special.get(side, side // 64 if side > 250 else side) for side in shape]
        elif "rope" in key:
            small[key] = [1, 1 if "spatial_0" in key else 2 if "spatial_1" in key else 4]
        else:
            small[key] = [1, 1] if key.endswith("attn.scale") else [side // 32 or side for side in shape]
    return small


def values(key, shape):
    noise = np.random.default_rng(zlib.crc32(key.encode())).standard_normal(shape, np.float32)
    if "rope" in key:
        return np.round(1 + np.abs(noise))
    return 1 + noise / 10 if len(shape) == 1 and "bias" not in key else noise / np.float32(np.prod(shape[1:])) ** 0.5


def main():
    import torch

    def tensors(part, dtype=torch.float32):
        return collections.OrderedDict((k, torch.tensor(values(k, s)).to(dtype)) for k, s in shapes(part).items())

    def as_views(plain):
        """One shared storage, with offsets and transposed strides."""
        flat, views, start = torch.cat([t.t().reshape(-1) for t in plain.values()]), {}, 0
        for key, tensor in plain.items():
            views[key] = flat[start : start + tensor.numel()].view(tensor.t().shape).t()
            start += tensor.numel()
        return views

    def save(stage, name, description, **contents):
        folder, files = HERE / "released" / f"lidarverse-{name}-pai", {}
        folder.mkdir(parents=True, exist_ok=True)
        for (stem, content), field in zip(contents.items(), ("sha256", "latent_stats_sha256"), strict=False):
            torch.save(content, folder / "exported.tmp")  # so that the archive's root is not named after the file
            file = (folder / "exported.tmp").replace(folder / f"{stem}.pt")
            description[field] = hashlib.sha256(file.read_bytes()).hexdigest()
            files[file.name] = {"sha256": description[field]}
        (folder / "config.json").write_text(
            json.dumps({"stage": stage, "resolution": RESOLUTION, **description}) + "\n"
        )
        return stage, {"directory": folder.name, "files": files}

    statistics = {"mean": torch.tensor([0.1, -0.2]).view(1, 2, 1, 1, 1), "std": torch.tensor([0.8, 1.3])}
    student = {"kv_cache_frames": 5, "num_steps": 2, "condition_vae_cache_frames": 3}
    student["spatial_cache"] = {"voxel_policy": "persistent_static", "voxel_m": 2.0, "static_min_observations": 2}
    extra = {"net.blocks.0.self_attn.q_norm._extra_state": torch.zeros(0, dtype=torch.uint8)}
    packages = [
        save("tokenizer", "tokenizer", {}, ckpt=tensors("tokenizer"), latent_stats=statistics),
        save("stage1", "bidir", {"max_frames": 6}, ema_model={"model": tensors("dit", torch.bfloat16) | extra}),
        save("stage2", "causal", {"window_frames": 21}, ema_model={"model": as_views(tensors("dit"))}),
        save("stage3", "sfdmd", student, ema_model={"model": tensors("dit")}),
    ]
    (HERE / "released/pai_manifest.json").write_text(json.dumps({"packages": dict(packages)}) + "\n")


if __name__ == "__main__":
    main()
