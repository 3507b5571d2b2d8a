"""Drives, sensors, geometry, readers and writers. This package never imports JAX."""
