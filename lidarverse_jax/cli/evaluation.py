"""The verb that scores."""

import pkgutil
import re
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import lidarverse_jax as lv
from lidarverse_data.errors import InputError, reading
from lidarverse_jax.cli import options, output


def _shard(text: str | None, out: str | None) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text or "0/1")
    if not match or int(match[1]) >= int(match[2]) or (text and not out):
        raise InputError(
            f"Got --shard {text}; expected I/N with I from 0 to below N, and an --out that all hosts share."
        )
    return int(match[1]), int(match[2])


def _function(name: str | None) -> Any:
    with reading(name, "a function, as module:name"):
        return name and pkgutil.resolve_name(name)


@options.grouped
def evaluate(
    paths: Annotated[list[Path] | None, Argument(metavar="[PREDICTED TRUE | DRIVE...]", help="Drives.")] = None,
    protocol: Annotated[
        Literal["reconstruction", "generation", "forecasting", "resimulation", "planning", "closed-loop"] | None,
        Option(help="Run a model and its baselines on the drives, or on held-out procedural streets."),
    ] = None,
    frames: Annotated[
        int | None, Option(min=1, max=10_000, help="To forecast, or in a window; by default the paper's.")
    ] = None,
    observed: Annotated[int | None, Option(min=1, max=10_000, help="Scans before a forecast.")] = None,
    condition: Annotated[
        Literal["map", "scan"] | None, Option(help="Of generation; by default map, if there is one.")
    ] = None,
    starts: Annotated[
        str | None, Option(metavar="A,B", help="The windows' first frames; by default all disjoint ones.")
    ] = None,
    windows: Annotated[int | None, Option(min=1, help="At most so many of each drive.")] = None,
    longest: Annotated[int | None, Option(min=1, help="Only so many drives, with the longest paths.")] = None,
    streets: Annotated[
        int | None, Option(min=1, max=100_000, help="How many, if no drive is named: 4, or 200 and 50 for policies.")
    ] = None,
    policy: Annotated[str | None, Option(metavar="MODULE:NAME", help="A policy of your own, as one more row.")] = None,
    temporal_every: Annotated[int, Option(min=0, help="Frames between the pairs for CTC, TTCE and ICP energy.")] = 10,
    extractor: Annotated[str | None, Option(metavar="MODULE:NAME", help="Features for a Fréchet distance.")] = None,
    out: Annotated[str | None, Option(metavar="DIR", help="Also write JSON, Markdown and a plot; and resume.")] = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="This host's part of the windows.")] = None,
    sampling: options.Sampling = options.Sampling(),
    seed: options.Seed = 0,
    sensor: Annotated[
        str | None, Option(metavar="NAME|FILE", help="The grid, if not the drives' or the model's.")
    ] = None,
    no_fuse: Annotated[bool, Option("--no-fuse", help="Leave the row fused out.")] = False,
    drive: options.DriveName = None,
    topic: options.Topic = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Score predicted scans against true ones, or a model or its planner by a protocol."""
    from lidarverse_data import folders
    from lidarverse_data.readers import find_drives
    from lidarverse_data.selection import frame_numbers
    from lidarverse_jax.evaluation import reports, runs
    from lidarverse_jax.evaluation.protocols import Protocol

    paths, grid, features = paths or [], lv.load_sensor(sensor) if sensor else None, _function(extractor)
    if protocol in ("planning", "closed-loop"):
        from lidarverse_jax.evaluation import planning

        if any((paths, frames, observed, condition, starts, windows, longest, shard, sensor, extractor)):
            raise InputError(
                f"{protocol} takes procedural trips, and no drive, sensor or window option. Leave them out."
            )
        if out and not overwrite:
            folders.require_empty(Path(out))
        with output.progress() as bars:
            task = bars.add_task("scenes")
            report: Any = planning.evaluate(
                protocol,
                sampling.load(),
                streets or planning.SCENES[protocol],
                more={policy: _function(policy)} if policy else {},
                seed=seed,
                report=lambda done, total: bars.update(task, completed=done, total=total),
            )
    elif policy:
        raise InputError("--policy is for the protocols planning and closed-loop. Name one, or leave it out.")
    elif protocol is None:
        if len(paths) != 2 or any((frames, observed, condition, starts, windows, longest, shard)):
            raise InputError(
                "Expected PREDICTED and TRUE with no window options, or else --protocol. Give one of the two."
            )
        if out and not overwrite:
            folders.require_empty(Path(out))
        with output.waiting("evaluate"):
            pair = lv.read_drive(paths[0]), lv.read_drive(paths[1], drive, topic)
            report = runs.compare(*pair, sensor=grid, temporal_every=temporal_every, extractor=features)
    else:
        loaded = sampling.load()
        rules = Protocol(protocol, frames, observed, condition, temporal_every, seed, not no_fuse)
        choice = runs.Choice(frame_numbers(f"{starts.rstrip(',')},") if starts else (), windows, longest)
        subjects = runs.recorded([found for path in paths for found in find_drives(path, drive, topic)])
        if not subjects:
            length = rules.fitted(10**6, has_maps=True).length + max(choice.starts, default=0)
            subjects = runs.streets(streets or 4, length, grid or (loaded.config.sensor if loaded.config else "mini64"))
        with output.progress() as bars:
            task = bars.add_task("windows")
            report = runs.evaluate(
                rules,
                loaded,
                subjects,
                choice,
                sensor=grid,
                extractor=(extractor, features) if extractor else None,
                out=out,
                shard=_shard(shard, out),
                overwrite=overwrite,
                report=lambda done, total: bars.update(task, completed=done, total=total),
            )
    if report is None:
        return print(f"Shard {shard} is done. The last one to finish writes the table to {out}.", file=sys.stderr)
    if out:
        reports.write_report(report, out)
    if as_json:
        return print(reports.as_json(report))
    output.table(reports.heading(report), reports.cells(report), across=5)
    print("", *(f"{figure}: {text}" for figure, text in report["variants"].items()), sep="\n")
