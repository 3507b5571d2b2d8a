"""Attention operators for range images. This package imports only JAX and NumPy."""

from lidarverse_kernels.api import IMPLEMENTATIONS, Implementation, neighborhood_attention

__all__ = ["IMPLEMENTATIONS", "Implementation", "neighborhood_attention"]
