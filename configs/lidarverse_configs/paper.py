"""The paper's schedule at 64x1024: the tokenizer, the teacher's three parts, the causal model and the student.

Set `data` to a training set, `cosmos` to a Cosmos-Predict2 2B checkpoint, and `mesh.fsdp` to the GPUs of a host.
"""

from ml_collections import ConfigDict

from lidarverse_configs import _stages
from lidarverse_configs._stages import MAP_ONLY, PAPER_ADAMW


def get_config() -> ConfigDict:
    model = {
        "sensor": "waymo_top",
        "dit": {"text_width": 0},  # there are no captions, so cross-attention would be idle
        "conventions": {"log_range": False, "sample_latents": True},
    }
    stages = {
        "tokenizer": _stages.tokenizer(120_000),
        "map_9": _stages.teacher(150_000, 32, PAPER_ADAMW, "products", frames=9, **MAP_ONLY),
        "map_21": _stages.teacher(100_000, 32, PAPER_ADAMW, "products", **MAP_ONLY),
        "teacher": _stages.teacher(20_000, 32, PAPER_ADAMW, "products"),
        "causal": _stages.causal(10_000, 32, PAPER_ADAMW),
        "student": _stages.student(8),
    }
    return ConfigDict({"model": model, "stages": stages, "order": tuple(stages), "log_every": 20})
