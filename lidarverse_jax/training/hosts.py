"""Several processes as one run, and being told to stop."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from lidarverse_data.errors import InputError


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """With none of these given, JAX asks Slurm, Open MPI, Kubernetes or the TPU's metadata."""
    given = coordinator, processes, process_id
    if None in given and any(value is not None for value in given):
        raise InputError("Expected --coordinator, --processes and --process-id together. Give all three, or none.")
    if coordinator is not None:
        jax.distributed.initialize(*given, coordinator_bind_address=coordinator, cluster_detection_method="deactivate")
        return
    try:
        jax.distributed.initialize()
    except ValueError as error:
        raise InputError("JAX found no cluster. Give --coordinator, --processes and --process-id.") from error


def is_first() -> bool:
    return jax.process_index() == 0


def note(text: str) -> None:
    if is_first():
        with contextlib.suppress(OSError):  # standard error may be a file on the disk that is full
            print(text, file=sys.stderr)


def wait_for_all(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def all_agree(yes: bool) -> bool:
    return yes if jax.process_count() == 1 else bool(multihost_utils.process_allgather(np.array(yes)).all())


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[int], int]]:
    """Yields which signal asks to stop at a step, or 0. Several hosts answer alike once any has had a SIGTERM."""
    if jax.process_count() > 1:
        yield lambda step: signal.SIGTERM * multihost_utils.reached_preemption_sync_point(step)
        return
    heard = 0

    def hear(number: int, _: object) -> None:
        nonlocal heard
        if heard and number == signal.SIGINT:  # a second Ctrl-C does not wait for the step to end
            raise KeyboardInterrupt
        heard = number

    with contextlib.ExitStack() as stack:
        for number in signal.SIGTERM, signal.SIGINT:
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, hear))
        yield lambda step: heard
