"""Training objectives, one to a file. Each is a dataclass of settings that, when called, gives an `Objective`."""
