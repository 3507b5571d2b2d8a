"""The one exception that stands for a user's mistake."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from typing import Any


class InputError(ValueError):
    """Bad input. The message says what was found, what was expected and what to do."""


@contextlib.contextmanager
def reading(path: object, expected: str) -> Iterator[None]:
    """Report whatever a parser raises on a damaged file as an `InputError` that names the file."""
    try:
        yield
    except InputError as error:
        if os.sep in str(error) or str(path) in str(error):  # it names this file, or one within it
            raise
        raise InputError(f"In {path}: {error}") from error
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing; expected {expected}. Check the path, or copy it again.") from error
    except Exception as error:
        cause = f"no entry {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise InputError(f"{path} is unreadable ({cause}); expected {expected}. Fix it or copy it again.") from error


def optional(module: str, extra: str, purpose: str) -> Any:
    """A module that comes with one of the distribution's extras."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module.partition('.')[0]}. Install it: pip install 'lidarverse-jax[{extra}]'"
        ) from error


def require_version(source: object, found: object, newest: int) -> None:
    if found not in range(1, newest + 1):
        raise InputError(
            f"{source} has format version {found}; this release reads up to version {newest}. Upgrade lidarverse-jax."
        )


def require_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise InputError(f"Got seed {seed}; expected 0 to {2**32 - 1}.")
