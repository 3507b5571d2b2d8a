"""Examples for the planner: the last scans of a procedural trip, and what the expert does next."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from lidarverse_data.errors import InputError
from lidarverse_jax.models.action_dit import status_of
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.models.dit import Conditions
from lidarverse_jax.models.initial import Networks
from lidarverse_jax.objectives.flow import LatentClips
from lidarverse_jax.objectives.planning import Planned, features_of
from lidarverse_jax.simulation.planning import PAST_FRAMES
from lidarverse_jax.streets import expert, scanner, trips
from lidarverse_jax.training.examples import ConditionedClips, Episodes, encoded
from lidarverse_jax.training.sources import Clip


@dataclasses.dataclass(frozen=True)
class Trips:
    """`Planned`. Nothing that it tells the networks is later than the newest scan."""

    restricted_share: float = 0.0  # these three are as in `Episodes`
    unshaded_share: float = 0.0
    unboxed_share: float = 1.0
    world_clips: ConditionedClips | None = None  # for a world model that is trained too

    reads = "tokenizer", "dit"

    @property
    def frames(self) -> int:
        return self.world_clips.frames if self.world_clips else 1

    @property
    def lead_share(self) -> float:
        return self.world_clips.lead_share if self.world_clips else 0

    def past(self, config: ModelConfig, tokenizer: Any, clip: Clip, key: Array) -> LatentClips:
        """As a simulator has these scans, and then a frame to be made at the last one's pose."""
        evidence = {name: getattr(self, name) for name in ("restricted_share", "unshaded_share", "unboxed_share")}
        rules = Episodes(PAST_FRAMES + 1, (PAST_FRAMES,), 1.0, geometry_shares=(0, 1.0, 0), prefill=True, **evidence)
        again = np.minimum(np.arange(rules.frames), PAST_FRAMES - 1)
        e = rules.episode(config, clip._replace(scans=jax.tree.map(lambda x: x[again], clip.scans)), key, key)
        geometry_m = config.memory.render(e.world, e.scans.sweeps, e.scans.boxes)
        observed, geometry = encoded(config, tokenizer, jnp.stack([e.scans.range_m, geometry_m])[:, :-1], key)
        geometry = jnp.concatenate([geometry, encoded(config, tokenizer, geometry_m[None, -1:], key)[0]])
        ego = None if e.ego is None else e.ego * e.known[:, None]
        told = Conditions(0 * geometry, geometry, e.known, jnp.int32(config.sensor_id), None, ego)
        return LatentClips(observed[again], told)

    def __call__(self, config: ModelConfig, networks: Networks, clip: Clip, key: Array, batch_key: Array) -> Planned:
        if config.planner is None or config.planner.sensor_id != config.sensor_id:
            raise InputError("The stage takes a sensor that is not the planner's. Set sensor_turns to its sensor_id.")
        (trip_key, rig_key, world_key), frames = jax.random.split(key, 3), jnp.arange(1 - PAST_FRAMES, 1)
        trip, plan = expert.fair_trip(trip_key)
        seen = scanner.clip(trip.street, config.sensor, frames, trips.sweeps_at(trip, frames, config.sensor.rate_hz))
        vehicle = trips.vehicle_at(trip, jnp.float32(0))
        past = self.past(config, networks["tokenizer"], Clip(seen.scans, seen.map), rig_key)
        example = Planned(status_of(vehicle, trip.route.command(vehicle.place_m)), plan)
        if self.world_clips:
            clips: Any = self.world_clips(config, networks["tokenizer"], clip, world_key, batch_key)
            return example._replace(past=past, clips=clips)
        return example._replace(features=features_of(config, networks["dit"], jax.tree.map(lambda x: x[None], past))[0])
