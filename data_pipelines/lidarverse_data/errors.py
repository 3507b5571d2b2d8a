"""The one exception that stands for a user's mistake."""

import contextlib
from collections.abc import Iterator


class InputError(ValueError):
    """Bad input. The message says what was found, what was expected and what to do."""


@contextlib.contextmanager
def reading(path: object, expected: str) -> Iterator[None]:
    """Report whatever a parser raises on a damaged file as an `InputError` that names the file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing; expected {expected}. Check the path, or copy it again.") from error
    except Exception as error:
        cause = f"no entry {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise InputError(f"{path} is unreadable ({cause}); expected {expected}. Fix it or copy it again.") from error
