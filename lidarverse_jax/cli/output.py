"""Progress on standard error, tables, and output folders."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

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


@contextlib.contextmanager
def waiting(label: str) -> Iterator[None]:
    with progress() as bars:
        bars.add_task(label, total=None)
        yield


def table(title: str, rows: Mapping[str, Mapping[str, Any]], across: int = 2) -> None:
    """Results stand side by side, a few at a time, since there are more figures than a line holds."""
    console, names = Console(width=None if sys.stdout.isatty() else 160), list(rows)
    console.print(Text(title))
    for group in (names[first : first + across] for first in range(0, len(names), across)):
        shown = Table(
            Column(no_wrap=True), *(Column(name, overflow="fold") for name in group), box=None, padding=(0, 2, 0, 0)
        )
        for figure in dict.fromkeys(figure for name in group for figure in rows[name]):
            values = (rows[name].get(figure, "") for name in group)
            shown.add_row(Text(figure), *(Text(f"{v:.4g}" if isinstance(v, float) else str(v)) for v in values))
        console.print("", shown)


def results(device: str, rows: Mapping[str, Mapping[str, Any]], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"device": device, "rows": rows}))
    else:
        table(device, rows)


def write(drive: "Drive", scans: Iterable["Scan"], out: Path, cloud_format: "CloudFormat", overwrite: bool) -> None:
    from lidarverse_jax.viz.preview import write_with_preview

    with progress() as bars:
        task = bars.add_task(drive.run.get("task", "write"), total=len(drive))

        def counted(scan: "Scan") -> "Scan":  # `bars.track` has a thread, which an error would leave running
            bars.advance(task)
            return scan

        write_with_preview(drive, map(counted, scans), out, cloud_format=cloud_format, overwrite=overwrite)
    for note in drive.notes:
        print(note, file=sys.stderr)
    if drive.sensor and (grid := drive.run.get("resampled_from")):
        rows, columns = drive.sensor.shape
        print(
            f"Scans were resampled from the model's grid, {grid}, to {drive.sensor.name} ({rows}x{columns}).",
            file=sys.stderr,
        )
    print(f"Wrote {len(drive)} scans to {out}; see {out / 'preview.gif'}")
