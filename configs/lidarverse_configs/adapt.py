"""`mini`, fine-tuned on your own drives in a quarter of an hour on two cores. With an accelerator, raise the batch."""

from ml_collections import ConfigDict

from lidarverse_configs import mini_next as mini
from lidarverse_configs._stages import muon


def get_config() -> ConfigDict:
    """The DiT learns from its own estimates, as it meets them in a run. The other networks stay as they are."""
    stage = {
        "objective": mini.flow("resampling:Resampling", sampler=mini.CAUSAL, cache_scans=6, layout_weight=1.0),
        "examples": mini.clips(9, known_frames=(1, 3, 5, 5), known_share=0.9, **mini.LIVE | {"restricted_share": 0.0}),
        "steps": 300,
        "batch": 1,
        "optimizer": muon(3e-4, 0.7) | {"warmup_steps": 10},
    }
    settings = {"start": "mini", "model": {}, "checkpoint_every": 50, "log_every": 10}
    return ConfigDict(settings | {"stages": {"adapted": stage}, "order": ("adapted",)})
