"""A tiny teacher on procedural streets, over an untrained tokenizer. It shows in seconds that training runs."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    model = {
        "sensor": {"name": "debug", "elevation_deg": tuple(6.0 - 2 * row for row in range(16)), "columns": 64},
        "tokenizer": {
            "width": 8,
            "spatial_depths": (0, 1, 1),
            "temporal_depths": (0, 0, 0),
            "heads": (1, 1, 1),
            "window": (3, 5),
            "latent_channels": 4,
            "base_resolution": (16, 64),
        },
        "dit": {
            "width": 32,
            "depth": 2,
            "heads": 1,
            "modulation_rank": 8,
            "latent_channels": 4,
            "text_width": 0,
            "dtype": "float32",
        },
    }
    teacher = {
        "objective": {
            "name": "lidarverse_jax.objectives.flow:Flow",
            "settings": {"sampler": {"steps": 4, "visibility": "bidirectional", "frames": 5}},
        },
        "examples": {
            "name": "lidarverse_jax.training.examples:ConditionedClips",
            "settings": {"frames": 5, "known_frames": (1, 2), "geometry_shares": (1.0, 0.0, 0.0)},
        },
        "steps": 20,
        "batch": 2,
        "optimizer": {"learning_rate": 3e-3},
    }
    stages = {"teacher": teacher}
    return ConfigDict({"model": model, "stages": stages, "order": ("teacher",), "seed": 0, "checkpoint_every": 10})
