"""`mini`, fine-tuned on your own drives in a quarter of an hour on two cores. With an accelerator, raise the batch."""

from ml_collections import ConfigDict

from lidarverse_configs import mini
from lidarverse_configs._stages import muon


def get_config() -> ConfigDict:
    """The DiT learns from its own estimates, as it meets them in a run. The other networks stay as they are."""
    loss = {"pixel_weight": 10.0, "layout_weight": 1.0, "slope_weight": 0.0, "error_scale": 0.0, "mask_weight": 0.02}
    evidence = {"known_frames": (1, 3, 5, 5), "known_share": 0.9, "unboxed_share": 0.5, "restricted_share": 0.0}
    stage = {
        "objective": mini.flow("resampling:Resampling", sampler=mini.CAUSAL, pure_noise_share=0.5, **loss),
        "examples": mini.clips(9, **mini.LIVE | evidence),
        "steps": 300,
        "batch": 1,
        "optimizer": muon(5e-4, 0.7) | {"warmup_steps": 10},
    }
    settings = {"start": "mini", "model": {}, "checkpoint_every": 100, "log_every": 10}
    return ConfigDict(settings | {"stages": {"adapted": stage}, "order": ("adapted",)})
