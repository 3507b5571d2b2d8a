"""The paper's four protocols: which windows of a drive are taken, and what each row predicts in them."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self

import jax
import numpy as np

from lidarverse_data.calibration import sensor_of
from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError
from lidarverse_data.scan import Scan
from lidarverse_jax.evaluation import scores
from lidarverse_jax.evaluation.scores import Extractor, Scored
from lidarverse_jax.models import codec
from lidarverse_jax.raycasting.fusion import fuse
from lidarverse_jax.rendering.resample import resample
from lidarverse_jax.simulation import tasks
from lidarverse_jax.weights.package import Model

Name = Literal["reconstruction", "generation", "forecasting", "resimulation"]
Rows = dict[str, dict[str, Any]]  # of one frame: each row's figures

SOURCES = (0, 4, 9, 14)
_END_FRAMES = 20  # of a long generation, to compare for drift
_PAPER_FRAMES = {"reconstruction": 9, "generation": 128, "forecasting": 30, "resimulation": 20}
_reconstruct = jax.jit(codec.reconstruct, static_argnums=0)


@dataclasses.dataclass(frozen=True)
class Protocol:
    """`None` takes the paper's value, or what the drives allow."""

    name: Name
    frames: int | None = None  # that are predicted; for the other protocols than forecasting, a window's length
    observed: int | None = None  # before a forecast
    condition: Literal["map", "scan"] | None = None  # of generation: the map and boxes, or one scan and the motion
    temporal_every: int = 10  # frames between the pairs on which CTC, TTCE and ICP energy are taken
    seed: int = 0
    fuse: bool = True

    def fitted(self, longest_run: int, *, has_maps: bool) -> Self:
        for option, owner in ("observed", "forecasting"), ("condition", "generation"):
            if getattr(self, option) is not None and self.name != owner:
                raise InputError(f"--{option} is for {owner}, and not for {self.name}. Leave it out.")
        paper = _PAPER_FRAMES[self.name]
        if self.name == "forecasting":
            observed = self.observed or min(
                paper, self.frames or max(longest_run // 20 * 10, longest_run // 2 * (longest_run < 20), 1)
            )
            fitted = dataclasses.replace(self, observed=observed, frames=self.frames or min(paper, observed))
        else:
            condition = self.condition or ("map" if has_maps else "scan") if self.name == "generation" else None
            frames = self.frames or (paper if self.name == "resimulation" else max(min(paper, longest_run), 2))
            fitted = dataclasses.replace(self, frames=frames, condition=condition)
        if fitted.length < 2:
            raise InputError(f"Got --frames {self.frames}; expected at least 2.")
        return fitted

    @property
    def length(self) -> int:
        return (self.observed or 0) + (self.frames or 0)

    @property
    def sources(self) -> Sequence[int]:
        """The positions in a window that are observed."""
        return [n for n in SOURCES if n < self.length] if self.name == "resimulation" else range(self.observed or 1)

    @property
    def targets(self) -> list[int]:
        return [position for position in range(self.length) if position not in self.sources]

    def starts(self, drive: Drive) -> list[int]:
        """Of disjoint windows with no gap."""
        return [start for run in drive.runs() for start in run[: max(len(run) - self.length + 1, 0) : self.length]]

    def cuts(self, rate_hz: float) -> dict[str, np.ndarray]:
        """The parts of the targets that get figures of their own."""
        ahead = np.array(self.targets) - self.sources[-1]
        if self.name == "resimulation":
            return {"interpolated": ahead < 0, "extrapolated": ahead > 0}
        if self.name == "forecasting":
            return {f"{seconds}s": ahead == round(seconds * rate_hz) for seconds in (0.4, 1, 2, 3)}
        ends = [ahead[:_END_FRAMES], ahead[-_END_FRAMES:]] * (len(ahead) > 4 * _END_FRAMES)
        parts = [*np.array_split(ahead, 4), *ends] if self.name == "generation" else []
        return {f"{part[0]}-{part[-1]}": np.isin(ahead, part) for part in parts if len(part)}


def _reconstructed(model: Model, window: Drive) -> Iterator[tuple[Scan, scores.Scores]]:
    assert model.config is not None
    own = sensor_of(window)
    config = model.config.grid_for(own).with_precision(model.precision)
    mounted = config.mounted_like(own)
    true_m, grid = np.array([codec.image_of(mounted, scan, own) for scan in window.scans()]), mounted.sensor
    for given_m, made_m, returns in zip(
        true_m, *jax.device_get(_reconstruct(config, model.networks["tokenizer"], true_m)), strict=True
    ):
        error_m = np.abs(made_m - given_m)[given_m > 0]
        figures = (
            {"pixel_l1_m": error_m.mean(), "pixel_absrel": np.mean(error_m / given_m[given_m > 0])}
            if len(error_m)
            else {}
        )
        yield Scan.from_range_image(own, resample(made_m * returns, grid, own), measured=False), figures


def _predictions(
    protocol: Protocol, model: Model, window: Drive, seed: int
) -> Iterator[tuple[dict[str, Scan], scores.Scores]]:
    observed, targets = ([window.frames[n] for n in own] for own in (protocol.sources, protocol.targets))
    options = tasks.Options(seed)
    if protocol.name == "resimulation":
        rollout = tasks.resimulation(model, window, observed, window.frames, options=options)
    else:
        rollout = tasks.forecasting(model, window, observed, targets, options=options)
    assert rollout.caster is not None
    caster, place = rollout.caster(), {frame: position for position, frame in enumerate(rollout.plan.frames)}
    made: Iterator[tuple[Scan | None, scores.Scores]] = itertools.repeat((None, {}))
    if model.config and protocol.name == "reconstruction":
        made = itertools.islice(_reconstructed(model, window), 1, None)
    elif model.config:
        rollout = tasks.generation(model, window, window.frames, options) if protocol.condition == "map" else rollout
        assert rollout.generated is not None
        made = (
            (scan, {}) for frame, scan in zip(rollout.plan.frames, rollout.generated(), strict=True) if frame in targets
        )
    source = functools.cache(window.scan)
    for frame, (generated, figures) in zip(targets, made, strict=False):
        cast = caster.cast(place[frame])
        rows = {"repeat": source(min(observed, key=lambda own: abs(own - frame))), "raycast": cast.scan(caster.sensor)}
        if generated is not None:
            rows["model"] = generated
        if generated is not None and protocol.fuse:
            both = fuse(caster, place[frame], cast, generated).scan(caster.sensor)
            rows["fused"] = generated if protocol.condition == "map" else both  # from a map, nothing is observed
        yield rows | {"real": window.scan(frame)}, figures


def window_scores(
    protocol: Protocol, model: Model, window: Drive, seed: int, extractor: Extractor | None
) -> list[Rows]:
    """Of a window whose scans are as they were measured. `repeat` and `raycast` always have the observed scans."""
    predictions, again = itertools.tee(_predictions(protocol, model, window, seed))
    frames = (
        {name: Scored(scan, window, position) for name, scan in rows.items()}
        for position, (rows, _) in zip(protocol.targets, predictions, strict=True)
    )
    found = scores.frame_scores(
        frames,
        is_paired=protocol.name != "generation",
        reference=window.path()[0][protocol.sources[-1]] if protocol.name == "forecasting" else None,
        temporal_every=protocol.temporal_every * (protocol.name in ("generation", "reconstruction")),
        extractor=extractor,
    )
    pairs = zip(found, again, strict=True)
    return [rows | ({"model": rows["model"] | figures} if figures else {}) for rows, (_, figures) in pairs]
