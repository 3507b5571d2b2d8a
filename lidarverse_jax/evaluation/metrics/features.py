"""Distances between two sets of feature vectors, one for each scan, from any extractor."""

import numpy as np
from jaxtyping import Float

Features = Float[np.ndarray, "n features"]


def frechet_distance(first: Features, second: Features) -> float:
    """Strongly biased unless there are many more scans than features."""
    if min(len(first), len(second)) < 2:
        return np.nan
    means = [np.mean(own, axis=0, dtype=np.float64) for own in (first, second)]
    # Each covariance is R'R, so the trace of the root of their product is the sum of R1 R2's singular values.
    a, b = (
        np.linalg.qr(own - mean, "r") / np.sqrt(len(own) - 1) for own, mean in zip((first, second), means, strict=True)
    )
    return float(np.sum((means[0] - means[1]) ** 2) + np.sum(a**2) + np.sum(b**2) - 2 * np.linalg.norm(a @ b.T, "nuc"))


def polynomial_mmd(first: Features, second: Features, subsets: int = 100, size: int = 1000) -> float:
    """R2DM's: the unbiased estimate with a cubic kernel, as a mean over random subsets."""
    rng, size = np.random.default_rng(0), min(len(first), len(second), size)

    def estimate() -> float:
        x, y = (own[rng.choice(len(own), size, replace=False)].astype(np.float64) for own in (first, second))
        xx, yy, xy = ((a @ b.T / a.shape[1] + 1) ** 3 for a, b in ((x, x), (y, y), (x, y)))
        return (xx.sum() - xx.trace() + yy.sum() - yy.trace()) / (size * (size - 1)) - 2 * xy.mean()

    return float(np.mean([estimate() for _ in range(subsets)])) if size > 1 else np.nan
