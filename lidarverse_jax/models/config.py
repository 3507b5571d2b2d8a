"""Everything about a model but its weights."""

import dataclasses
import math
from typing import Literal, Self, get_args

import numpy as np

from lidarverse_data.errors import InputError
from lidarverse_data.poses import Sweep
from lidarverse_data.sensor import Sensor
from lidarverse_jax.memory.spatial import SpatialMemory
from lidarverse_jax.memory.voxel_cache import CacheConfig
from lidarverse_jax.models.action_dit import PlannerConfig
from lidarverse_jax.models.dit import DiTConfig
from lidarverse_jax.models.layout import LayoutConfig
from lidarverse_jax.models.tokenizer import TokenizerConfig
from lidarverse_jax.rendering.layout import BoxSlots, Segments, draw_layout
from lidarverse_jax.rendering.points import RangeImages
from lidarverse_jax.rendering.shading import shaded
from lidarverse_kernels import devices

Precision = Literal["default", "float32", "float8"]

MAX_SAMPLER_STEPS = 1000
MAX_SAMPLER_FRAMES = 256


@dataclasses.dataclass(frozen=True)
class Conventions:
    """How a model's images are made and read. The defaults are those of models trained here."""

    log_range: bool = True
    true_mask: bool = True  # else the mask is a range threshold, and output is kept between 3 and 99.5 m
    sample_latents: bool = False  # else the posterior's mean
    clip_to_fan: bool = True  # else points above and below the beams land in the outermost rows
    drop_moving: bool = True  # keep points in moving boxes out of the rolling voxel cache
    actor_layer: bool = False  # and keep each one's newest points in its box's frame, so that they follow it
    box_edge_pixels: int | None = None  # None draws solid boxes
    hole_pixels: int = 1  # how far holes in the geometry image are filled
    # The first frame stays in view for good. Once it is this many frames behind the newest, its position follows, so
    # that a long drive shows the model no distance that training did not. None leaves it at position 0.
    sink_distance: int | None = 20


RELEASED_CONVENTIONS = Conventions(
    log_range=False,
    true_mask=False,
    sample_latents=True,
    clip_to_fan=False,
    drop_moving=False,
    box_edge_pixels=3,
    hole_pixels=0,
    sink_distance=None,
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
    ladder_steps: int = 0  # if it was distilled on a ladder of this many steps, fewer steps stop early on that ladder
    text_guidance: float = 1.0
    # LaGen's noise modulation: the level at which earlier frames and the geometry are noised, and the most that
    # training draws.
    context_noise: float = 0.0
    trained_context_noise: float = 0.0
    reinjection: float = 0.0  # DriveLaW's: noise added before each step, where the scan is about to have fine detail

    def __post_init__(self) -> None:
        if not 1 <= self.steps <= MAX_SAMPLER_STEPS:
            raise InputError(f"Got {self.steps} sampling steps; expected 1 to {MAX_SAMPLER_STEPS}.")
        for name in "guidance", "text_guidance":
            if not 0 <= getattr(self, name) <= 100:
                raise InputError(f"Got {name} {getattr(self, name)}; expected 0 to 100, where 1 is none.")
        for name in "reinjection", "trained_context_noise":
            if not 0 <= getattr(self, name) <= 1:
                raise InputError(f"Got {name} {getattr(self, name)}; expected 0 to 1.")
        if not 0 <= self.context_noise <= self.trained_context_noise:
            raise InputError(
                f"Got context noise {self.context_noise}; the model was trained on 0 to "
                f"{self.trained_context_noise:g}, so expected no more."
            )
        if not 2 <= self.frames <= MAX_SAMPLER_FRAMES:
            raise InputError(f"Got {self.frames} K/V frames; expected 2 to {MAX_SAMPLER_FRAMES}.")


@dataclasses.dataclass(frozen=True)
class TextConfig:
    """Only a model that is trained on text has one."""

    encoder: str = "Xenova/all-MiniLM-L6-v2"  # an ONNX sentence encoder, or a safetensors file of embeddings by caption
    tokens: int = 16  # shorter text is padded with zeros
    motion_prompts: bool = False  # half of the training captions end with one


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    sensor: Sensor
    tokenizer: TokenizerConfig = TokenizerConfig()
    dit: DiTConfig | None = DiTConfig()  # None in a package that holds only a tokenizer
    conventions: Conventions = Conventions()
    cache: CacheConfig = CacheConfig()
    sampler: Sampler = Sampler()
    sensor_id: int = 0  # its row in the DiT's sensor embedding
    more_sensors: tuple[Sensor, ...] = ()  # other grids that the same weights are trained on; they take the next rows
    text: TextConfig | None = None
    layout: LayoutConfig | None = None  # a network that makes layouts from scene graphs
    planner: PlannerConfig | None = None  # an Action DiT, and its baseline that has the ego status alone
    encoder_frames: int = 9  # how many past frames a tokenizer stream keeps
    decoder_frames: int = 30

    def __post_init__(self) -> None:
        patch = self.dit.patch if self.dit else (1, 1)
        rows, columns = (self.tokenizer.compression * side for side in patch)
        columns *= self.dit.attention_groups if self.dit else 1
        for sensor in self.sensor, *self.more_sensors:
            if sensor.rows % rows or sensor.columns % columns:
                raise InputError(
                    f"The model's sensor is {sensor.rows}x{sensor.columns}; "
                    f"its networks need rows in multiples of {rows} and columns in multiples of {columns}."
                )
        if self.dit and not 0 <= self.sensor_id < self.dit.sensors - len(self.more_sensors):
            raise InputError(
                f"The model has {1 + len(self.more_sensors)} sensors from row {self.sensor_id} on, and its DiT has "
                f"{self.dit.sensors} rows for them. Raise dit.sensors."
            )
        if self.dit and self.dit.detail_width and self.dit.predicts != "clean":
            raise InputError("The DiT's detail head starts as the geometry, which is no velocity. Set predicts=clean.")
        if self.text and not (self.dit and self.dit.text_width):
            raise InputError("The model has text, and its DiT has no cross-attention. Set dit.text_width.")
        if self.sampler.text_guidance != 1 and not self.text:
            raise InputError("The model was not trained on text, so it has no text guidance. Leave it out.")
        if self.dit and self.dit.latent_channels != self.tokenizer.latent_channels:
            raise InputError(
                f"The DiT takes {self.dit.latent_channels} latent channels and the tokenizer makes "
                f"{self.tokenizer.latent_channels}; use the tokenizer that the DiT was trained with."
            )

    def with_precision(self, precision: Precision) -> Self:
        """`default` is the package's own types, with the tokenizer in float16 on a GPU. `float8` adds to that."""
        if precision not in get_args(Precision):
            raise InputError(f"Got precision {precision!r}; expected one of {', '.join(get_args(Precision))}.")
        tokenizer, dit = self.tokenizer, self.dit and dataclasses.replace(self.dit, float8=precision == "float8")
        if precision == "float32":
            tokenizer = dataclasses.replace(tokenizer, dtype="float32")
            dit = dit and dataclasses.replace(dit, dtype="float32")
        elif devices.platform() == "gpu":  # as fast as bfloat16, with an eighth of its error
            tokenizer = dataclasses.replace(tokenizer, dtype="float16")
        return dataclasses.replace(self, tokenizer=tokenizer, dit=dit)

    @property
    def grids(self) -> list[Self]:
        """The same model on each of its sensors."""
        each = enumerate((self.sensor, *self.more_sensors), self.sensor_id)
        return [dataclasses.replace(self, sensor=sensor, sensor_id=row, more_sensors=()) for row, sensor in each]

    def grid_for(self, sensor: Sensor) -> Self:
        """On the sensor that has about as many beams as this one, and among those the nearest beams."""

        def distance(config: ModelConfig) -> tuple[int, float]:
            gap_rad = np.abs(config.sensor.elevation_rad[:, None] - sensor.elevation_rad)
            return abs(round(math.log2(config.sensor.rows / sensor.rows))), gap_rad.min(0).mean() + gap_rad.min(
                1
            ).mean()

        return min(self.grids, key=distance)

    def mounted_like(self, sensor: Sensor) -> Self:
        """The networks see the vehicle's front in the middle column, in whichever frame the poses are given."""
        return dataclasses.replace(self, sensor=self.sensor.mounted_like(sensor))

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        factor = self.tokenizer.compression
        return self.sensor.rows // factor, self.sensor.columns // factor, self.tokenizer.latent_channels

    def draw_layout(self, sweeps: Sweep, segments: Segments, boxes: BoxSlots) -> RangeImages:
        c = self.conventions
        range_m = draw_layout(
            self.sensor, sweeps, segments, boxes, box_edge_pixels=c.box_edge_pixels, clip_to_fan=c.clip_to_fan
        )
        return shaded(range_m, 0) if self.tokenizer.intensity else range_m

    @property
    def memory(self) -> SpatialMemory:
        c = self.conventions
        return SpatialMemory(
            self.sensor,
            self.cache,
            c.clip_to_fan,
            c.drop_moving,
            c.hole_pixels,
            c.actor_layer,
            self.tokenizer.intensity,
        )
