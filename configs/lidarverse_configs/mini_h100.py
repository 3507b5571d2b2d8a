"""The stages of `mini` for one H100: larger batches, more steps, and products in bfloat16."""

from ml_collections import ConfigDict

from lidarverse_configs import mini

_STEPS_AND_BATCHES = {
    "tokenizer": (12_000, 32),
    "stills": (15_000, 64),
    "chains": (3000, 16),
    "teacher": (2000, 16),
    "causal": (2000, 8),
    "student": (4000, 8),
    "layout": (5000, 256),
    "planner": (6000, 128),
}


def get_config() -> ConfigDict:
    config = mini.get_config().to_dict()
    for name, (steps, batch) in _STEPS_AND_BATCHES.items():
        config["stages"][name] |= {"steps": steps, "batch": batch, "accumulate": 1, "dit_dtype": "bfloat16"}
    config["stages"]["planner"] |= {"stored_examples": 0, "reuse": {"pool_batches": 100, "passes": 5}}
    return ConfigDict(config | {"checkpoint_every": 5000, "validate_every": 5000})
