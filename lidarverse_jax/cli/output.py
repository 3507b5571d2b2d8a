"""Progress on standard error, and output folders."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

if TYPE_CHECKING:
    from lidarverse_data.clouds import CloudFormat
    from lidarverse_data.drive import Drive
    from lidarverse_data.scan import Scan


def progress() -> Progress:
    """Bars that vanish when they are done, so that an error stands alone."""
    label = TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    console = Console(stderr=True)
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def write(drive: "Drive", scans: Iterable["Scan"], out: Path, cloud_format: "CloudFormat", overwrite: bool) -> None:
    from lidarverse_jax.viz.preview import write_with_preview

    with progress() as bars:
        counted = bars.track(scans, total=len(drive), description=drive.run.get("task", "write"))
        write_with_preview(drive, counted, out, cloud_format=cloud_format, overwrite=overwrite)
    if drive.sensor and (grid := drive.run.get("resampled_from")):
        rows, columns = drive.sensor.shape
        print(
            f"Scans were resampled from the model's grid, {grid}, to {drive.sensor.name} ({rows}x{columns}).",
            file=sys.stderr,
        )
    print(f"Wrote {len(drive)} scans to {out}; see {out / 'preview.gif'}")
