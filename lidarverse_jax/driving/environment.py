"""Gymnasium environments: an action goes in, and a scan comes out."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from lidarverse_data.compensation import as_measured
from lidarverse_data.drive import Drive
from lidarverse_data.errors import InputError, optional
from lidarverse_data.sensor import Sensor, load_sensor
from lidarverse_data.vehicle import COMMANDS
from lidarverse_jax.driving.episode import FULL_ACTION, Episode, Sensors, Signals, checked_actions
from lidarverse_jax.driving.scenes import ProceduralScene, RecordedScene
from lidarverse_jax.rendering.shading import shade_of, shaded_image, to_intensity
from lidarverse_jax.simulation.simulator import Simulator
from lidarverse_jax.weights.loading import load
from lidarverse_jax.weights.package import Model

gym = optional("gymnasium", "gym", "The environment")

EXACT = "exact"
MAX_SCANS = 2000  # of an episode, all of which are kept

_FIRST_OWN_SCENE = 2**20  # those of `evaluate` have lower numbers


class _Rules:
    """What both environments are made of."""

    def __init__(
        self,
        model: Model | str = "mini",
        *,
        drive: Drive | None = None,
        sensor: Sensor | str | None = None,
        scans_per_step: int = 1,
        max_scans: int = 150,
    ) -> None:
        if not 1 <= scans_per_step <= max_scans <= MAX_SCANS:
            raise InputError(
                f"Got {scans_per_step} scans a step and {max_scans} in all; expected 1 to {MAX_SCANS}, and one step."
            )
        if drive and (model == EXACT or sensor):
            raise InputError("A recorded drive has its own sensor, and no exact ray caster. Give only a model with it.")
        self._recorded = drive and RecordedScene(drive)
        self._sensor = Episode(self._recorded).sensor if self._recorded else load_sensor(sensor or "mini32")
        self.simulator = None
        if model != EXACT:
            self.simulator = Simulator(model if isinstance(model, Model) else load(model), sensor=self._sensor)
            if not self.simulator.scheduler.causal:
                raise InputError(f"{self.simulator.model.name} makes one clip; an environment needs a causal model.")
        self.count, self._max_scans, self._each = scans_per_step, max_scans, (scans_per_step,) * (scans_per_step > 1)

        def box(low: Any, high: Any, *shape: int) -> Any:
            return gym.spaces.Box(*(np.broadcast_to(np.float32(end), shape) for end in (low, high)))

        top_mps = 100 + FULL_ACTION[0] * max_scans / self._sensor.rate_hz
        self.action_space = box(-1, 1, *self._each, 2)
        self.observation_space = gym.spaces.Dict(
            range_m=box(0, self._sensor.max_range_m, *self._each, *self._sensor.shape),
            intensity=box(0, 1, *self._each, *self._sensor.shape),
            ego=box([0, -2 * FULL_ACTION[0], -np.pi / 2], [top_mps, 2 * FULL_ACTION[0], np.pi / 2], 3),
            command=gym.spaces.Discrete(len(COMMANDS)),
        )

    def begin(self, random: np.random.Generator, scene: int | None = None) -> tuple[Episode, int]:
        """An episode, and its model's seed."""
        drawn, seed = random.integers(_FIRST_OWN_SCENE, 2**31, 2).tolist()
        return Episode(self._recorded or ProceduralScene(drawn if scene is None else scene, self._sensor)), seed

    def observation(self, episode: Episode) -> dict[str, Any]:
        """Before the first step, the oldest scan fills in for those that the past lacks."""
        images = [shaded_image(scan, self._sensor) for scan in as_measured(episode.seen(self.count)).scans()]
        range_m = np.reshape([images[0]] * (self.count - len(images)) + images, (*self._each, *self._sensor.shape))
        range_m, intensity = np.minimum(range_m, self._sensor.max_range_m), to_intensity(shade_of(range_m))
        ego, command = np.array(episode.vehicle[2:], np.float32), np.int64(COMMANDS.index(episode.command))
        return {"range_m": range_m, "intensity": intensity, "ego": ego, "command": command}

    def outcome(self, episode: Episode, signals: Signals) -> tuple[float, bool, bool]:
        """The reward, and whether it is terminated and truncated."""
        ended = signals.collision or signals.off_road
        return signals.progress_m, ended, not ended and (episode.is_over or episode.frame >= self._max_scans)


class DriveEnv(gym.Env):  # type: ignore[name-defined]
    """A vehicle on a procedural trip, or in a recorded drive.

    Args:
        model: the world model that is its sensor, or `"exact"` for the procedural ray caster.
        drive: a log, to start after its fifth scan; by default each episode is a new procedural trip.
        sensor: of a procedural trip; by default `mini32`.
        scans_per_step: with more than one, an action and an observation each have a row for every scan.
        max_scans: an episode is truncated after so many.
    """

    def __init__(self, model: Model | str = "mini", **settings: Any) -> None:
        self._rules = _Rules(model, **settings)
        self._sensors: Sensors | None = None
        self.action_space, self.observation_space = self._rules.action_space, self._rules.observation_space

    @property
    def episode(self) -> Episode:
        return _begun(self._sensors).episodes[0]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """`options={"scene": N}` chooses a procedural trip."""
        super().reset(seed=seed)
        episode, own_seed = self._rules.begin(self.np_random, (options or {}).get("scene"))
        self._sensors = Sensors(self._rules.simulator, [episode], [own_seed])
        return self._rules.observation(episode), {}

    def step(self, action: ArrayLike) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        signals = self.episode.drive(checked_actions(action, self.action_space.shape).reshape(-1, 2) * FULL_ACTION)
        _begun(self._sensors).scan([self._rules.count])
        return self._rules.observation(self.episode), *self._rules.outcome(self.episode, signals), signals._asdict()


class DriveVectorEnv(gym.vector.VectorEnv):  # type: ignore[name-defined]
    """`DriveEnv`s whose scans are made as one batch. One that has ended starts again on the next step."""

    metadata: ClassVar = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}

    def __init__(self, num_envs: int, model: Model | str = "mini", **settings: Any) -> None:
        if num_envs < 1:
            raise InputError(f"Got {num_envs} environments; expected at least 1.")
        self.num_envs, self._rules = num_envs, _Rules(model, **settings)
        self._sensors: Sensors | None = None
        for name in "action_space", "observation_space":
            setattr(self, f"single_{name}", space := getattr(self._rules, name))
            setattr(self, name, gym.vector.utils.batch_space(space, num_envs))

    @property
    def episodes(self) -> list[Episode]:
        return _begun(self._sensors).episodes

    def _observations(self) -> dict[str, np.ndarray]:
        each = [self._rules.observation(episode) for episode in self.episodes]
        return {name: np.stack([own[name] for own in each]) for name in each[0]}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Environment `i` is a `DriveEnv` with the seed `seed + i`."""
        super().reset(seed=seed)
        if seed is not None or self._sensors is None:
            self._randoms = [gym.utils.seeding.np_random(self.np_random_seed + i)[0] for i in range(self.num_envs)]
        self._ended = np.zeros(self.num_envs, bool)
        begun = (self._rules.begin(random, (options or {}).get("scene")) for random in self._randoms)
        self._sensors = Sensors(self._rules.simulator, *zip(*begun, strict=True))
        return self._observations(), {}

    def step(self, actions: ArrayLike) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        sensors, outcomes, infos = _begun(self._sensors), [], {}  # type: ignore[var-annotated]
        for i, pedals in enumerate(checked_actions(actions, self.action_space.shape) * FULL_ACTION):
            if self._ended[i]:
                sensors.restart(i, *self._rules.begin(self._randoms[i]))
                outcomes.append((0.0, False, False))
            else:
                signals = self.episodes[i].drive(pedals.reshape(-1, 2))
                outcomes.append(self._rules.outcome(self.episodes[i], signals))
                infos = self._add_info(infos, signals._asdict(), i)
        sensors.scan((self._rules.count * ~self._ended).tolist())
        rewards, terminated, truncated = map(np.array, zip(*outcomes, strict=True))
        self._ended = terminated | truncated
        return self._observations(), rewards, terminated, truncated, infos


def _begun(sensors: Sensors | None) -> Sensors:
    if sensors is None:
        raise InputError("The environment has no episode yet. Call reset first.")
    return sensors


gym.register("LidarVerse-v0", f"{__name__}:DriveEnv", vector_entry_point=f"{__name__}:DriveVectorEnv")
