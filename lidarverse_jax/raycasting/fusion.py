"""Measured beats imagined: a ray that the observed scans cover keeps their range, and a model supplies the rest."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures

import numpy as np
from scipy import ndimage

from lidarverse_data.geometry import in_range
from lidarverse_data.scan import Scan, in_pixels, nearest_pixels
from lidarverse_jax.raycasting.raycast import Cast, Image, Raycaster

_ALIKE = 0.15  # two ranges within this share of each other are of one surface
_AROUND = 0.5, 0.08  # the shares of the rows and of the columns in which measurements have a say in a gap
_AHEAD = 8  # frames that may be cast before the model has made them
_SLACK_M = 0.25  # by which a generated surface may stand in space that was seen to be free


def _joined(measured_m: Image, generated_m: Image) -> Image:
    """In a gap among measurements, the model is scaled to meet the nearest. If it disagrees, it is not believed."""
    if not measured_m.any():
        return generated_m
    edge, window = nearest_pixels(measured_m > 0), np.ceil(np.multiply(_AROUND, measured_m.shape)).astype(int)
    share = ndimage.uniform_filter(np.float32(measured_m > 0), window, mode=("reflect", "wrap"))
    say = np.clip(share / 0.25, 0, 1)
    ratio = measured_m[edge] / np.maximum(generated_m[edge], 1e-3)
    agrees, continues = np.abs(ratio - 1) < _ALIKE, np.abs(generated_m / measured_m[edge] - 1) < _ALIKE
    return np.where(agrees, generated_m * ratio**say, generated_m * (continues | (say < 1))).astype(np.float32)


def fuse(caster: Raycaster, frame: int, cast: Cast, generated: Scan) -> Cast:
    """Nothing is generated where the observed scans saw empty space."""
    (generated_m, winner), is_open = generated.winners(caster.sensor), (cast.range_m == 0) & ~cast.shut
    added_m = _joined(cast.range_m, generated_m) * is_open
    is_added = in_range(caster.sensor, added_m) & ~caster.saw_through(frame, added_m, _SLACK_M)
    made = np.float32(0) if generated.intensity is None else in_pixels(generated.intensity, winner)
    intensity = None if cast.intensity is None else np.where(is_open, made, cast.intensity)
    return Cast(np.where(is_added, added_m, cast.range_m), intensity, cast.measured & ~is_open, cast.shut)


def fused(new_caster: Callable[[], Raycaster], frames: int, generated: Iterable[Scan | None] | None) -> Iterator[Scan]:
    """The scans of the caster's plan. With no generated ones, they are the measurements alone.

    Rays are cast on a thread of their own, since the model keeps one core busy while it is traced and compiled.
    """
    pool = futures.ThreadPoolExecutor(1)
    caster = pool.submit(new_caster)

    def measured(frame: int) -> Scan | Cast:
        observed = caster.result().replayed(frame)
        return caster.result().cast(frame) if observed is None else observed

    later = (pool.submit(measured, frame) for frame in range(frames))
    try:
        queue = collections.deque(itertools.islice(later, _AHEAD))
        for frame, made in zip(range(frames), generated or itertools.repeat(None), strict=False):
            queue.extend(itertools.islice(later, 1))
            found, own = queue.popleft().result(), caster.result()
            if isinstance(found, Cast):
                found = (found if made is None else fuse(own, frame, found, made)).scan(own.sensor)
            yield found
    finally:
        pool.shutdown(cancel_futures=True)
