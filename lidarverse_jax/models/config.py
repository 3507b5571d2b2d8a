"""Everything about a model but its weights."""

import dataclasses
from typing import Literal

from lidarverse_data.errors import InputError
from lidarverse_data.poses import Sweep
from lidarverse_data.sensor import Sensor
from lidarverse_jax.memory.spatial import SpatialMemory
from lidarverse_jax.memory.voxel_cache import CacheConfig
from lidarverse_jax.models.dit import DiTConfig
from lidarverse_jax.models.tokenizer import TokenizerConfig
from lidarverse_jax.rendering.layout import BoxSlots, Segments, draw_layout
from lidarverse_jax.rendering.points import RangeImages

MAX_SAMPLER_STEPS = 1000


@dataclasses.dataclass(frozen=True)
class Conventions:
    """How a model's images are made and read. The defaults are those of models trained here."""

    log_range: bool = True
    true_mask: bool = True  # else the mask is a range threshold, and output is kept between 3 and 99.5 m
    sample_latents: bool = False  # else the posterior's mean
    clip_to_fan: bool = True  # else points above and below the beams land in the outermost rows
    drop_moving: bool = True  # keep points in moving boxes out of the rolling voxel cache
    box_edge_pixels: int | None = None  # None draws solid boxes
    hole_pixels: int = 1  # how far holes in the geometry image are filled


RELEASED_CONVENTIONS = Conventions(
    log_range=False,
    true_mask=False,
    sample_latents=True,
    clip_to_fan=False,
    drop_moving=False,
    box_edge_pixels=3,
    hole_pixels=0,
)


@dataclasses.dataclass(frozen=True)
class Sampler:
    """How a model is sampled."""

    steps: int = 4
    shift: float = 5.0  # moves the ladder of noise levels toward 1
    eta: float = 1.0  # the share of fresh noise at each step; 0 is Euler's method
    guidance: float = 1.0
    visibility: Literal["causal", "bidirectional"] = "causal"
    frames: int = 9  # causal: the K/V frames kept, the first among them. Bidirectional: the longest clip

    def __post_init__(self) -> None:
        if not 1 <= self.steps <= MAX_SAMPLER_STEPS:
            raise InputError(f"Got {self.steps} sampling steps; expected 1 to {MAX_SAMPLER_STEPS}.")
        if not 0 <= self.guidance <= 100:
            raise InputError(f"Got guidance {self.guidance}; expected 0 to 100, where 1 is none.")
        if self.frames < 2:
            raise InputError(f"Got a sampler of {self.frames} frames; expected at least 2.")


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    sensor: Sensor
    tokenizer: TokenizerConfig = TokenizerConfig()
    dit: DiTConfig | None = DiTConfig()  # None in a package that holds only a tokenizer
    conventions: Conventions = Conventions()
    cache: CacheConfig = CacheConfig()
    sampler: Sampler = Sampler()
    sensor_id: int = 0
    encoder_frames: int = 9  # how many past frames a tokenizer stream keeps
    decoder_frames: int = 30

    def __post_init__(self) -> None:
        patch = self.dit.patch if self.dit else (1, 1)
        rows, columns = (self.tokenizer.compression * side for side in patch)
        if self.sensor.rows % rows or self.sensor.columns % columns:
            raise InputError(
                f"The model's sensor is {self.sensor.rows}x{self.sensor.columns}; "
                f"its networks need rows in multiples of {rows} and columns in multiples of {columns}."
            )
        if self.dit and self.dit.latent_channels != self.tokenizer.latent_channels:
            raise InputError(
                f"The DiT takes {self.dit.latent_channels} latent channels and the tokenizer makes "
                f"{self.tokenizer.latent_channels}; use the tokenizer that the DiT was trained with."
            )

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        factor = self.tokenizer.compression
        return self.sensor.rows // factor, self.sensor.columns // factor, self.tokenizer.latent_channels

    def draw_layout(self, sweeps: Sweep, segments: Segments, boxes: BoxSlots) -> RangeImages:
        c = self.conventions
        return draw_layout(
            self.sensor, sweeps, segments, boxes, box_edge_pixels=c.box_edge_pixels, clip_to_fan=c.clip_to_fan
        )

    @property
    def memory(self) -> SpatialMemory:
        c = self.conventions
        return SpatialMemory(self.sensor, self.cache, c.clip_to_fan, c.drop_moving, c.hole_pixels)
