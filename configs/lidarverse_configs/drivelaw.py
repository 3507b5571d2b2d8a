"""DriveLaW's curriculum, on a trained causal model: long and coarse clips, short and sharp ones, then the planner.

The stages keep DriveLaW's steps, batches and rates. Set `start`, and its coarse and its sharp sensor's `sensor_turns`.
"""

from ml_collections import ConfigDict

from lidarverse_configs import _stages


def get_config() -> ConfigDict:
    def world(frames: int, sensor: int) -> _stages.Stage:
        stage = _stages.causal(30_000, 4, {"learning_rate": 1e-5, "weight_decay": 0.05})
        stage["objective"]["settings"] = {"sampler": {"steps": 4, "frames": 9}, "history": "block"}
        stage["examples"]["settings"] = {
            "frames": frames,
            "known_frames": (1, 5),
            "source_share": 0.25,
            "prefill": True,
        }
        return stage | {"sensor_turns": (sensor,), "tokenizer_dtype": None}

    optimizer = {"learning_rate": 3e-5, "weight_decay": 1e-5, "betas": (0.9, 0.95), "warmup_steps": 1000}
    planner = {
        "model": {"planner": {"sensor_id": 1}},
        "objective": {"name": "lidarverse_jax.objectives.planning:Planning"},
        "examples": {"name": "lidarverse_jax.training.trip_examples:Trips"},
        "sensor_turns": (1,),
        "streets": {"share": 1.0},
        "steps": 44_000,
        "batch": 192,
        "optimizer": optimizer | {"ema": "constant", "ema_decay": 0.999},
    }
    stages = {"long": world(121, 1), "sharp": world(25, 0), "planner": planner}
    return ConfigDict({"start": "mini", "model": {}, "stages": stages, "order": tuple(stages), "log_every": 10})
