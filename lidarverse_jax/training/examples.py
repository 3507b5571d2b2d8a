"""From a clip of scans to a training example, on the device.

Each kind is a dataclass with a number of `frames`, that maps `(config, tokenizer, clip, key, batch_key)` to an example.
If it `reads` some networks, it is given those by name in place of the tokenizer, as they were when the stage began.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lidarverse_data.errors import InputError
from lidarverse_jax.memory.spatial import Scans
from lidarverse_jax.models import codec
from lidarverse_jax.models.codec import Variables
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.dit import Conditions
from lidarverse_jax.models.ego import ego_state
from lidarverse_jax.objectives.flow import LatentClips
from lidarverse_jax.objectives.resampling import Live
from lidarverse_jax.objectives.rollout import Episode, with_static_memory
from lidarverse_jax.rendering.points import RangeImages, nearer
from lidarverse_jax.training.flaws import as_a_rig_gives, roughened
from lidarverse_jax.training.sources import Clip, lead_frames

_CACHE_BOXES = 128  # the same for streets and recorded drives, so that their examples have one shape
_LAYOUT_SLACK_M = 2.0  # how far behind its box's face an object's surface may lie


def _layout(config: ModelConfig, clip: Clip) -> RangeImages:
    return config.draw_layout(clip.scans.sweeps, clip.map, clip.scans.boxes)


def encoded(config: ModelConfig, tokenizer: Variables, range_m: Float[Array, "n t h w"], key: Array) -> Array:
    def encode(one: tuple[Array, Array]) -> Array:
        return codec.encode(config, tokenizer, one[0][None], one[1][None])[0][0]

    return jax.lax.map(encode, (range_m, jax.random.normal(key, (*range_m.shape[:2], *config.latent_shape))))


@dataclasses.dataclass(frozen=True)
class RangeClips:
    """Clips of range images in metres, for the tokenizer."""

    frames: int = 8
    layout_share: float = 0.0  # clips that show the map and boxes instead of scans
    restricted_share: float = 0.0  # clips with a narrower fan, or with blind spots
    unshaded_share: float = 0.0  # clips whose intensity is unknown

    def __call__(self, config: ModelConfig, tokenizer: Variables, clip: Clip, key: Array, batch_key: Array) -> Array:
        kind_key, fan_key = jax.random.split(key)
        range_m = as_a_rig_gives(config, clip.scans.range_m, self.restricted_share, self.unshaded_share, fan_key)
        if not self.layout_share:
            return range_m
        return jax.lax.cond(
            jax.random.bernoulli(kind_key, self.layout_share), lambda: _layout(config, clip), lambda: range_m
        )


@dataclasses.dataclass(frozen=True)
class Episodes:
    """An `Episode`: a clip with a draw of the evidence that the three tasks give. The defaults are the authors'.

    The known frames, the layout and the geometry are drawn independently, as values, so no draw recompiles anything.
    """

    frames: int = 21
    known_frames: tuple[int, ...] = (1, 2, 4, 8, 10, 12, 16)
    known_share: float = 0.5  # clips that start with observed frames
    layout_share: tuple[float, float] = (0.5, 0.5)  # clips with a layout: of those without evidence, and of the rest
    geometry_shares: tuple[float, float, float] = (0.1, 0.45, 0.45)  # dropped, rolling, frozen
    source_frames: tuple[int, ...] = (1, 2, 4, 8, 10, 12, 16, 20)  # frozen geometry is made from the first so many
    source_share: float = 0.0  # if set, it is made from the known frames and this share of the others instead
    per_clip: bool = False  # each clip has its own draw; else the batch shares one
    prefill: bool = False  # known frames are in the rolling cache from the start, as they are in a simulator
    unboxed_share: float = 0.0  # clips whose rolling cache is told of no boxes, as most logs have none
    restricted_share: float = 0.0  # clips with a narrower fan, or with blind spots
    unshaded_share: float = 0.0  # clips whose evidence has no intensity
    unmapped_share: float = 0.0  # layouts that show the boxes alone
    # Clips with geometry that have a block of scans behind them, as all but the start of a run has. It fills the
    # rolling cache, or is among the frozen geometry's sources.
    lead_share: float = 0.0
    rough_share: float = 0.0  # clips whose rolling cache gets scans with errors like a model's own
    text_dropout: float = 0.2
    ego_dropout: float = 0.1

    def __post_init__(self) -> None:
        if self.known_share and not 0 < min(self.known_frames, default=0) <= max(self.known_frames) < self.frames:
            raise InputError(f"known_frames is {self.known_frames}; expected counts from 1 to below {self.frames}.")
        if min(self.geometry_shares) < 0 or abs(sum(self.geometry_shares) - 1) > 1e-6:
            raise InputError(f"geometry_shares is {self.geometry_shares}; expected three shares that add up to 1.")

    def episode(self, config: ModelConfig, clip: Clip, key: Array, batch_key: Array) -> Episode:
        """All but its latents."""
        frame, memory, (key, fan_key) = (
            jnp.arange(self.frames),
            with_static_memory(config).memory,
            jax.random.split(key),
        )
        keys = jax.random.split(key if self.per_clip else batch_key, 4)
        voxels = (self.frames + lead_frames(self)) * clip.scans.range_m[0].size
        has_prefix, has_layout, boxed = jax.random.uniform(keys[0], (3,))
        known = jax.random.choice(keys[1], jnp.array(self.known_frames)) * (has_prefix < self.known_share)
        mode = jax.random.choice(keys[2], 3, p=jnp.array(self.geometry_shares))
        with_layout = has_layout < jnp.where((known > 0) | (mode == 2), self.layout_share[1], self.layout_share[0])
        if self.source_share:
            luck = jax.random.uniform(keys[3], (self.frames,))
            sources = (luck < self.source_share) | (luck == luck.min()) | (frame < known)
        else:
            sources = frame < jax.random.choice(keys[3], jnp.array(self.source_frames))

        # Only the evidence has a restricted view. A model that made such scans too would drift into making them.
        evidence_m = as_a_rig_gives(config, clip.scans.range_m, self.restricted_share, self.unshaded_share, fan_key)

        def as_told(scans: Scans, range_m: RangeImages) -> Scans:
            boxes = scans.boxes._replace(valid=scans.boxes.valid & (boxed >= self.unboxed_share))
            return scans._replace(range_m=range_m, boxes=boxes.foremost(_CACHE_BOXES))

        scans = as_told(clip.scans, jnp.where((frame < known)[:, None, None], evidence_m, clip.scans.range_m))
        world, frozen_m, lead = memory.empty(voxels, 1), jnp.zeros_like(evidence_m), clip.lead
        if lead:
            led = jax.random.bernoulli(jax.random.fold_in(keys[0], 1), self.lead_share)
            lead_m = as_a_rig_gives(config, lead.range_m, self.restricted_share, self.unshaded_share, fan_key)
            lead = lead._replace(range_m=lead_m, valid=lead.valid & led)
            sources &= ~led | (frame < known) | (self.frames > 1)  # a lone frame would be its own source
            recalled = as_told(lead, roughened(lead_m, self.rough_share, jax.random.fold_in(key, 6)))
            world = jax.lax.cond(led & (mode == 1), memory.recall, lambda same, _: same, world, recalled)
        if self.prefill and self.geometry_shares[1]:  # what is never drawn is not compiled
            world, scans = memory.observe(world, scans, known * (mode == 1)), scans._replace(valid=frame >= known)
        if self.geometry_shares[2]:

            def frozen() -> RangeImages:
                start = memory.empty(voxels, self.frames + lead_frames(self))
                given = clip.scans._replace(range_m=evidence_m, valid=sources)
                return memory.frozen_geometry(memory.freeze(start, lead) if lead else start, given)

            frozen_m = jax.lax.cond(mode == 2, frozen, lambda: frozen_m)

        mapped, captioned, has_ego = jax.random.uniform(jax.random.fold_in(key, 4), (3,))
        clip = clip._replace(map=clip.map._replace(valid=clip.map.valid & (mapped >= self.unmapped_share)))
        with_layout &= clip.map.valid.any() | clip.scans.boxes.valid.any()
        text = ego = None
        if clip.text is not None and clip.murky is not None:
            # Weather that no evidence shows keeps its words, so that no text means clear.
            text = clip.text * ((captioned >= self.text_dropout) | (clip.murky & (known == 0) & (mode < 2)))
        if config.dit and config.dit.ego_state:
            ego = ego_state(config.sensor, clip.scans.sweeps.world_from_start) * (has_ego >= self.ego_dropout)
        told = _layout(config, clip), frozen_m, with_layout, mode > 0, mode == 1, text, ego
        return Episode(scans, world, frame < known, None, *told)

    def __call__(self, config: ModelConfig, tokenizer: Variables, clip: Clip, key: Array, batch_key: Array) -> tuple:
        key, noise_key = jax.random.split(key)
        episode = self.episode(config, clip, key, batch_key)
        observed = encoded(config, tokenizer, episode.scans.range_m[None, : max(self.known_frames)], noise_key)[0]
        return episode._replace(observed=jnp.pad(observed, [(0, self.frames - len(observed))] + [(0, 0)] * 3))


@dataclasses.dataclass(frozen=True)
class ConditionedClips(Episodes):
    """`LatentClips`: an episode whose rolling geometry comes from the true scans, with everything encoded."""

    pixels: bool = False  # also keep the scans, for a loss on decoded pixels
    shaped_share: float = 0.0  # clips with a layout whose geometry shows its objects, as it does those with a shape
    live: bool = False  # leave the rolling geometry to the objective; see `Resampling`
    # If set, they are single scans up to so many frames apart. All are to be made, and known ones then enter the cache.
    spacing: int = 0
    consecutive: int = 0  # with a spacing, so many of the last frames are an ordinary clip instead

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.spacing < 0 or (self.spacing and not self.live) or (self.live and self.lead_share):
            raise InputError(
                f"Got spacing {self.spacing}, live {self.live} and lead_share {self.lead_share}; "
                "expected a spacing only for live examples, and a lead only for others."
            )
        if not 0 <= self.consecutive < (self.frames if self.spacing else 1):
            raise InputError(f"consecutive is {self.consecutive}; expected 0 or, with a spacing, below {self.frames}.")

    @property
    def singles(self) -> int:
        return self.frames - self.consecutive if self.spacing else 0

    def __call__(self, config: ModelConfig, tokenizer: Variables, clip: Clip, key: Array, batch_key: Array) -> tuple:
        key, noise_key = jax.random.split(key)
        e = self.episode(config, clip, key, batch_key)
        range_m, geometry_m, roll = e.scans.range_m, e.frozen_m, with_static_memory(config).memory.rolling_geometry
        alone = jnp.arange(self.frames) < self.singles
        range_m = jnp.where(alone[:, None, None], clip.scans.range_m, range_m)
        if self.geometry_shares[1] and (self.frames > 1 or clip.lead) and not self.live:
            made = e.scans._replace(range_m=roughened(range_m, self.rough_share, jax.random.fold_in(key, 7)))
            geometry_m = jax.lax.cond(e.rolling, roll, lambda *_: e.frozen_m, e.world, made)
        in_layout = e.use_layout & (e.layout_m > 0) & (jnp.abs(e.layout_m - range_m) < _LAYOUT_SLACK_M)
        if self.shaped_share:
            boxes_m = _layout(config, clip._replace(map=clip.map._replace(valid=jnp.zeros_like(clip.map.valid))))
            shown = (
                in_layout
                & (boxes_m == e.layout_m)
                & jax.random.bernoulli(jax.random.fold_in(key, 5), self.shaped_share)
            )
            geometry_m = nearer(geometry_m, range_m * shown)
        images = [range_m, e.layout_m] + [geometry_m] * (self.geometry_shares[0] < 1 and not self.live)
        latents = encoded(config, tokenizer, jnp.stack(images), noise_key)
        given = latents[1] * e.use_layout, latents[-1] * e.use_geometry, e.known, jnp.int32(config.sensor_id)
        told = Conditions(*given, e.text, e.ego)
        clips = LatentClips(latents[0], told, *(range_m, in_layout) * self.pixels)
        if not self.live:
            return clips
        live = Live(e.scans._replace(valid=e.known), geometry_m, e.use_geometry, e.rolling)
        if self.spacing:
            live, ego = live._replace(singles=alone[: self.singles]), None
            if self.consecutive and e.ego is not None:
                own = ego_state(config.sensor, clip.scans.sweeps.world_from_start[self.singles :]) * e.ego[-1, 0]
                ego = jnp.pad(own, ((self.singles, 0), (0, 0)))  # the first feature was 0 if it was dropped
            told = told._replace(known=e.known & ~alone, ego=ego)
        return clips._replace(conditions=told._replace(geometry=None), live=live)  # type: ignore[arg-type]
