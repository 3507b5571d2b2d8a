"""Writing into a folder without losing what is there."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

import filelock
from etils import epath

from lidarverse_data.errors import InputError

PARTIAL = ".lidarverse-partial-"  # starts the name of what is being written, or was when its process was killed


def in_bucket(path: epath.PathLike) -> bool:
    return "://" in str(path)


def contents(folder: Path) -> list[Path]:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; expected a folder to write into. Choose another path.")
    return sorted(path for path in folder.glob("*") if not path.name.startswith(PARTIAL))


def require_empty(folder: Path) -> None:
    if found := contents(folder):
        names = ", ".join(path.name for path in found[:3]) + (", ..." if len(found) > 3 else "")
        raise InputError(
            f"{folder} already holds {names}; expected an empty folder. Choose another, or pass --overwrite."
        )


def _require_writable(folder: Path) -> None:
    there = next(path for path in (folder, *folder.parents) if path.exists())
    if not os.access(there, os.W_OK):
        raise InputError(f"{there} is read-only; expected a folder to write into. Choose another path.")


@contextlib.contextmanager
def sole_writer(folder: Path | epath.Path) -> Iterator[None]:
    """Refuses a second run on this machine. The lock ends with its process, and leaves nothing in the folder."""
    resolved = folder.resolve()
    if not in_bucket(folder):  # a folder that cannot be written is found before the work, and not after it
        _require_writable(Path(resolved))
    name = hashlib.sha256(f"{Path.home()} {resolved}".encode(errors="replace")).hexdigest()[:24]
    try:
        held = filelock.FileLock(Path(tempfile.gettempdir(), f"lidarverse-{name}.lock")).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another run is writing to {folder}. Wait for it to end, or choose another folder.") from None
    with held:
        yield


@contextlib.contextmanager
def replacing(folder: Path, patterns: Sequence[str]) -> Iterator[Path]:
    """Yield a scratch folder. Only on success do its files replace those of `folder` that match the patterns."""
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=PARTIAL, dir=folder))

    def swap() -> None:
        for old in [path for pattern in patterns for path in folder.glob(pattern)]:
            old.unlink()
        for new in [path for path in scratch.rglob("*") if path.is_file()]:
            target = folder / new.relative_to(scratch)
            target.parent.mkdir(parents=True, exist_ok=True)
            new.replace(target)

    try:
        yield scratch
        with futures.ThreadPoolExecutor(1) as apart:  # where Ctrl-C cannot fall between the old files and the new
            apart.submit(swap).result()
    finally:
        shutil.rmtree(scratch)
        if created and not contents(folder):
            folder.rmdir()


@contextlib.contextmanager
def whole_file(path: Path | epath.Path) -> Iterator[Any]:
    """Yield a path to write. Its file then appears at `path` whole or not at all, even if others write it too."""
    partial = path.with_name(f"{PARTIAL}{uuid.uuid4().hex}")
    try:
        yield partial
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def write_whole(path: Path | epath.Path, data: bytes) -> None:
    with whole_file(path) as partial:
        partial.write_bytes(data)
