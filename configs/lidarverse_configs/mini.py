"""The shipped model: 32x256, trained on procedural streets with two CPU cores."""

from typing import Any

from ml_collections import ConfigDict


def _muon(learning_rate: float, decay_share: float) -> dict[str, Any]:
    return {
        "kind": "muon",
        "learning_rate": learning_rate,
        "warmup_steps": 40,
        "decay_share": decay_share,
        "weight_decay": 0.01,
    }


def _clips(frames: int, known_frames: tuple[int, ...]) -> dict[str, Any]:
    return {
        "name": "lidarverse_jax.training.examples:ConditionedClips",
        "settings": {
            "frames": frames,
            "known_frames": known_frames,
            "known_share": 0.6,
            "layout_share": (0.9, 0.15),
            "geometry_shares": (0.05, 0.75, 0.2),
            "unboxed_share": 0.5,
            "restricted_share": 0.3,
        },
    }


def get_config() -> ConfigDict:
    model = {
        "sensor": "mini32",
        "tokenizer": {
            "width": 32,
            "spatial_depths": (0, 1, 1),
            "temporal_depths": (0, 0, 0),
            "heads": (1, 2, 4),
            "window": (3, 5),
            "latent_channels": 32,
            "base_resolution": (32, 256),
            "log_variance_bias": -8.0,
            "remat": False,
        },
        "dit": {
            "width": 128,
            "depth": 4,
            "heads": 2,
            "modulation_rank": 32,
            "latent_channels": 32,
            "text_width": 0,
            "sensors": 1,
            "time_scale": 0.01,
            "predicts": "clean",
            "dtype": "float32",
            "remat": False,
        },
        # The newest scan is drawn whole, so the very first block after it follows the commanded motion.
        "cache": {"voxel_m": 0.25, "misses_to_remove": 1, "include_latest": True},
    }
    flow = {"error_in": "clean", "pure_noise_share": 0.25}
    stages = {
        "tokenizer": {
            "objective": {
                "name": "lidarverse_jax.objectives.reconstruction:Reconstruction",
                "settings": {"point_weight": 0.05, "mask_weight": 0.3, "repeat_first": False, "latent_noise": 0.4},
            },
            "examples": {
                "name": "lidarverse_jax.training.examples:RangeClips",
                "settings": {"frames": 1, "layout_share": 0.15, "restricted_share": 0.25},
            },
            "reuse": {"pool_batches": 500, "passes": 5},
            "steps": 14_000,
            "batch": 8,
            "optimizer": _muon(4e-3, 0.6),
        },
        "teacher": {
            "objective": {
                "name": "lidarverse_jax.objectives.flow:Flow",
                "settings": {**flow, "sampler": {"steps": 8, "visibility": "bidirectional", "frames": 5}},
            },
            "examples": _clips(5, (1,)),
            "reuse": {"pool_batches": 250, "passes": 6},
            "steps": 4500,
            "batch": 4,
            "optimizer": _muon(3e-3, 0.2),
        },
        "causal": {
            "objective": {
                "name": "lidarverse_jax.objectives.teacher_forcing:TeacherForcing",
                "settings": {**flow, "sampler": {"steps": 4, "frames": 5}, "history": "block", "sink_gap": 200},
            },
            "examples": _clips(9, (1, 1, 2, 3, 4, 5, 6, 7)),
            "reuse": {"pool_batches": 250, "passes": 6},
            "steps": 7500,
            "batch": 4,
            "optimizer": _muon(2e-3, 0.6),
        },
    }
    order = ("tokenizer", "teacher", "causal")
    return ConfigDict(
        {
            "model": model,
            "stages": stages,
            "order": order,
            "seed": 0,
            "checkpoint_every": 500,
            "log_every": 100,
            "cpu_devices": 2,
        }
    )
