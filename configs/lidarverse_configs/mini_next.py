"""A finer `mini`, with a planner. Give it PandaSet, or it trains on procedural streets alone."""

from typing import Any

from ml_collections import ConfigDict

from lidarverse_configs._stages import muon

_SINK_GAP = 200  # frames
_EXAMPLES, _OBJECTIVES = "lidarverse_jax.training.examples", "lidarverse_jax.objectives"


def _streets(share: float, **changes: float) -> dict[str, float]:
    return {"share": share, "natural_share": 0.9, "swerve_share": 0.4, "amid_share": 0.15} | changes


def _clips(frames: int, **changes: Any) -> dict[str, Any]:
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
        "pixels": True,
        "unboxed_share": 0.3,
        "restricted_share": 0.3,
        "unshaded_share": 0.1,
        "unmapped_share": 0.25,
        "shaped_share": 0.15,
        "text_dropout": 0.5,
    }
    return {"name": f"{_EXAMPLES}:ConditionedClips", "settings": settings | changes}


def _flow(name: str, **changes: Any) -> dict[str, Any]:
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


def _world_stages() -> dict[str, Any]:
    """Chains of single scans on the model's own geometry, then with the rest of the controls, and then clips."""
    own = {"live": True, "lead_share": 0.0, "rough_share": 0.0, "prefill": False, "layout_share": (0.9, 0.3)}
    shares = {"known_frames": (1, 1, 2, 3, 4, 7), "known_share": 0.45, "geometry_shares": (0.12, 0.8, 0.08)}
    chains: dict[str, Any] = {
        "objective": _flow("resampling:Resampling", sampler={"steps": 4, "visibility": "bidirectional", "frames": 2}),
        "examples": _clips(8, spacing=5, **own, **shares),
        "sensor_turns": (0, 0, 1),
        "streets": _streets(1.0, swerve_share=0.15, trip_share=0.2),
        "reuse": {"pool_batches": 100, "passes": 3},
        "steps": 2400,
        "batch": 4,
        "accumulate": 0,
        "optimizer": muon(2.5e-3, 0.0),
    }
    streets = chains["streets"] | {"weather_share": 0.25}
    controls = chains | {
        "model": {"dit": {"text_width": 384, "ego_state": True}, "text": {"motion_prompts": True}},
        "sensor_turns": (0, 1, 0, 0, 1, 0, 0, 1, 0, 2),
        "streets": streets,
        "steps": 4000,
        "optimizer": muon(2.5e-3, 0.8),
    }
    clips = {"streets": streets | {"swerve_share": 0.4, "weather_share": 0.15}, "accumulate": 0}
    teacher = clips | {
        "objective": _flow("flow:Flow", sampler={"steps": 8, "visibility": "bidirectional", "frames": 5}),
        "examples": _clips(5),
        "sensor_turns": (0, 1),
        "reuse": {"pool_batches": 200, "passes": 5},
        "steps": 1000,
        "batch": 4,
        "optimizer": muon(6e-4, 0.1),
    }
    sampler = {"steps": 4, "frames": 5, "trained_context_noise": 0.15}
    causal = clips | {
        "objective": _flow("teacher_forcing:TeacherForcing", sampler=sampler, history="block", sink_gap=_SINK_GAP),
        "examples": _clips(9, known_frames=(1, 1, 2, 3, 4, 5, 6, 7), lead_share=0.5),
        "sensor_turns": controls["sensor_turns"],
        "reuse": {"pool_batches": 250, "passes": 4},
        "steps": 3000,
        "batch": 2,
        "optimizer": muon(6e-4, 0.9),
    }
    return {"chains": chains, "controls": controls, "teacher": teacher, "causal": causal}


def _heads() -> dict[str, Any]:
    """The networks that leave the world model as it is."""
    layout = {
        "model": {"layout": {}},
        "objective": {"name": f"{_OBJECTIVES}.layout:layout_flow"},
        "examples": {"name": "lidarverse_jax.training.graph_examples:Situations"},
        "steps": 5000,
        "batch": 64,
        "optimizer": muon(3e-3, 0.7),
    }
    planner = {
        "model": {"planner": {"width": 96, "heads": 4, "sensor_id": 1}},
        "objective": {"name": f"{_OBJECTIVES}.planning:Planning"},
        "examples": {
            "name": "lidarverse_jax.training.trip_examples:Trips",
            "settings": {"restricted_share": 0.15, "unboxed_share": 0.8},
        },
        "reuse": {"pool_batches": 300, "passes": 8},
        "steps": 7200,
        "batch": 32,
        "optimizer": muon(2e-3, 0.7),
    }
    shared = {"sensor_turns": (1,), "streets": {"share": 1.0}}
    return {"layout": layout | shared, "planner": planner | shared}


def get_config() -> ConfigDict:
    model = {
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
            "width": 192,
            "depth": 6,
            "heads": 4,
            "patch": (2, 4),
            "attention_groups": 8,
            "directions": True,
            "detail_width": 48,
            "modulation_rank": 32,
            "latent_channels": 16,
            "text_width": 0,
            "rope_grid": (8, 32),
            "time_scale": 0.01,
            "predicts": "clean",
            "dtype": "float32",
            "saved": "everything",
        },
        "conventions": {"sink_distance": _SINK_GAP, "actor_layer": True},
        # The newest scan is drawn whole, so the very first block after it follows the commanded motion.
        "cache": {"voxel_m": 0.25, "misses_to_remove": 1, "include_latest": True},
    }
    stages = {
        "tokenizer": {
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
            "streets": _streets(0.88, weather_share=0.15),
            "reuse": {"pool_batches": 1000, "passes": 8},
            "steps": 24_000,
            "batch": 2,
            "optimizer": muon(4e-3, 0.8),
        },
        # Single scans come first: for the same work they show far more streets than clips do.
        "stills": {
            "objective": _flow("flow:Flow", sampler={"steps": 4, "visibility": "bidirectional", "frames": 2}),
            "examples": _clips(1, known_share=0.0, geometry_shares=(0.27, 0.58, 0.15), lead_share=1.0),
            "sensor_turns": (0, 0, 1),
            "streets": _streets(0.98),
            "reuse": {"pool_batches": 250, "passes": 6},
            "steps": 3000,
            "batch": 16,
            "accumulate": 0,
            "optimizer": muon(3e-3, 0.0),
        },
    }
    stages |= _world_stages() | _heads()
    return ConfigDict(
        {
            "model": model,
            "stages": stages,
            "order": tuple(stages),
            "checkpoint_every": 500,
            "log_every": 100,
            "validate_every": 2000,
            "validation_batches": 4,
            "cpu_devices": 2,
        }
    )
