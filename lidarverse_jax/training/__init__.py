"""The one training loop, its recipes and its input."""
