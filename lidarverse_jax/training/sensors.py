"""One set of weights on several sensors. Each step takes one, and its batch is `{the sensor's number: examples}`.

A dictionary's keys are static, so the one training step compiles once for each sensor.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from lidarverse_jax.objectives.objective import Objective
from lidarverse_jax.training.batches import Batches


def joint(objectives: Mapping[int, Objective]) -> Objective:
    """Of objectives that differ only in their sensor."""

    def prepare(networks: Any, example: Mapping[int, Any], *keys: Any) -> dict[int, Any]:
        return {number: objectives[number].prepare(networks, own, *keys) for number, own in example.items()}

    def loss(update: int) -> Callable[..., Any]:
        def of_its_sensor(networks: Any, prepared: Mapping[int, Any], key: Any) -> Any:
            ((number, own),) = prepared.items()
            return objectives[number].updates[update].loss(networks, own, key)

        return of_its_sensor

    first = next(iter(objectives.values()))
    return first._replace(prepare=prepare, updates=tuple(u._replace(loss=loss(i)) for i, u in enumerate(first.updates)))


def in_turns(sources: Mapping[int, Batches], turns: Sequence[int]) -> Batches:
    def batches(first: int) -> Iterator[dict[int, Any]]:
        laps, begun = divmod(first, len(turns))
        streams = {n: own(laps * turns.count(n) + turns[:begun].count(n)) for n, own in sources.items()}
        return ({n: next(streams[n])} for n in itertools.islice(itertools.cycle(turns), begun, None))

    return batches
