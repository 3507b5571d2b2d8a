"""Attention operators for range images. This package imports only JAX and NumPy."""

from lidarverse_kernels.api import IMPLEMENTATIONS, Implementation, neighborhood_attention
from lidarverse_kernels.dense import dense_attention

__all__ = ["IMPLEMENTATIONS", "Implementation", "dense_attention", "neighborhood_attention"]
