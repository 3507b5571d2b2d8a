"""LidarVerse in JAX: one model that generates, forecasts and resimulates LiDAR scans."""

import importlib
from typing import Any

__all__ = [
    "Actions",
    "Boxes",
    "Controls",
    "Drive",
    "InputError",
    "Map",
    "Model",
    "Scan",
    "SceneGraph",
    "Sensor",
    "Simulator",
    "Streams",
    "calibrated",
    "edit",
    "forecast",
    "generate",
    "import_model",
    "load",
    "load_sensor",
    "motion_prompt",
    "parse_prompt",
    "procedural_drive",
    "read_actions",
    "read_drive",
    "read_graph",
    "read_poses",
    "resimulate",
    "use_compilation_cache",
    "view",
    "with_estimated_poses",
    "write_drive",
]


def __getattr__(name: str) -> Any:
    # JAX takes a second to import, which `lidarverse --help` should not wait for.
    if name in __all__:
        return getattr(importlib.import_module("lidarverse_jax.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
