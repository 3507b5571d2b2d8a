"""Where clips come from: procedural streets, which the device makes, or a training set, which the host reads."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from lidarverse_data.errors import InputError
from lidarverse_data.training_set import Windows
from lidarverse_jax.language.captions import embedded
from lidarverse_jax.language.motion import motion_prompt
from lidarverse_jax.memory.spatial import Scans
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.visibility import BLOCK_FRAMES
from lidarverse_jax.rendering.layout import Segments
from lidarverse_jax.rendering.resample import resample
from lidarverse_jax.rendering.shading import shaded, to_shade
from lidarverse_jax.simulation.course import Scheduler
from lidarverse_jax.simulation.frames import frames_of, stack_sweeps
from lidarverse_jax.streets import road, scanner, trips, weather
from lidarverse_jax.training.street_text import street_text

_MAX_BOXES, _MAX_SEGMENTS = 512, 65_536
_SWERVE_M_PER_S2, _SHARPEST_PER_M = 4.0, 0.12


class Clip(NamedTuple):
    """Consecutive scans on the model's grid, near the origin."""

    scans: Scans
    map: Segments
    text: Float[Array, "tokens text_width"] | None = None
    murky: Bool[Array, ""] | None = None  # its caption names rain or fog
    lead: Scans | None = None  # a block of scans from before these, if the examples ask for it


@dataclasses.dataclass(frozen=True)
class Streets:
    """The shares of procedural clips that are out of the ordinary."""

    share: float = 0.0  # the batches that are procedural although the recipe has data
    natural_share: float = 0.0  # see `road.Nature`
    weather_share: float = 0.0  # rain or fog
    swerve_share: float = 0.0  # the ego vehicle steers out of its lane
    trip_share: float = 0.0  # it meets hazards, and may turn off; see `trips`
    amid_share: float = 0.0  # the lead's scans lie before and after the clip, as the sources of a resimulation do

    def __post_init__(self) -> None:
        if not all(0 <= share <= 1 for share in dataclasses.astuple(self)):
            raise InputError(f"Got {self}; expected shares from 0 to 1.")


def lead_frames(examples: Any) -> int:
    return BLOCK_FRAMES if getattr(examples, "lead_share", 0) else 0


def _led(clip: Clip, lead: int) -> Clip:
    before, scans = (
        jax.tree.map(lambda x, part=part: x[part], clip.scans) for part in (slice(lead), slice(lead, None))
    )
    return clip._replace(scans=scans, lead=before) if lead else clip


def frame_numbers(
    frames: int, lead: int, amid_share: float, key: Array, spacing: int = 0, consecutive: int = 0
) -> Array:
    """A street's lead is spread over up to 2 s, and ends as many frames before the clip as a block is long, at most."""
    if spacing:
        gaps = jax.random.randint(key, (frames,), 1, spacing + 1)
        numbers = jnp.cumsum(jnp.where(jnp.arange(frames) > frames - consecutive, 1, gaps))
        return numbers - numbers[frames // 2]
    newest, spread, amid, ahead = jax.random.uniform(key, (4,))
    gaps = (1 + 4 * spread) * jnp.arange(lead)[::-1]
    before = -1 - jnp.floor(BLOCK_FRAMES * newest) - gaps + (amid < amid_share) * ahead * (gaps.max(initial=0) + frames)
    return jnp.concatenate([jnp.round(before).astype(jnp.int32), jnp.arange(frames)])


def street_clip(
    config: ModelConfig,
    frames: int,
    key: Array,
    mix: Streets = Streets(),
    lead: int = 0,
    spacing: int = 0,
    consecutive: int = 0,
) -> Clip:
    street = road.new_street(key)
    murky, foggy, strength, swerves, sharpness, natural, driven = road.draws(street, 10, jnp.int32(0), 7)
    street = jax.lax.cond(natural < mix.natural_share, road.natural, lambda plain: plain, street)
    street = weather.in_weather(street, (murky < mix.weather_share) * (1 + (foggy < 0.4)), 0.5 + strength / 2)
    sharpest_per_m = jnp.minimum(_SWERVE_M_PER_S2 / street.ego_speed_mps**2, _SHARPEST_PER_M)
    street = street._replace(
        swerve_per_m=(swerves < mix.swerve_share) * (2 * sharpness - 1) * sharpest_per_m,
        swerve_at_s=jnp.float32(frames / 2 / config.sensor.rate_hz),
    )
    numbers, rate_hz = (
        frame_numbers(frames, lead, mix.amid_share, jax.random.fold_in(key, 3), spacing, consecutive),
        config.sensor.rate_hz,
    )
    sweeps = None
    if mix.trip_share:
        trip, own = trips.new_trip(street), (street, road.ego_sweep(street, numbers / rate_hz, 1 / rate_hz))
        tripped = trip.street, trips.sweeps_at(trip, numbers, rate_hz)
        street, sweeps = jax.tree.map(functools.partial(jnp.where, driven < mix.trip_share), tripped, own)
    made = scanner.clip(street, config.sensor, numbers, sweeps)
    clip = _led(Clip(made.scans, made.map), lead)
    if not config.text:
        return clip
    poses = clip.scans.sweeps.world_from_start[-max(consecutive, 1) if spacing else 0 :]
    text = street_text(config, street, poses, jax.random.fold_in(key, 2))
    return clip._replace(text=text, murky=murky < mix.weather_share)


@dataclasses.dataclass(frozen=True)
class RecordedClips:
    """A training set's windows, in fixed shapes. Their poses are float64 until they have been recentred here."""

    config: ModelConfig
    windows: Windows
    captions: Mapping[str, str] = dataclasses.field(default_factory=dict)  # by drive
    lead: int = 0  # of a window's frames

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> Clip:
        window, scheduler = self.windows[index], Scheduler(self.config, _MAX_BOXES, _MAX_SEGMENTS)
        frames, origin_m = frames_of(window.sweeps, window.boxes), window.sweeps.world_from_start[0, :3, 3]
        range_m, keep_shade = window.range_m, self.config.tokenizer.intensity
        if keep_shade:
            range_m = shaded(range_m, 0 if window.intensity is None else to_shade(window.intensity))
        if window.sensor != self.config.sensor:
            with jax.default_device(jax.local_devices(backend="cpu")[0]):  # so that it waits for no training step
                range_m = np.array(
                    [resample(image, window.sensor, self.config.sensor, keep_shade=keep_shade) for image in range_m]
                )
        boxes = scheduler.boxes(frames, origin_m)
        boxes = boxes._replace(moving=np.isin(boxes.track, boxes.track[boxes.moving]))  # type: ignore[arg-type]
        scans = Scans._make((range_m, stack_sweeps(frames, origin_m), boxes, np.ones(len(frames), bool)))
        clip = _led(Clip(scans, scheduler.segments(window.map, frames, origin_m)), self.lead)
        if not self.config.text:
            return clip
        poses, period_s = window.sweeps.world_from_start[self.lead :], 1 / self.config.sensor.rate_hz
        told = self.config.text.motion_prompts and np.random.default_rng(index).random() < 0.5
        words = self.captions.get(window.drive, ""), motion_prompt(poses, period_s) if told else None
        return clip._replace(text=embedded(self.config, *words), murky=np.False_)  # type: ignore[arg-type]
