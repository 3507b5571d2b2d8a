"""The authors' fine-tuning of their released teacher, and from it a causal model and a student. Set `data`."""

from ml_collections import ConfigDict

from lidarverse_configs import _stages
from lidarverse_configs._stages import RELEASE_ADAMW


def get_config() -> ConfigDict:
    stages = {
        "teacher": _stages.teacher(2000, 8, RELEASE_ADAMW, "attention"),
        "causal": _stages.causal(2000, 8, RELEASE_ADAMW),
        "student": _stages.student(8),
    }
    return ConfigDict(
        {
            "start": "nvidia/lidarverse/lidarverse-bidir-pai",
            "model": {"dit": {"text_width": 0}},  # the released weights never see text
            "stages": stages,
            "order": tuple(stages),
            "checkpoint_every": 200,
            "validate_every": 200,
            "log_every": 10,
        }
    )
