"""The paper's schedule with its 16x16 tokenizer, whose layers are not published. Here it is one more stage."""

from ml_collections import ConfigDict

from lidarverse_configs import paper


def get_config() -> ConfigDict:
    config = paper.get_config()
    config.model.tokenizer = {"spatial_depths": (4, 2, 4, 4), "temporal_depths": (0, 2, 4, 4), "heads": (4, 16, 16, 32)}
    return config
