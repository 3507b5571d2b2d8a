"""The shipped model, for two CPU cores. Give it PandaSet, or it trains on procedural streets alone."""

from typing import Any

from ml_collections import ConfigDict

from lidarverse_configs._stages import Stage, muon, small_planner

_EXAMPLES, _OBJECTIVES = "lidarverse_jax.training.examples", "lidarverse_jax.objectives"
_STREETS = {"natural_share": 0.9, "weather_share": 0.2, "swerve_share": 0.3, "trip_share": 0.15, "amid_share": 0.15}
_ALL_SENSORS = 0, 1, 0, 1, 1, 0, 1, 2, 1, 0, 1, 0, 1, 1, 0, 1
CAUSAL = {"steps": 4, "frames": 5, "trained_context_noise": 0.15}
LIVE: dict[str, Any] = {
    "live": True,
    "lead_share": 0.0,
    "rough_share": 0.0,
    "prefill": False,
    "layout_share": (0.85, 0.3),
}
MODEL = {
    "sensor": "mini64",
    "more_sensors": ("mini32", "mini128"),
    "tokenizer": {
        "width": 64,
        "patch": 4,
        "spatial_depths": (2,),
        "temporal_depths": (0,),
        "heads": (0,),
        "latent_channels": 16,
        "log_variance_bias": -10.0,
        "intensity": True,
        "centred": True,
        "remat": False,
    },
    "dit": {
        "width": 160,
        "depth": 6,
        "heads": 4,
        "patch": (2, 4),
        "attention_groups": 8,
        "directions": True,
        "detail_width": 48,
        "modulation_rank": 32,
        "latent_channels": 16,
        "text_width": 0,
        "ego_state": True,
        "rope_grid": (8, 32),
        "time_scale": 0.01,
        "predicts": "clean",
        "dtype": "float32",
        "saved": "everything",
    },
    "conventions": {"actor_layer": True},
    # The newest scan is drawn whole, so the very first block after it follows the commanded motion.
    "cache": {"voxel_m": 0.25, "misses_to_remove": 1, "include_latest": True},
}


def clips(frames: int, **changes: Any) -> dict[str, Any]:
    settings = {
        "frames": frames,
        "known_frames": (1,),
        "known_share": 0.5,
        "layout_share": (0.7, 0.3),
        "geometry_shares": (0.03, 0.77, 0.2),
        "source_share": 0.25,
        "lead_share": 0.7,
        "rough_share": 0.5,
        "per_clip": True,
        "prefill": True,
        "unboxed_share": 0.3,
        "restricted_share": 0.3,
        "unshaded_share": 0.1,
        "unmapped_share": 0.25,
        "text_dropout": 0.5,
        "pixels": True,
        "shaped_share": 0.15,
    }
    return {"name": f"{_EXAMPLES}:ConditionedClips", "settings": settings | changes}


def flow(name: str, **changes: Any) -> dict[str, Any]:
    settings = {
        "error_in": "clean",
        "pure_noise_share": 0.25,
        "pixel_weight": 30.0,
        "layout_weight": 5.0,
        "slope_weight": 1.0,
        "error_scale": 0.04,
        "intensity_weight": 0.2,
    }
    return {"name": f"{_OBJECTIVES}.{name}", "settings": settings | changes}


def _world(steps: int, batch: int, learning_rate: float, decay_share: float, recorded: float = 0.0) -> Stage:
    return {
        "steps": steps,
        "batch": batch,
        "accumulate": 0,
        "optimizer": muon(learning_rate, decay_share) | {"warmup_steps": 50, "weight_decay": 0.05},
        "streets": _STREETS | {"share": 1 - recorded},
        "sensor_turns": (0, 1, 1),  # a coarse scan shows as much of a street for a quarter of the work
        "reuse": {"pool_batches": 120, "passes": 3},
    }


def _world_stages() -> dict[str, Stage]:
    alone = {"steps": 4, "visibility": "bidirectional", "frames": 2}
    known = 1, 1, 2, 3, 4, 5, 6, 7
    evidence = {"known_frames": (1, 2, 4, 5, 6, 8, 8, 9, 10, 12), "known_share": 0.6}
    return {
        # Single scans come first: for the same work they show far more streets than clips do.
        "stills": _world(8000, 12, 2e-3, 0.0)
        | {
            "objective": flow("flow:Flow", sampler=alone),
            "examples": clips(1, known_share=0.0, geometry_shares=(0.35, 0.5, 0.15), lead_share=1.0),
            "streets": _STREETS | {"share": 0.98, "weather_share": 0.0},
            "reuse": {"pool_batches": 240, "passes": 5},
        },
        # Each is then made from the model's own earlier ones, as if they were a long run's.
        "chains": _world(2000, 2, 1.5e-3, 0.0)
        | {
            "model": {"dit": {"text_width": 384}, "text": {"motion_prompts": True}},
            "objective": flow("resampling:Resampling", sampler=alone, cache_scans=5),
            "examples": clips(
                8, spacing=5, known_frames=(1, 1, 2, 3, 4), known_share=0.4, geometry_shares=(0.1, 0.9, 0.0), **LIVE
            ),
        },
        "teacher": _world(1000, 2, 1e-3, 0.0)
        | {
            "objective": flow("flow:Flow", sampler={"steps": 8, "visibility": "bidirectional", "frames": 5}),
            "examples": clips(5),
        },
        "causal": _world(600, 2, 1e-3, 0.0)
        | {
            "objective": flow("teacher_forcing:TeacherForcing", sampler=CAUSAL, history="block"),
            "examples": clips(9, known_frames=known, lead_share=0.5),
        },
        # The two stages above see true geometry alone, so this one teaches again how far to trust the model's own.
        "student": _world(1300, 2, 1e-3, 0.9, recorded=0.02)
        | {
            "model": {"conventions": {"sink_distance": 8}},  # as far as these clips reach
            "objective": flow("resampling:Resampling", sampler=CAUSAL, cache_scans=8, pure_noise_share=0.4),
            "examples": clips(16, spacing=5, consecutive=9, geometry_shares=(0.03, 0.85, 0.12), **LIVE | evidence),
            "sensor_turns": _ALL_SENSORS,
        },
    }


def get_config() -> ConfigDict:
    tokenizer = {
        "objective": {
            "name": f"{_OBJECTIVES}.reconstruction:Reconstruction",
            "settings": {
                "point_weight": 0.1,
                "mask_weight": 0.1,
                "intensity_weight": 0.1,
                "repeat_first": False,
                "latent_noise": 0.08,
            },
        },
        "examples": {
            "name": f"{_EXAMPLES}:RangeClips",
            "settings": {"frames": 1, "layout_share": 0.12, "restricted_share": 0.25, "unshaded_share": 0.1},
        },
        "sensor_turns": (0, 1),
        "streets": _STREETS | {"share": 0.95},
        "reuse": {"pool_batches": 600, "passes": 6},
        "steps": 16_000,
        "batch": 4,
        "accumulate": 0,
        "optimizer": muon(4e-3, 0.8),
    }
    layout = {
        "model": {"layout": {}},
        "objective": {"name": f"{_OBJECTIVES}.layout:layout_flow"},
        "examples": {"name": "lidarverse_jax.training.graph_examples:Situations"},
        "steps": 5000,
        "batch": 64,
        "optimizer": muon(3e-3, 0.7),
    }
    layout |= {"sensor_turns": (1,), "streets": {"share": 1.0}}
    planner = small_planner(1, 64, 4400, 64) | {"stored_examples": 40_000, "half_package": True}
    stages = {"tokenizer": tokenizer, **_world_stages(), "layout": layout, "planner": planner}
    settings = {"log_every": 100, "checkpoint_every": 500, "validation_batches": 2, "cpu_devices": 2}
    return ConfigDict({"model": MODEL, "stages": stages, "order": tuple(stages)} | settings)
