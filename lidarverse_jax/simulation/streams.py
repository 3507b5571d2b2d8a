"""Many independent runs of one simulator, as one batch that is split over the devices."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError
from lidarverse_data.scan import Scan
from lidarverse_jax import compiling, sharding
from lidarverse_jax.models.config import ModelConfig
from lidarverse_jax.simulation.course import Controls
from lidarverse_jax.simulation.simulator import Simulator, SimulatorState, advance, require_room
from lidarverse_jax.simulation.step import State


@functools.partial(jax.jit, donate_argnums=0)
def _put(batch: State, index: int, state: State) -> State:
    return jax.tree.map(lambda old, new: old.at[index].set(new), batch, state)


@functools.cache
def compiled_batch(config: ModelConfig, mesh: Mesh) -> jax.stages.Wrapped:
    """`advance` for a batch of states and blocks. The devices share nothing but the weights."""
    return compiling.jit(sharding.map_examples(mesh, functools.partial(advance, config), turns=1), donate_argnums=1)


def _with_actor_room(state: State, capacity: int) -> State:
    return state._replace(world=state.world._replace(actors=state.world.actors.resized(capacity)))


class Streams:
    """Runs that step together, in place. Each goes on as it would alone, apart from rounding.

    `streams[i] = simulator.reset(...)` restarts one, and `streams[i]` is a copy of its state, to save or to branch.

    Args:
        states: where the streams start. They are copied, so one state may start many.
        devices: by default, as many of this process's devices as share the streams evenly.
    """

    def __init__(
        self, simulator: Simulator, states: Iterable[SimulatorState], devices: Sequence[Any] | None = None
    ) -> None:
        states = list(states)
        if not simulator.scheduler.causal:
            raise InputError(
                f"{simulator.model.name} is bidirectional and makes one clip; streams need a causal model."
            )
        if not states or (devices and len(states) % len(devices)):
            raise InputError(f"Got {len(states)} states; expected at least one, and the same number for each device.")
        self._simulator, self._courses = simulator, [state.course for state in states]
        self._config = simulator.config.mounted_like(states[0].course.sensor)
        self._mesh = sharding.data_mesh(len(states), devices or jax.local_devices())
        self._weights = jax.device_put(simulator.weights, sharding.replicated(self._mesh))
        room = max(state.usable().world.actors.capacity for state in states)
        alike = [_with_actor_room(self._checked(state, states[0].device), room) for state in states]
        self._batch = sharding.stack_examples(self._mesh, alike)

    @property
    def device_count(self) -> int:
        return self._mesh.size

    def __len__(self) -> int:
        return len(self._courses)

    def __getitem__(self, index: int) -> SimulatorState:
        index = range(len(self))[index]
        return SimulatorState(sharding.example_of(self._batch, index), self._courses[index])

    def __setitem__(self, index: int, state: SimulatorState) -> None:
        index, device = range(len(self))[index], self._checked(state, self._batch)
        room = max(device.world.actors.capacity, self._batch.world.actors.capacity)
        device = jax.device_put(_with_actor_room(device, room), sharding.replicated(self._mesh))
        batch = _put(_with_actor_room(self._batch, room), index, device)
        self._batch, self._courses[index] = jax.device_put(batch, sharding.by_example(self._mesh)), state.course

    def warm_up(self) -> None:
        """Compile the step now. No stream changes."""
        self._advance([None] * len(self))

    def step(self, controls: Sequence[Controls | None]) -> list[Drive | None]:
        """Make one scan for each pose of each stream's controls. A stream that is given `None` waits."""
        if len(controls) != len(self):
            raise InputError(f"Got {len(controls)} controls; expected one, or None, for each of {len(self)} streams.")
        scheduler = self._simulator.scheduler
        controls = [own and course.posed(own) for course, own in zip(self._courses, controls, strict=True)]
        plans = [list(scheduler.blocks(c, own)) if own else [] for c, own in zip(self._courses, controls, strict=True)]
        scans: list[list[Scan]] = [[] for _ in controls]
        for planned in itertools.zip_longest(*plans):
            range_m, overflow = self._advance([each and each[1] for each in planned])
            for index in (index for index, each in enumerate(planned) if each):
                self._courses[index], block = planned[index]
                scans[index] += self._courses[index].scans(scheduler.config, block, range_m[index])
            require_room(overflow)
        return [self._courses[i].drive(own, scans[i]) if own else None for i, own in enumerate(controls)]

    def _advance(self, blocks: Sequence[Any]) -> Any:
        blocks = self._simulator.scheduler.alike(blocks)
        stacked = jax.device_put(jax.tree.map(lambda *x: np.stack(x), *blocks), sharding.by_example(self._mesh))
        self._batch, output = compiled_batch(self._config, self._mesh)(self._weights, self._batch, stacked)
        return jax.device_get(output)

    def _checked(self, state: SimulatorState, like: State) -> State:
        if self._simulator.config.mounted_like(state.course.sensor) != self._config:
            raise InputError(
                f"{state.course.sensor.name} faces or starts its sweeps another way than the other streams' sensor. "
                "Give it Streams of its own."
            )
        found, expected = (device.world.voxels.store.capacity for device in (state.usable(), like))
        if found != expected:
            raise InputError(f"A state has a cache of {found} voxels, and the other streams {expected}. Use one size.")
        return state.device
