"""Training recipes. Each module has `get_config()`, which returns an `ml_collections.ConfigDict`."""
