"""What recipes share: the authors' stages, which have their values by default, and the small models' optimiser."""

from typing import Any

Stage = dict[str, Any]

_EXAMPLES, _OBJECTIVES = "lidarverse_jax.training.examples", "lidarverse_jax.objectives"
MAP_ONLY = {"known_share": 0.0, "layout_share": (1.0, 1.0), "geometry_shares": (1.0, 0.0, 0.0)}
PAPER_ADAMW = {"learning_rate": 1e-5, "betas": (0.9, 0.999), "weight_decay": 0.01, "clip_norm": None, "ema": "power"}
RELEASE_ADAMW = PAPER_ADAMW | {"learning_rate": 2**-14.3, "betas": (0.9, 0.99), "eps": 1e-10, "weight_decay": 0.1}


def muon(learning_rate: float, decay_share: float) -> Stage:
    return {
        "kind": "muon",
        "learning_rate": learning_rate,
        "warmup_steps": 40,
        "decay_share": decay_share,
        "weight_decay": 0.01,
    }


def _stage(objective: str, examples: str, steps: int, batch: int, optimizer: Stage, **settings: Any) -> Stage:
    return {
        "objective": {"name": f"{_OBJECTIVES}.{objective}", "settings": {}},
        "examples": {"name": f"{_EXAMPLES}:{examples}", "settings": settings},
        "steps": steps,
        "batch": batch,
        "optimizer": optimizer,
        "accumulate": 0,
        "tokenizer_dtype": "bfloat16",
    }


def tokenizer(steps: int) -> Stage:
    optimizer = {
        "learning_rate": 2e-5,
        "warmup_steps": 5000,
        "betas": (0.5, 0.999),
        "weight_decay": 0.01,
        "ema": "constant",
        "ema_decay": 0.998,
    }
    return _stage("reconstruction:Reconstruction", "RangeClips", steps, 8, optimizer, frames=8)


def teacher(steps: int, batch: int, optimizer: Stage, saved: str, **evidence: Any) -> Stage:
    stage = _stage("flow:Flow", "ConditionedClips", steps, batch, optimizer, **evidence)
    return stage | {"saved": saved, "model": {"cache": {"voxel_m": 0.15}}}


def causal(steps: int, batch: int, optimizer: Stage) -> Stage:
    return _stage("teacher_forcing:TeacherForcing", "ConditionedClips", steps, batch, optimizer) | {
        "saved": "attention"
    }


def student(batch: int) -> Stage:
    optimizer = PAPER_ADAMW | {"learning_rate": 2e-6, "ema": "constant", "ema_decay": 0.99, "ema_start": 40}
    stage = _stage("self_forcing:SelfForcing", "Episodes", 2000, batch, optimizer)
    return stage | {"saved": "nothing", "model": {"cache": {"voxel_m": 0.10}}}


def small_planner(sensor: int, places: int, steps: int, batch: int) -> Stage:
    """Most of its trips come with no boxes, as a recorded drive's scans do."""
    return {
        "model": {"planner": {"width": 96, "heads": 4, "sensor_id": sensor, "places": places}},
        "objective": {"name": f"{_OBJECTIVES}.planning:Planning"},
        "examples": {
            "name": "lidarverse_jax.training.trip_examples:Trips",
            "settings": {"restricted_share": 0.15, "unboxed_share": 0.8},
        },
        "sensor_turns": (sensor,),
        "streets": {"share": 1.0},
        "steps": steps,
        "batch": batch,
        "optimizer": muon(2e-3, 0.7) | {"weight_decay": 0.1},
    }
