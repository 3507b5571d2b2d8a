"""The block step, and everything that is built on it."""
