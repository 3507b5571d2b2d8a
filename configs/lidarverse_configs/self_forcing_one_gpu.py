"""Self-forcing of a 2B causal model at 64x1024, on one GPU of 80 GB. Set `start` to that model."""

from ml_collections import ConfigDict

from lidarverse_configs import _stages


def get_config() -> ConfigDict:
    stage = _stages.student(batch=1)
    stage["optimizer"]["moment_dtype"] = "bfloat16"
    stage["objective"]["settings"] = {"fake_optimizer": {"moment_dtype": "bfloat16"}}
    return ConfigDict({"start": "runs/paper/models/causal", "stages": {"student": stage}, "order": ("student",)})
