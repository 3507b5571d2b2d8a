"""The one training loop: the host's side of a stage."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from lidarverse_data.errors import InputError
from lidarverse_jax.training import hosts
from lidarverse_jax.training.batches import Batches
from lidarverse_jax.training.checkpoints import Checkpoints
from lidarverse_jax.training.journal import Journal
from lidarverse_jax.training.step import Learner, Report, TrainState
from lidarverse_jax.training.utilisation import peak_flops_per_second
from lidarverse_jax.training.validation import Validation

_MOST_SKIPPED = 3  # in a row. One bad batch must not end a run, since the resumed run would meet it again


@dataclasses.dataclass
class Stopped(Exception):
    """The run was asked to stop, and has saved."""

    step: int
    signal: int

    def __str__(self) -> str:
        return f"Stopped at step {self.step}. The same command resumes."


@dataclasses.dataclass(frozen=True)
class Schedule:
    stage: str
    steps_before: int  # in the run's earlier stages
    checkpoint_every: int
    log_every: int
    validate_every: int


def _means(reports: dict[int, Report]) -> dict[str, Any]:
    """Of the updates that were taken. The loss is `None` if there was none."""
    columns = {name: [r.logs[name] for r in reports.values()] for name in next(iter(reports.values())).logs}
    finite = {name: [float(x) for x in values if np.isfinite(x)] for name, values in columns.items()}
    skipped = [step for step, report in reports.items() if report.skipped.any()]
    means: dict[str, Any] = {name: sum(values) / len(values) for name, values in finite.items() if values}
    return {"loss": None} | means | ({"skipped": skipped} if skipped else {})


def train(
    learner: Learner,
    state: TrainState,
    batches: Batches,
    key: jax.Array,
    schedule: Schedule,
    checkpoints: Checkpoints,
    journal: Journal,
    validate: Validation | None = None,
    flops_per_step: float | None = None,
    report: Callable[[int], None] = lambda step: None,
) -> TrainState:
    """From the state's step to the learner's last. A logged value is the mean since the line before."""
    advance, first = learner.jitted_step(state), int(state.step)
    if first == learner.steps:
        return state
    peak, stream = peak_flops_per_second(list(learner.mesh.devices.flat)), batches(first)
    unlogged: dict[int, Report] = {}
    with hosts.stop_requests() as asked_to_stop:
        batch, in_a_row, since, waited_s = next(stream), np.zeros(1, int), time.perf_counter(), 0.0
        for step in range(first + 1, learner.steps + 1):
            (state, told), number, last = (
                advance(state, batch, key),
                schedule.steps_before + step,
                step == learner.steps,
            )
            if jax.default_backend() == "cpu":  # with several programs in flight, XLA's CPU collectives can deadlock
                jax.block_until_ready(state)
            validating = validate and (last or step % schedule.validate_every == 0)
            scores: dict[str, float] = {}
            picture = None
            if validate and validating:
                jax.block_until_ready(state)
                start = time.perf_counter()
                scores, picture = validate(state)
                since += time.perf_counter() - start
            start = time.perf_counter()
            batch = None if last else next(stream)  # while the device is busy
            waited_s += time.perf_counter() - start
            unlogged[number] = told = jax.device_get(told)

            in_a_row = np.where(told.due, (in_a_row + 1) * told.skipped, in_a_row)
            if told.skipped.any():
                hosts.note(f"The loss or gradient is not finite at step {number}, so its update was skipped.")
            diverged, stopping = np.max(in_a_row) >= _MOST_SKIPPED, asked_to_stop(number)
            # A checkpoint of weights that may have diverged would push out the ones to go back to.
            saving = (
                last or stopping or (step % schedule.checkpoint_every == 0 and not np.any(in_a_row))
            ) and not diverged
            if saving or validating or diverged or step % schedule.log_every == 0:
                seconds = time.perf_counter() - since
                speed = {"step_seconds": seconds / len(unlogged), "input_wait": waited_s / seconds}
                speed |= {"mfu": flops_per_step / speed["step_seconds"] / peak} if flops_per_step else {}
                journal.write(number, schedule.stage, _means(unlogged) | speed | scores, picture)
                unlogged, since, waited_s = {}, since + seconds, 0.0
            if diverged:
                raise InputError(
                    f"The loss or gradient was not finite {_MOST_SKIPPED} times in a row, up to step {number}. Resume "
                    "with --retune and a lower learning rate, or another seed."
                )
            if saving:
                journal.upload()  # first, so that no checkpoint is ahead of the log
                checkpoints.save(step, state)
            report(step)
            if stopping:
                raise Stopped(number, stopping)
    return state
