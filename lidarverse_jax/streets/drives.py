"""A procedural street as a `Drive`."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping

import jax
import numpy as np

from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError, require_seed
from lidarverse_data.poses import Sweep, invert
from lidarverse_data.scan import Scan
from lidarverse_data.scene import Boxes, Map
from lidarverse_data.selection import MAX_FRAMES, Selection, frame_numbers
from lidarverse_data.sensor import Sensor, load_sensor
from lidarverse_data.trajectory import checked_poses
from lidarverse_jax.rendering.layout import Segments
from lidarverse_jax.rendering.shading import scan_of
from lidarverse_jax.streets import road, roadside, scanner, traffic
from lidarverse_jax.streets.weather import WEATHER, in_weather

_new_street, _natural = jax.jit(road.new_street), jax.jit(road.natural)
_scan = jax.jit(scanner.scan, static_argnums=1)
_MAP_EVERY = 10  # frames; the stretch that is built around the vehicle is far longer than it drives in that time


@contextlib.contextmanager
def _on_the_host() -> Iterator[None]:
    """A GPU takes a minute to compile what a CPU does in seconds, and one scan at a time would not repay it."""
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield


@functools.partial(jax.jit, static_argnums=2)
def _annotations(street: road.Street, frame: jax.Array, rate_hz: float) -> tuple:
    time_s = frame / rate_hz
    along_m = road.ego_along_m(street, time_s)
    around = traffic.objects_at(street, time_s, along_m), roadside.map_lines(street, along_m)
    return road.ego_sweep(street, time_s, 1 / rate_hz), *around


def boxes_of(objects: traffic.Objects) -> Boxes:
    boxes, label = jax.tree.map(lambda x: x[objects.boxes.valid], objects)
    poses, sizes_m = boxes.world_from_box.astype(np.float64), boxes.size_m.astype(np.float64)
    return Boxes(poses, sizes_m, tuple(map(str, boxes.track)), tuple(traffic.LABELS[i] for i in label), boxes.moving)


def map_of(stretches: Iterable[Mapping[str, Segments]]) -> Map:
    """With each line once."""
    each = (pair for around in stretches for pair in jax.device_get(around).items())
    lines = {(kind, ends.tobytes()): ends for kind, part in each for ends in part.ends_m[part.valid]}
    return Map(tuple(ends.astype(np.float64) for ends in lines.values()), tuple(kind for kind, _ in lines))


@_on_the_host()
def scanned(street: road.Street, sensor: Sensor, frame: int, sweep: Sweep | None = None) -> Scan:
    range_m = np.asarray(_scan(street, sensor, np.int32(frame), sweep)[0].range_m)
    return scan_of(sensor, range_m, measured=True, has_shade=True)


def seed_key(seed: int) -> jax.Array:
    require_seed(seed)
    return jax.random.key(seed)


@_on_the_host()
def procedural_drive(
    seed: int = 0,
    frames: Selection = 20,
    sensor: Sensor | str = "mini64",
    weather: str = "clear",
    *,
    natural: bool = True,
) -> Drive:
    """A drive along the street of that seed, with exact poses, tracked boxes and a map. Scans are made on demand.

    A `natural` street has hills, ragged foliage and clutter, and its scans lose rays as real ones do. Else it is flat.
    """
    numbers, sensor = frame_numbers(frames), load_sensor(sensor)
    if numbers[-1] >= MAX_FRAMES:
        raise InputError(f"Got frame {numbers[-1]}; expected one below {MAX_FRAMES}.")
    if weather not in WEATHER:
        raise InputError(f"Got weather {weather!r}; expected one of {', '.join(WEATHER)}.")
    street = _new_street(seed_key(seed))
    street = in_weather(_natural(street) if natural else street, list(WEATHER).index(weather))
    sweeps, boxes, mapped = [], [], -_MAP_EVERY
    lines = []
    for frame in numbers:
        sweep, objects, around = jax.device_get(_annotations(street, np.int32(frame), sensor.rate_hz))
        sweeps.append(sweep)
        boxes.append(boxes_of(objects))
        if frame >= mapped + _MAP_EVERY or frame == numbers[-1]:
            mapped = frame
            lines.append(around)

    scan = functools.partial(scanned, street, sensor)
    starts, motions = (checked_poses(part, "the street") for part in zip(*sweeps, strict=True))
    vector_map = map_of(lines)
    times_s, name = (
        np.array(numbers) / sensor.rate_hz,
        f"procedural street {seed}" + f" in {weather}" * (weather != "clear"),
    )
    return Drive(
        numbers, scan, starts, times_s, sensor, tuple(boxes), vector_map, 0.0, invert(motions), "procedural", name
    )
