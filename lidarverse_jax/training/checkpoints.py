"""Orbax checkpoints of one stage. They are written in the background, and appear whole or not at all."""

import contextlib
import functools
import logging
import re
import sys
import time
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from lidarverse_data.errors import InputError, require_version
from lidarverse_jax.training import arrays, hosts
from lidarverse_jax.training.step import TrainState

FORMAT_VERSION = 1
_KEPT = 2


def _cause(error: Exception) -> str:
    """Without the long paths that TensorStore quotes before it."""
    return f"{type(error).__name__}: " + re.sub(r'"[^"]*":? ?', "", str(error).partition("\n")[0])[:120]


@functools.cache
def _mute_echoes_of_failed_writes() -> None:
    """`wait` reports one in a line. Orbax's threads each log it, and TensorStore's later writes find no event loop."""
    logging.getLogger("absl").addFilter(lambda line: line.levelno < logging.ERROR or "orbax" not in line.pathname)
    usual = sys.unraisablehook
    sys.unraisablehook = lambda found: None if str(found.exc_value) == "Event loop is closed" else usual(found)


class Checkpoints:
    """An old one is removed only once a newer one is whole, so a save that fails costs nothing but itself."""

    def __init__(self, folder: epath.Path) -> None:
        _mute_echoes_of_failed_writes()
        self.folder = folder
        self._pending: tuple[int, ocp.StandardCheckpointer] | None = None

    def steps(self) -> list[int]:
        paths = self.folder.iterdir() if self.folder.exists() else ()
        return sorted(int(p.name) for p in paths if p.name.isdecimal() and ocp.utils.is_checkpoint_finalized(p))

    def save(self, step: int, state: TrainState) -> None:
        self.wait()
        finite, sums = jax.device_get(arrays.inspect(state))
        if not finite:
            raise InputError(f"The weights overflowed by step {step} of {self.folder.name}. Lower the learning rate.")
        description = {
            "format_version": FORMAT_VERSION,
            "sums": dict(zip(arrays.named(state), sums.tolist(), strict=True)),
        }
        writer = ocp.StandardCheckpointer()
        try:
            writer.save(self.folder / str(step), arrays.named(state), force=True, custom_metadata=description)
            self._pending = step, writer
        except Exception as error:
            self._failed(step, error)

    def wait(self) -> None:
        if self._pending is None:
            return
        (step, writer), self._pending = self._pending, None
        try:
            writer.wait_until_finished()
            writer.close()
        except Exception as error:  # a full disk comes through Orbax and TensorStore as errors of several types
            self._failed(step, error)
        else:
            self._remove([self.folder / str(old) for old in self.steps()[:-_KEPT]])

    def _failed(self, step: int, error: Exception) -> None:
        hosts.note(f"Checkpoint {self.folder / str(step)} was not saved ({_cause(error)}). The earlier ones stand.")
        self._remove_unfinished()

    def _remove_unfinished(self) -> None:
        self._remove(list(self.folder.glob("*.orbax-checkpoint-tmp*")))

    @staticmethod
    def _remove(paths: list[epath.Path]) -> None:
        for path in paths if hosts.is_first() else ():
            with contextlib.suppress(OSError):
                path.rmtree()

    def _read(self, step: int, shapes: TrainState) -> TrainState:
        path, reader = self.folder / str(step), ocp.StandardCheckpointer()
        description: Any = reader.metadata(path).custom_metadata
        require_version(path, description["format_version"], FORMAT_VERSION)
        wanted = arrays.named(shapes)
        if odd := wanted.keys() ^ description["sums"].keys():
            raise InputError(f"{path} and the objective differ in {min(odd)}; expected the objective that wrote it.")
        found = reader.restore(path, wanted)
        state = jax.tree.unflatten(jax.tree.structure(shapes), [found[name] for name in wanted])
        if not np.array_equal(arrays.inspect(state)[1], [description["sums"][name] for name in wanted]):
            raise ValueError("its numbers are not those that were saved")
        return state

    def restore(self, shapes: TrainState) -> TrainState | None:
        """The newest that is whole, onto any mesh. Damaged newer ones are set aside, and never removed."""
        steps, state, damaged = self.steps(), None, {}
        hosts.wait_for_all("checkpoints listed")
        for step in reversed(steps):
            cause = "on another host"
            try:
                state = self._read(step, shapes)
            except (InputError, MemoryError, jax.errors.JaxRuntimeError):
                raise
            except Exception as error:
                cause = _cause(error)
            if hosts.all_agree(state is not None):
                break
            state, damaged[step] = None, cause
        if state is None and len(steps) > 1:  # more likely a fault of the storage than of each checkpoint
            raise InputError(
                f"No checkpoint in {self.folder} opens ({damaged[steps[-1]]}); expected a whole one. Check the "
                "storage, or remove them to start this stage again."
            )
        for step, cause in damaged.items() if hosts.is_first() else ():
            aside = self.folder / f"{step}.damaged-{int(time.time())}"
            (self.folder / str(step)).rename(aside)
            hosts.note(f"Checkpoint {step} is damaged ({cause}), and is now {aside}. Its steps are done again.")
        self._remove_unfinished()
        hosts.wait_for_all("checkpoints tidied")
        return state
