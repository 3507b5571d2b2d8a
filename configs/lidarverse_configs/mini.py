"""The shipped model: 32x256, trained on procedural streets with two CPU cores."""

import copy
from typing import Any

from ml_collections import ConfigDict

from lidarverse_configs._stages import muon, small_planner

_SINK_GAP = 200  # frames


def _clips(frames: int, **changes: Any) -> dict[str, Any]:
    settings = {
        "frames": frames,
        "known_frames": (1,),
        "known_share": 0.5,
        "layout_share": (0.95, 0.1),
        "geometry_shares": (0.03, 0.77, 0.2),
        "source_share": 0.25,
        "per_clip": True,
        "prefill": True,
        "pixels": True,
        "unboxed_share": 0.5,
        "restricted_share": 0.4,
    }
    return {"name": "lidarverse_jax.training.examples:ConditionedClips", "settings": settings | changes}


def _flow(name: str, **changes: Any) -> dict[str, Any]:
    settings = {"error_in": "clean", "pure_noise_share": 0.25, "pixel_weight": 3.0, "layout_weight": 10.0}
    return {"name": f"lidarverse_jax.objectives.{name}", "settings": settings | changes}


def _with_controls(stages: dict[str, Any]) -> dict[str, Any]:
    """The same networks, fine-tuned with intensity, three sensors and every other control."""
    streets = {"weather_share": 0.3, "swerve_share": 0.4}
    tokenizer = copy.deepcopy(stages["tokenizer"]) | {
        "model": {"tokenizer": {"intensity": True}, "dit": {"sensors": 3}, "more_sensors": ("mini64", "mini128")},
        "sensor_turns": (0, 1, 0, 1, 0, 2),
        "streets": streets,
        "reuse": {"pool_batches": 600, "passes": 4},
        "steps": 7200,
        "batch": 4,
        "optimizer": muon(1.5e-3, 0.8),
    }
    tokenizer["objective"]["settings"]["intensity_weight"] = 0.15
    tokenizer["examples"]["settings"]["unshaded_share"] = 0.1
    told = {"unshaded_share": 0.1, "unmapped_share": 0.25, "shaped_share": 0.15, "text_dropout": 0.5}
    stills = stages["stills"] | {
        "model": {
            "dit": {"text_width": 384, "ego_state": True, "rope_grid": (4, 32)},
            "text": {"motion_prompts": True},
            "conventions": {"actor_layer": True},
        },
        "examples": _clips(1, known_share=0.0, layout_share=(1.0, 1.0), geometry_shares=(0.0, 1.0, 0.0), **told),
        "sensor_turns": (0, 1, 0, 1, 0, 2),
        "streets": streets | {"weather_share": 0.4},
        "reuse": {"pool_batches": 300, "passes": 4},
        "steps": 2400,
        "batch": 8,
        "optimizer": muon(2e-3, 0.1),
    }
    sampler = {"steps": 4, "frames": 5, "trained_context_noise": 0.3}
    causal = stages["causal"] | {
        "objective": _flow("teacher_forcing:TeacherForcing", sampler=sampler, history="block", sink_gap=_SINK_GAP),
        "examples": _clips(9, known_frames=(1, 1, 2, 3, 4, 5, 6, 7), layout_share=(0.95, 0.2), **told),
        "sensor_turns": (0, 1, 0, 0, 1, 0, 0, 1, 0, 2),
        "streets": streets | {"weather_share": 0.2},
        "reuse": {"pool_batches": 250, "passes": 4},
        "steps": 5000,
        "batch": 2,
        "optimizer": muon(1e-3, 0.8),
    }
    layout = {
        "model": {"layout": {}},
        "objective": {"name": "lidarverse_jax.objectives.layout:layout_flow"},
        "examples": {"name": "lidarverse_jax.training.graph_examples:Situations"},
        "sensor_turns": (0,),
        "steps": 5000,
        "batch": 64,
        "optimizer": muon(3e-3, 0.7),
    }
    return {"controls_tokenizer": tokenizer, "controls_stills": stills, "controls_causal": causal, "layout": layout}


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
            "saved": "everything",
        },
        "conventions": {"sink_distance": _SINK_GAP},
        # The newest scan is drawn whole, so the very first block after it follows the commanded motion.
        "cache": {"voxel_m": 0.25, "misses_to_remove": 1, "include_latest": True},
    }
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
            "optimizer": muon(4e-3, 0.6),
        },
        # Single scans from a layout come first: for the same work they show far more streets than clips do.
        "stills": {
            "objective": _flow("flow:Flow", sampler={"steps": 4, "visibility": "bidirectional", "frames": 2}),
            "examples": _clips(1, known_share=0.0, layout_share=(1.0, 1.0), geometry_shares=(1.0, 0.0, 0.0)),
            "reuse": {"pool_batches": 250, "passes": 4},
            "steps": 4000,
            "batch": 16,
            "optimizer": muon(3e-3, 0.1),
        },
        "teacher": {
            "objective": _flow("flow:Flow", sampler={"steps": 8, "visibility": "bidirectional", "frames": 5}),
            "examples": _clips(5),
            "reuse": {"pool_batches": 200, "passes": 4},
            "steps": 2400,
            "batch": 4,
            "optimizer": muon(2e-3, 0.1),
        },
        "causal": {
            "objective": _flow(
                "teacher_forcing:TeacherForcing", sampler={"steps": 4, "frames": 5}, history="block", sink_gap=_SINK_GAP
            ),
            "examples": _clips(9, known_frames=(1, 1, 2, 3, 4, 5, 6, 7)),
            "reuse": {"pool_batches": 200, "passes": 4},
            "steps": 4000,
            "batch": 4,
            "optimizer": muon(1.5e-3, 0.8),
        },
    }
    stages |= _with_controls(stages) | {"planner": small_planner(0, 64, 4400, 64) | {"stored_examples": 40_000}}
    order = tuple(stages)
    return ConfigDict(
        {
            "model": model,
            "stages": stages,
            "order": order,
            "seed": 0,
            "checkpoint_every": 500,
            "log_every": 100,
            "validation_batches": 4,
            "cpu_devices": 2,
        }
    )
